#pragma once

#include <functional>
#include <string>

#include "models/program_builder.h"

namespace kamerton {

/// Copies a model's program, so that a drafter from another file can be woven into it. The reader
/// and `width` are the drafter's, but `residual` stays the model's stream.
class DrafterBuilder : protected ProgramBuilder {
 protected:
  DrafterBuilder(ModelReader& reader, const Model& model);

  /// The model's op that looks up its tokens.
  [[nodiscard]] const EmbedOp& embedding() const;
  /// The one that yields its logits.
  [[nodiscard]] const LinearOp& output_matrix() const;
  /// The norm before that.
  [[nodiscard]] const RmsNorm& output_norm() const;
  RmsNorm norm(const std::string& stem, int length);

  // These add the model's own tensors again, with the Hadamard ops that rotated ones need.

  void add_model_embedding(float scale, ActivationId output);
  /// Takes the residual stream to the logits.
  void add_model_output(const RmsNorm& norm);

  /// Copies the ops before the output matrix. They then run on every row, so that the drafter's
  /// can follow. `before_layer` may add ops before each layer, and is called after the last too.
  void copy_layers(const std::function<void(int)>& before_layer = {});
  /// Drops the rows that need no prediction, and copies the other ops and the entry points.
  void copy_rest();
  /// Yields the program, given the first op that only drafts run.
  Program finish(int first_draft_op);

  const Program& source_;

 private:
  /// Null unless the model's op is of that kind.
  [[nodiscard]] const HadamardOp* rotation_at(int index) const;
  void copy_ops(int end);

  int output_op_;
  int next_op_ = 0;  ///< Of the source, to be copied.
};

}  // namespace kamerton
