#pragma once

#include <atomic>
#include <thread>

#include "backends/cuda/host/expert_runner.h"

namespace kamerton::cuda {

/// The engine's thread spins while it waits for the card, so this leaves it a CPU.
cpu::ThreadPlan plan_beside_engine(const ThreadOptions& options);

/// A thread that answers a mailbox. A kernel waits for each answer, so nothing here may wait for
/// the card.
class ExpertServer {
 public:
  /// Throws ResourceError if the system refuses a thread.
  ExpertServer(const TileKernels& kernels, const Mailbox& mailbox, const cpu::ThreadPlan& plan);
  ExpertServer(const ExpertServer&) = delete;
  ExpertServer& operator=(const ExpertServer&) = delete;
  ~ExpertServer();

  /// It watches the mailbox between these two, and otherwise sleeps.
  void open() { change_to(State::watching); }
  void close() { change_to(State::asleep); }

  /// The bytes of experts a second that it runs for one token. It must be closed.
  double measure_rate(const HostedExperts& experts);

 private:
  enum class State { asleep, watching, stopping };

  void change_to(State state);
  void serve();

  Mailbox mailbox_;
  ExpertRunner runner_;
  std::atomic<State> state_ = State::asleep;
  std::jthread thread_;
};

}  // namespace kamerton::cuda
