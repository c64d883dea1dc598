#include "engine/fake_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "base/error.h"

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
        window_(CacheLayout(program, {}).window()),
        pages_{.full = Pages(limits.pages), .windowed = Pages(limits.window_pages)},
        states_(CacheLayout(program, {}).slot_bytes(CacheGroup::recurrent) > 0 ? limits.states : 0),
        vocabulary_(vocabulary_of(program)) {}

  [[nodiscard]] int queue_depth() const override { return device_.queue_depth; }

  void submit(const Batch& batch, OpRange /*part*/) override {
    EXPECT_LT(std::ssize(in_flight_), std::max(1, queue_depth()));
    finished_ = {};
    check_limits(batch);
    for (const CacheGroup group : paged_groups) {
      check_pages(batch, group);
    }
    if (device_.observe) {
      device_.observe(batch);
    }
    Results results;
    for (const Segment& segment : batch.segments) {
      std::vector<Token> history;
      for (int position = 0; position < segment.position + segment.rows; ++position) {
        Token& slot =
            pages_.full.at(segment.pages[position / page_tokens]).at(position % page_tokens);
        const int row = segment.first_row + position - segment.position;
        if (position >= segment.position) {
          slot = batch.tokens[row];
        }
        history.push_back(slot);
        const auto snapshot = std::ranges::find(batch.snapshots, row, &Snapshot::row);
        if (position >= segment.position && snapshot != batch.snapshots.end()) {
          states_.at(snapshot->state) = digest(history);
        }
        const std::size_t next = results.predictions.size();
        if (next < batch.outputs.size() && batch.outputs[next].row == row) {
          predict(history, batch.outputs[next].selection, results);
        }
      }
      advance_window(segment, history);
      if (batch.is_tentative(segment)) {
        check_state(segment, history);
        tentative_[segment.state] = history;
      } else {
        advance_state(segment, history);
      }
    }
    in_flight_.push_back(std::move(results));
  }

  std::span<const Prediction> wait() override {
    finished_ = std::move(in_flight_.at(0));
    in_flight_.pop_front();
    return finished_.predictions;
  }

  void accept(const Segment& kept) override {
    advance_state(
        kept, std::span(tentative_.extract(kept.state).mapped()).first(kept.position + kept.rows));
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> /*seconds*/) override {
    return run(batch, part);
  }

  void write(ActivationId activation, std::span<const float> /*rows*/) override {
    device_.receive(activation);
  }
  void read(ActivationId /*activation*/, std::span<float> /*rows*/) override {
    ASSERT_TRUE(device_.receive);
  }
  void copy_slots(CacheGroup group, std::span<const SlotCopy> copies) override {
    for (const auto& [from, to] : copies) {
      ASSERT_EQ(std::ranges::count(copies, from, &SlotCopy::to), 0) << "it is read and written";
      std::ranges::copy(bytes_of({group, from}), bytes_of({group, to}).begin());
    }
  }
  void export_slot(CacheSlot slot, std::span<std::byte> bytes) override {
    notify(device_.on_export);
    std::ranges::copy(bytes_of(slot), bytes.begin());
  }
  void import_slot(CacheSlot slot, std::span<const std::byte> bytes) override {
    notify(device_.on_import);
    std::ranges::copy(bytes.first(bytes_of(slot).size()), bytes_of(slot).begin());
  }

 private:
  using Pages = std::vector<std::array<Token, page_tokens>>;

  struct Results {
    std::deque<Candidate> candidates;
    std::deque<std::vector<float>> logits;
    std::vector<Prediction> predictions;
  };

  std::span<std::byte> bytes_of(CacheSlot slot) {
    return std::as_writable_bytes(slot.group == CacheGroup::recurrent
                                      ? std::span(&states_.at(slot.id), 1)
                                      : std::span<Token>(pages_[slot.group].at(slot.id)));
  }

  static void notify(const std::function<void()>& listener) {
    if (listener) {
      listener();
    }
  }

  void predict(std::span<const Token> history, const Selection& selection, Results& results) const {
    const Token token = device_.predict(history, selection);
    const Candidate& candidate = results.candidates.emplace_back(Candidate{.token = token});
    std::vector<float>& logits = results.logits.emplace_back();
    // As with a real model, the others are possible, so a grammar applied later leaves some.
    constexpr float unlikely = -1000;
    logits.assign(selection.logits_from ? vocabulary_ : 0, unlikely);
    if (token >= 0 && token < std::ssize(logits)) {
      logits[token] = candidate.logit;
    }
    results.predictions.push_back({{&candidate, 1}, token < 0 ? std::nanf("") : 0, logits});
  }

  /// The windowed group's pages must hold the same tokens as the others, as far as rows see them.
  void advance_window(const Segment& segment, std::span<const Token> history) {
    for (int position = std::max(0, segment.position + 1 - window_);
         window_ > 0 && position < std::ssize(history); ++position) {
      Token& slot =
          pages_.windowed.at(segment.window_pages[position / page_tokens])[position % page_tokens];
      if (position >= segment.position) {
        slot = history[position];
      }
      ASSERT_EQ(slot, history[position]) << "at " << position;
    }
  }

  void check_state(const Segment& segment, std::span<const Token> history) const {
    EXPECT_TRUE(states_.empty() || segment.position == 0 ||
                states_.at(segment.state) == digest(history.first(segment.position)));
  }

  void advance_state(const Segment& segment, std::span<const Token> history) {
    check_state(segment, history);
    if (!states_.empty()) {
      states_.at(segment.state) = digest(history);
    }
  }

  void check_limits(const Batch& batch) const {
    EXPECT_EQ(batch.rows(), std::ssize(batch.tokens));
    EXPECT_LE(batch.rows(), batch.phase == Phase::decode ? std::min(limits_.rows, max_decode_rows)
                                                         : limits_.rows);
    EXPECT_LE(std::ssize(batch.segments), limits_.segments);
    EXPECT_LE(std::ssize(batch.outputs), limits_.outputs);
    std::int64_t adjustments = 0;
    for (const OutputRequest& output : batch.outputs) {
      adjustments += std::ssize(output.selection.adjustments);
    }
    EXPECT_LE(adjustments, limits_.adjustments);
  }

  static void check_pages(const Batch& batch, CacheGroup group) {
    std::multiset<PageId> used;
    for (const Segment& segment : batch.segments) {
      used.insert(segment.page_table(group).begin(), segment.page_table(group).end());
    }
    for (const Segment& segment : batch.segments) {
      const std::span<const PageId> table = segment.page_table(group);
      for (const PageId written :
           table.subspan(table.empty() ? 0 : segment.position / page_tokens)) {
        EXPECT_EQ(used.count(written), 1);
      }
    }
  }

  const FakeDevice& device_;
  StageLimits limits_;
  int window_;
  ByGroup<Pages> pages_;
  std::vector<Token> states_;
  std::map<StateId, std::vector<Token>> tentative_;  ///< Each such segment's whole text.
  int vocabulary_;
  std::deque<Results> in_flight_;
  Results finished_;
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

