#pragma once

#include <span>

#include "backends/reference/numerics.h"
#include "base/token.h"

namespace kamerton::reference {

void embed(const EmbedOp& op, std::span<const Token> tokens, Rows output);
void linear(const LinearOp& op, Rows input, Rows output, int threads);

}  // namespace kamerton::reference
