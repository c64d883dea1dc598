#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "text/tokenizer/tokenizer.h"

namespace kamerton::test {

using Json = nlohmann::json;
using Answer = std::function<Json(const Json& request)>;

/// Each driver defines this.
Answer make_answer(const Tokenizer& tokenizer);

}  // namespace kamerton::test
