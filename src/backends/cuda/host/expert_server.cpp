#include "backends/cuda/host/expert_server.h"

#include <algorithm>
#include <chrono>

namespace kamerton::cuda {

cpu::ThreadPlan plan_beside_engine(const ThreadOptions& options) {
  cpu::ThreadPlan plan = cpu::plan_threads(options, cpu::read_topology(cpu::allowed_cpus()));
  plan.decode = plan.prefill = std::clamp(plan.concurrency - 1, 1, plan.decode);
  plan.cpus.resize(plan.decode);
  return plan;
}

ExpertServer::ExpertServer(const TileKernels& kernels, const Mailbox& mailbox,
                           const cpu::ThreadPlan& plan)
    : mailbox_(mailbox), runner_(kernels, plan) {
  *mailbox.header = {};
  thread_ = std::jthread([this, cpus = plan.cpus.front()] {
    const cpu::ScopedAffinity affinity(cpus);
    serve();
  });
}

ExpertServer::~ExpertServer() {
  change_to(State::stopping);
}

double ExpertServer::measure_rate(const HostedExperts& experts) {
  constexpr int tries = 8;
  const int count = divide_up(experts.used, 4);  // As a typical layer misses.
  mailbox_.header->tokens = 1;
  mailbox_.header->experts = &experts;
  std::fill_n(mailbox_.routes, 2 * experts.used + 1, -1.0F);
  std::fill_n(mailbox_.inputs, round_up(experts.width, tile_columns) / InputBlock::columns,
              InputBlock{});
  std::array<double, tries> seconds{};
  // Each try has experts of its own, which no cache of the CPU's holds.
  for (int expert = 0; double& time : seconds) {
    std::generate_n(mailbox_.routes, count,
                    [&] { return static_cast<float>(expert++ % experts.count); });
    const auto start = std::chrono::steady_clock::now();
    runner_.run(mailbox_);
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return static_cast<double>(count * experts.record_bytes) / seconds[tries / 4];
}

void ExpertServer::change_to(State state) {
  if (state_.exchange(state) == State::asleep) {
    state_.notify_one();
  }
}

void ExpertServer::serve() {
  constexpr int looks_between_yields = 4096;
  const std::atomic_ref asked(mailbox_.header->asked);
  const std::atomic_ref answered(mailbox_.header->answered);
  while (state_ != State::stopping) {
    for (int look = 0; look < looks_between_yields; ++look) {
      if (const std::uint32_t number = asked.load(); number != answered.load()) {
        runner_.run(mailbox_);
        answered.store(number);
      }
    }
    std::this_thread::yield();
    state_.wait(State::asleep);
  }
}

}  // namespace kamerton::cuda