void add_ngram_op(Program& program) {
  const EmbedOp embed = std::get<EmbedOp>(program.ops.front());
  const auto width = static_cast<int>(embed.table.columns());
  const auto rows = static_cast<ActivationId>(program.activations.size());
  program.activations.push_back({"n-grams", width});
  NgramOp ngram{.table = embed.table,
                .multipliers = {3, 5, 7},
                .heads = {{.n = 3, .rows = embed.table.rows()}},
                .output = rows};
  ngram.table.name = "per_layer_token_embd.weight";
  program.ops.insert(program.ops.begin() + 1, NormOp{.input = rows,
                                                     .norm = {std::vector<float>(width, 1), 1e-6F},
                                                     .accumulates = true,
                                                     .output = embed.output});
  program.ops.insert(program.ops.begin(), std::move(ngram));
  for (OpRange& layer : program.layers) {
    layer = {layer.begin + 2, layer.end + 2};
  }
  for (EntryPoint& entry : program.entry_points) {
    entry.ops.end += 2;
  }
}

void remove_attention(Program& program) {
  for (Op& op : program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      const std::size_t width = program.activations[attention->output].width;
      op = SiluConvOp{.input = {attention->input},
                      .conv = {.taps = 4, .weights = std::vector<float>(4 * width, 0.5F)},
                      .output = attention->output};
    }
  }
}

void add_window(Program& program, int window) {
  const auto attention =
      std::ranges::find_if(program.ops, [](const Op& op) { return traits_of(op).kv.has_value(); });
  std::get<AttentionOp>(*attention).mask = CausalMask{window};
}

FakeDevice::FakeDevice(const std::string& name, DeviceKind kind, std::uint64_t free_units)
    : info_{.name = name,
            .kind = kind,
            .streams_weights = kind == DeviceKind::gpu,
            .caches_experts = true},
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
    if (traits_of(op).kv) {
      use.weights += unit_bytes;
      use.cache += page_bytes * options.limits.pages;
    } else if (std::holds_alternative<EmbedOp>(op)) {
      use.weights += table_units * unit_bytes;
    } else if (std::holds_alternative<SelectOp>(op)) {
      use.weights += unit_bytes;
    } else if (std::holds_alternative<LinearOp>(op) && !options.is_streamed(index)) {
      use.weights += linear_bytes;
    } else if (options.is_cached(index)) {
      use.pinned += info_.kind == DeviceKind::gpu ? expert_units * unit_bytes : 0;
      use.experts +=
          expert_units * unit_bytes / std::get<ExpertsOp>(op).up.shape[2] * options.expert_slots;
    } else if (std::holds_alternative<ExpertsOp>(op) && !options.is_streamed(index)) {
      use.weights += expert_units * unit_bytes;
    }
  }
  return use;
}

std::unique_ptr<Stage> FakeDevice::compile(const Program& program, OpRange ops,
                                           const StageOptions& options) const {
  if (!can_pin && !options.cached.empty()) {
    throw ResourceError("{} cannot pin memory", info_.name);
  }
  return std::make_unique<FakeStage>(*this, program, ops, options.limits);
}

}  // namespace kamerton::test
