#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/model_reader.h"
#include "program/program.h"

namespace kamerton {

/// Appends ops to a program whose layers all work on one residual stream.
class ProgramBuilder {
 public:
  static constexpr ActivationId residual = 0;

  explicit ProgramBuilder(ModelReader& reader);

  [[nodiscard]] ModelReader& reader() const { return reader_; }
  /// Of the residual stream.
  [[nodiscard]] int width() const { return width_; }

  /// Layers share the activation of a given name and width.
  ActivationId activation(std::string_view name, std::int64_t width);
  void add(Op op);
  /// Adds the op with an output of the given name, and returns that.
  ActivationId add(LinearOp op, std::string_view output_name);
  /// residual += `stem` * the optionally normalised input.
  void add_to_residual(ActivationId input, const std::string& stem,
                       std::optional<RmsNorm> norm = {});
  /// `stem`, as a matrix from `input` to the residual stream's width.
  Projection contraction(ActivationId input, const std::string& stem);

  /// Calls `add_layer` with each layer's number, and marks the ops that it adds as one layer.
  void add_layers(int count, const std::function<void(int)>& add_layer);

  // Each of these makes an entry point of the ops that have been added since the last one.

  /// The ops take rows of `input`, and leave a memory for cross attention.
  void end_encoder(ActivationId input);
  /// Adds Select, and yields the program.
  Program finish_with_logits(ActivationId logits, float soft_cap = 0);
  /// Yields a program that turns tokens into rows of `output`.
  Program finish_with_rows(ActivationId output);

 protected:
  [[nodiscard]] Program& program() { return program_; }
  [[nodiscard]] int op_count() const { return program_.all().end; }
  /// Takes back the op that was added last.
  Op take_last();
  /// As `finish_with_logits`, for a program that goes on with a draft head.
  void end_prediction(ActivationId logits, float soft_cap);
  /// Adds Select. Later drafts skip the ops before `later_begin`.
  void end_drafts(int later_begin, ActivationId logits);

 private:
  void add_entry_point(EntryPoint entry);

  ModelReader& reader_;
  int width_;
  Program program_;
};

/// "blk.3.attn_q".
std::string in_block(int layer, std::string_view name);

}  // namespace kamerton
