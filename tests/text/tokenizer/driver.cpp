// Usage: tokenizer_driver MODEL.gguf
// Each line of stdin is a text as a JSON string. Each answer has its "ids", and those "decoded".

#include "text/driver.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::test {

Answer make_answer(const Tokenizer& tokenizer) {
  return [&](const Json& request) {
    const MarkedText text(request.get<std::string>(), Origin::markup);
    const std::vector<Token> ids = tokenizer.encode(text, Framing::none);
    return Json{{"ids", ids}, {"decoded", tokenizer.decode(ids, ControlTokens::show)}};
  };
}

}  // namespace kamerton::test
