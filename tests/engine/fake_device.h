#pragma once

#include <functional>
#include <span>
#include <string>

#include "backends/backend.h"

namespace kamerton::test {

/// A number that depends on every token and on their order.
Token digest(std::span<const Token> tokens);

/// Makes a program recurrent, as far as a FakeDevice can tell. Its state is a `digest`.
void add_recurrent_op(Program& program);

/// Starts a program with an Ngram op, whose rows are added to the token's embedding.
void add_ngram_op(Program& program);

/// Puts a convolution in place of each Attention op, so that the program has no KV cache.
void remove_attention(Program& program);

/// Gives a program's first Attention op a window.
void add_window(Program& program, int window);

/// A device that does no arithmetic. Its cache pages hold the tokens themselves, and it fails the
/// running test if a batch breaks a rule of program/batch.h or the stage's limits.
class FakeDevice : public Device {
 public:
  /// What each layer and the output matrix need.
  static constexpr std::uint64_t unit_bytes = 1 << 20;
  /// What a layer's experts need besides.
  static constexpr std::uint64_t expert_units = 4;

  explicit FakeDevice(const std::string& name = "CPU", DeviceKind kind = DeviceKind::cpu,
                      std::uint64_t free_units = 1000);

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] DeviceMemory memory() const override { return {free_bytes_, free_bytes_}; }
  [[nodiscard]] std::vector<Choice> choices() const override;
  [[nodiscard]] DeviceRates measure_rates(const StageOptions& options) const override;
  [[nodiscard]] double bus_bytes_per_second() const override { return bus_rate; }
  [[nodiscard]] bool shares_misses(const Program& /*program*/, const ExpertsOp& /*op*/,
                                   const Picks& /*picks*/) const override {
    return shares_with_cpu;
  }
  [[nodiscard]] MemoryUse estimate(const Program& program, OpRange ops,
                                   const StageOptions& options) const override;
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               const StageOptions& options) const override;

  void set_free_bytes(std::uint64_t bytes) { free_bytes_ = bytes; }

  /// Given what the cache holds up to an output row, the only candidate. A negative token stands
  /// for logits that are NaN.
  std::function<Token(std::span<const Token> history, const Selection& selection)> predict;
  /// Sees each batch, if set.
  std::function<void(const Batch&)> observe;
  /// Called on any thread for each page or state that is copied out, or in, if set.
  std::function<void()> on_export;
  std::function<void()> on_import;
  /// Sees each activation that is handed to a stage. Unless it is set, none may be.
  std::function<void(ActivationId)> receive;
  /// Its stages compute a batch when it is submitted, whatever this is.
  int queue_depth = 0;
  DeviceRates rates;
  std::uint64_t page_bytes = 0;     ///< What each layer needs for a cache page.
  std::uint64_t linear_bytes = 0;   ///< What each Linear op needs besides, unless it is streamed.
  std::uint64_t table_units = 0;    ///< What the token table needs.
  std::uint64_t staging_units = 0;  ///< What streaming any weights needs.
  double bus_rate = 0;
  bool shares_with_cpu = true;
  bool can_pin = true;

 private:
  DeviceInfo info_;
  std::uint64_t free_bytes_;
};

}  // namespace kamerton::test
