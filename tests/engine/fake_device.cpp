#include "engine/fake_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

namespace kamerton::test {
namespace {

/// Zero for a program that predicts no token.
int vocabulary_of(const Program& program) {
  const auto* select = std::get_if<SelectOp>(&program.ops.back());
  return select != nullptr ? program.activations[select->logits].width : 0;
}

class FakeStage : public Stage {
 public:
  FakeStage(const FakeDevice& device, const Program& program, OpRange ops,
            const StageLimits& limits)
      : Stage(ops),
        device_(device),
        limits_(limits),
        pages_(limits.pages),
        states_(portable_state_bytes(program.ops) > 0 ? limits.states : 0),
        vocabulary_(vocabulary_of(program)),
        candidates_(limits.outputs),
        logits_(limits.outputs) {}

  std::span<const Prediction> run(const Batch& batch, OpRange /*part*/) override {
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
        if (position >= segment.position) {
          slot = batch.tokens[row];
        }
        history.push_back(slot);
        const auto snapshot = std::ranges::find(batch.snapshots, row, &Snapshot::row);
        if (position >= segment.position && snapshot != batch.snapshots.end()) {
          states_.at(snapshot->state) = digest(history);
        }
        const std::size_t next = predictions_.size();
        if (next < batch.outputs.size() && batch.outputs[next].row == row) {
          predict(history, batch.outputs[next].selection);
        }
      }
      advance_state(segment, history);
    }
    return predictions_;
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> /*seconds*/) override {
    return run(batch, part);
  }
  void copy_page(PageId from, PageId to) override { pages_.at(to) = pages_.at(from); }

  void write(ActivationId activation, std::span<const float> /*rows*/) override {
    device_.receive(activation);
  }
  void read(ActivationId /*activation*/, std::span<float> /*rows*/) override {
    ASSERT_TRUE(device_.receive);
  }
  void export_page(PageId page, std::span<std::byte> bytes) override {
    notify(device_.on_export);
    std::memcpy(bytes.data(), &pages_.at(page), sizeof pages_[0]);
  }
  void import_page(PageId page, std::span<const std::byte> bytes) override {
    notify(device_.on_import);
    std::memcpy(&pages_.at(page), bytes.data(), sizeof pages_[0]);
  }
  void copy_state(StateId from, StateId to) override { states_.at(to) = states_.at(from); }
  void export_state(StateId state, std::span<std::byte> bytes) override {
    notify(device_.on_export);
    std::memcpy(bytes.data(), &states_.at(state), sizeof(Token));
  }
  void import_state(StateId state, std::span<const std::byte> bytes) override {
    notify(device_.on_import);
    std::memcpy(&states_.at(state), bytes.data(), sizeof(Token));
  }

 private:
  static void notify(const std::function<void()>& listener) {
    if (listener) {
      listener();
    }
  }

  void predict(std::span<const Token> history, const Selection& selection) {
    const Token token = device_.predict(history, selection);
    Candidate& candidate = candidates_.at(predictions_.size());
    candidate = {.token = token};
    std::vector<float>& logits = logits_.at(predictions_.size());
    // As with a real model, the others are possible, so a grammar applied later leaves some.
    constexpr float unlikely = -1000;
    logits.assign(selection.all_logits ? vocabulary_ : 0, unlikely);
    if (token >= 0 && token < std::ssize(logits)) {
      logits[token] = candidate.logit;
    }
    predictions_.push_back({{&candidate, 1}, token < 0 ? std::nanf("") : 0, logits});
  }

  void advance_state(const Segment& segment, std::span<const Token> history) {
    if (!states_.empty()) {
      Token& state = states_.at(segment.state);
      EXPECT_TRUE(segment.position == 0 || state == digest(history.first(segment.position)));
      state = digest(history);
    }
  }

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
  std::vector<Token> states_;
  int vocabulary_;
  std::vector<Candidate> candidates_;
  std::vector<std::vector<float>> logits_;
  std::vector<Prediction> predictions_;
};

}  // namespace

Token digest(std::span<const Token> tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), 0,
                         [](Token sum, Token token) { return (sum * 31 + token + 1) % 1000003; });
}

void add_recurrent_op(Program& program) {
  program.ops.at(program.layers.front().end - 1) =
      ShortConvOp{.conv = {.taps = 2, .weights = std::vector<float>(512)}};
}

FakeDevice::FakeDevice(const std::string& name, DeviceKind kind, std::uint64_t free_units)
    : info_{.name = name, .kind = kind, .streams_weights = kind == DeviceKind::gpu},
      free_bytes_(free_units * unit_bytes) {}

std::vector<Choice> FakeDevice::choices() const {
  return {{.name = info_.name + ".tile", .candidates = {"8", "16"}}};
}

DeviceRates FakeDevice::measure_rates(const StageOptions& /*options*/) const {
  return rates;
}

MemoryUse FakeDevice::estimate(const Program& program, OpRange ops,
                               const StageOptions& options) const {
  MemoryUse use{.scratch = options.streamed.empty() ? 0 : staging_units * unit_bytes};
  for (const int index : present_ops(ops, options)) {
    const Op& op = program.ops[index];
    if (std::holds_alternative<AttentionOp>(op)) {
      use.weights += unit_bytes;
      use.cache += page_bytes * options.limits.pages;
    } else if (std::holds_alternative<EmbedOp>(op)) {
      use.weights += table_units * unit_bytes;
    } else if (std::holds_alternative<SelectOp>(op)) {
      use.weights += unit_bytes;
    } else if (std::holds_alternative<ExpertsOp>(op) && !options.is_streamed(index)) {
      use.weights += expert_units * unit_bytes;
    }
  }
  return use;
}

std::unique_ptr<Stage> FakeDevice::compile(const Program& program, OpRange ops,
                                           const StageOptions& options) const {
  return std::make_unique<FakeStage>(*this, program, ops, options.limits);
}

}  // namespace kamerton::test
