#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "program/ops.h"

namespace kamerton {

struct Activation {
  std::string name;
  int width = 0;
  /// First written after KeepOutputs, so it needs room for output rows alone.
  bool outputs_only = false;
};

/// The ops [begin, end) of a program.
struct OpRange {
  int begin = 0;
  int end = 0;
};

/// A model as data: a flat list of ops over numbered activations. It names no device and no family.
struct Program {
  std::vector<Activation> activations;
  std::vector<Op> ops;
  /// The repeating layers, in order. Placement cuts only at their edges.
  std::vector<OpRange> layers;

  [[nodiscard]] OpRange all() const { return {0, static_cast<int>(ops.size())}; }
  [[nodiscard]] std::span<const Op> slice(OpRange range) const;

  /// Whether op `index` follows KeepOutputs, and so runs on the output rows alone.
  [[nodiscard]] bool runs_on_outputs(int index) const;

  /// The activations that ops from `index` on read before they overwrite them: what a stage that
  /// starts there must be handed.
  [[nodiscard]] std::vector<ActivationId> live_at(int index) const;

  /// Checks every width, count and ordering rule in ops.h, so that back ends need not. Throws
  /// ArgumentError, naming the op and the shapes.
  void validate() const;
};

/// The activations that an op reads, and those that it leaves results in.
struct Access {
  std::vector<ActivationId> reads;
  std::vector<ActivationId> writes;
};

Access access_of(const Op& op);

std::string_view op_name(const Op& op);

/// Whether an op reads later rows, so that a sequence must be one segment, from position 0.
bool needs_whole_sequences(const Op& op);

/// The matrices and tables of an op.
std::vector<const Tensor*> tensors_of(const Op& op);

}  // namespace kamerton
