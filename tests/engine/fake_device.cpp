#include "engine/fake_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

namespace kamerton::test {
namespace {

class FakeStage : public Stage {
 public:
  FakeStage(const FakeDevice& device, const StageLimits& limits)
      : device_(device), limits_(limits), pages_(limits.pages), candidates_(limits.outputs) {}

  std::span<const Prediction> run(const Batch& batch) override {
    check_limits(batch);
    check_pages(batch);
    if (device_.observe) {
      device_.observe(batch);
    }
    predictions_.clear();
    for (const Segment& segment : batch.segments) {
      std::vector<Token> history;
      for (int position = 0; position < segment.position + segment.rows; ++position) {
        Token& slot = pages_.at(segment.pages[position / page_tokens]).at(position % page_tokens);
        const int row = segment.first_row + position - segment.position;
        slot = position < segment.position ? slot : batch.tokens[row];
        history.push_back(slot);
        const std::size_t next = predictions_.size();
        if (next < batch.outputs.size() && batch.outputs[next].row == row) {
          const Token token = device_.predict(history, batch.outputs[next].selection);
          candidates_.at(next) = {.token = token};
          predictions_.push_back({{&candidates_[next], 1}, token < 0 ? std::nanf("") : 0});
        }
      }
    }
    return predictions_;
  }

  std::span<const Prediction> profile(const Batch& batch, std::span<double> /*seconds*/) override {
    return run(batch);
  }
  void copy_page(PageId from, PageId to) override { pages_.at(to) = pages_.at(from); }

  void write(ActivationId /*activation*/, std::span<const float> /*rows*/) override { FAIL(); }
  void read(ActivationId /*activation*/, std::span<float> /*rows*/) override { FAIL(); }
  void export_page(PageId /*page*/, std::span<std::byte> /*bytes*/) override { FAIL(); }
  void import_page(PageId /*page*/, std::span<const std::byte> /*bytes*/) override { FAIL(); }
  void copy_state(StateId /*from*/, StateId /*to*/) override { FAIL(); }
  void export_state(StateId /*state*/, std::span<std::byte> /*bytes*/) override { FAIL(); }
  void import_state(StateId /*state*/, std::span<const std::byte> /*bytes*/) override { FAIL(); }

 private:
  void check_limits(const Batch& batch) const {
    EXPECT_EQ(batch.rows(), std::ssize(batch.tokens));
    EXPECT_LE(batch.rows(), limits_.rows);
    EXPECT_LE(std::ssize(batch.segments), limits_.segments);
    EXPECT_LE(std::ssize(batch.outputs), limits_.outputs);
    std::int64_t adjustments = 0;
    for (const OutputRequest& output : batch.outputs) {
      adjustments += std::ssize(output.selection.adjustments);
    }
    EXPECT_LE(adjustments, limits_.adjustments);
  }

  static void check_pages(const Batch& batch) {
    std::multiset<PageId> used;
    for (const Segment& segment : batch.segments) {
      used.insert(segment.pages.begin(), segment.pages.end());
    }
    for (const Segment& segment : batch.segments) {
      for (const PageId written : segment.pages.subspan(segment.position / page_tokens)) {
        EXPECT_EQ(used.count(written), 1);
      }
    }
  }

  const FakeDevice& device_;
  StageLimits limits_;
  std::vector<std::array<Token, page_tokens>> pages_;
  std::vector<Candidate> candidates_;
  std::vector<Prediction> predictions_;
};

}  // namespace

FakeDevice::FakeDevice(const std::string& name, DeviceKind kind, std::uint64_t free_units)
    : info_{.name = name, .kind = kind}, free_bytes_(free_units * unit_bytes) {}

std::vector<Choice> FakeDevice::choices() const {
  return {{.name = info_.name + ".tile", .candidates = {"8", "16"}}};
}

DeviceRates FakeDevice::measure_rates(const StageOptions& /*options*/) const {
  return {};
}

MemoryUse FakeDevice::estimate(const Program& program, OpRange ops,
                               const StageOptions& /*options*/) const {
  const auto units = std::ranges::count_if(program.slice(ops), [](const Op& op) {
    return std::holds_alternative<AttentionOp>(op) || std::holds_alternative<SelectOp>(op);
  });
  return {.weights = units * unit_bytes};
}

std::unique_ptr<Stage> FakeDevice::compile(const Program& /*program*/, OpRange /*ops*/,
                                           const StageOptions& options) const {
  return std::make_unique<FakeStage>(*this, options.limits);
}

}  // namespace kamerton::test
