#include "backends/cpu/ngram.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/storage.h"

namespace kamerton::cpu {
namespace {

/// Any row may have to come from the disk. So the system is asked for all of a batch's rows before
/// the first is decoded, and their reads overlap.
class NgramOperation final : public Operation {
 public:
  NgramOperation(const NgramOp& op, const Settings& settings, OpStates states)
      : op_(op),
        states_(states),
        table_rows_(shared().add<std::int64_t>(settings.limits.rows * op.heads.size())) {
    if (op.table.storage) {
      op.table.storage->expect_random_reads(op.table.bytes);
    }
  }

  void run(const Context& context) override {
    const std::size_t heads = op_.heads.size();
    std::int64_t* table_rows = table_rows_.in(context.shared_scratch);
    for (const Segment& segment : context.batch.segments) {
      KAMERTON_ASSERT(segment.first_row + segment.rows <= std::ssize(context.batch.tokens));
      const std::span earlier(states_[segment.state], op_.multipliers.size() - 1);
      if (segment.position == 0) {
        std::ranges::fill(earlier, 0.0F);
      }
      for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
        const Token token = context.batch.tokens[row];
        std::ranges::transform(op_.heads, table_rows + row * heads, [&](const NgramOp::Head& head) {
          return head.first_row +
                 static_cast<std::int64_t>(hash(head.n, token, earlier) % head.rows);
        });
        *std::ranges::copy(earlier.subspan(1), earlier.begin()).out = static_cast<float>(token + 1);
      }
    }
    if (op_.table.storage) {
      for_each_lookup(context, [&](std::int64_t row, std::span<float> /*output*/) {
        op_.table.storage->read_ahead(op_.table.row(row));
      });
    }
    for_each_lookup(context, [&](std::int64_t row, std::span<float> output) {
      op_.table.decode_row(row, output);
    });
  }

 private:
  [[nodiscard]] std::uint64_t hash(int n, Token token, std::span<const float> earlier) const {
    std::uint64_t result = static_cast<std::uint64_t>(token) * op_.multipliers[0];
    for (int k = 1; k < n; ++k) {
      const Token before = static_cast<Token>(earlier[earlier.size() - k]) - 1;
      token = before < 0 || (k > 1 && token == op_.separator) ? op_.separator : before;
      result ^= static_cast<std::uint64_t>(token) * op_.multipliers[k];
    }
    return result;
  }

  /// Calls `function(row of the table, its place in the output)` in parallel.
  void for_each_lookup(Context context, const auto& function) const {
    // Beside a GPU, threads that are woken for a few rows would spin on cores that it has work for.
    context.threads = context.batch.phase == Phase::decode ? 1 : context.threads;
    const auto heads = static_cast<int>(op_.heads.size());
    const Rows lookups{context.activations[op_.output].first,
                       static_cast<int>(op_.table.columns())};
    for (const Segment& segment : context.batch.segments) {
      context.for_each(segment.rows * heads, [&](int task, std::byte* /*scratch*/) {
        const int lookup = segment.first_row * heads + task;
        function(table_rows_.in(context.shared_scratch)[lookup],
                 std::span(lookups[lookup], lookups.width));
      });
    }
  }

  const NgramOp& op_;
  OpStates states_;
  ScratchArray<std::int64_t> table_rows_;  ///< [row][head]
};

}  // namespace

std::unique_ptr<Operation> make_ngram(const NgramOp& op, const Settings& settings,
                                      OpStates states) {
  return std::make_unique<NgramOperation>(op, settings, states);
}

}  // namespace kamerton::cpu
