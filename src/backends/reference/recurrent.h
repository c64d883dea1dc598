#pragma once

#include <span>

#include "backends/reference/numerics.h"
#include "base/token.h"

namespace kamerton::reference {

/// Consecutive rows of one segment, and the state before them in the device-neutral layout.
struct Run {
  Operands rows;
  std::span<const Token> tokens;  ///< Empty if the batch has none.
  std::span<float> state;
  int threads = 1;
};

/// Each advances the state, and rounds it to floats after every token, so chunking changes nothing.
void advance(const ShortConvOp& op, const Run& run);
void advance(const SiluConvOp& op, const Run& run);
void advance(const ScanOp& op, const Run& run);
void advance(const DeltaNetOp& op, const Run& run);
void advance(const CarryOp& op, const Run& run);
void advance(const NgramOp& op, const Run& run);

}  // namespace kamerton::reference
