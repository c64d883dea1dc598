#include "fuzz/grammar_walk.h"

#include <random>

#include "fuzz/target.h"
#include "models/tiny_model.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::fuzz {
namespace {

using test::TinyModel;
using Mask = std::span<const std::uint32_t>;

/// Each byte, under its own number, and pieces that cross the parts of JSON and of tool calls.
Tokenizer make_tokenizer() {
  Metadata metadata = TinyModel().metadata;
  auto tokens = metadata.get_array<std::string>("tokenizer.ggml.tokens");
  auto kinds = metadata.get_array<std::int32_t>("tokenizer.ggml.token_type");
  tokens.insert(tokens.end(), {"\",", "\"}", "\":", "{\"", "\\u", "ab", "10", "é", "null", "\n</"});
  kinds.resize(tokens.size(), static_cast<int>(TokenKind::normal));
  metadata.set_array("tokenizer.ggml.tokens", tokens);
  metadata.set_array("tokenizer.ggml.token_type", kinds);
  metadata.set_array("tokenizer.ggml.scores", std::vector<float>(tokens.size()));
  return Tokenizer(metadata);
}

bool allows(Mask mask, Token token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}

/// Favours what closes a value, so that texts end.
Token draw_token(Mask mask, Token count, std::minstd_rand& random) {
  for (const Token closer : std::initializer_list<Token>{TinyModel::end, '"', '}', ']', ')', ','}) {
    if (allows(mask, closer) && random() % 3 == 0) {
      return closer;
    }
  }
  std::vector<Token> allowed;
  for (Token token = 0; token < count; ++token) {
    if (allows(mask, token)) {
      allowed.push_back(token);
    }
  }
  require(!allowed.empty(), "some token can always follow");
  return allowed[random() % allowed.size()];
}

bool takes(GrammarMatcher& matcher, Token token) {
  try {
    matcher.accept(token);
    return true;
  } catch (const ArgumentError& error) {
    if (!std::string_view(error.what()).starts_with("the grammar does not allow")) {
      throw;
    }
    return false;
  }
}

}  // namespace

std::optional<std::string> draw_text(const Grammar& grammar, std::string_view seed) {
  constexpr int most_tokens = 120;
  static const Tokenizer tokenizer = make_tokenizer();
  static const TokenTrie trie(tokenizer);
  std::minstd_rand random(std::hash<std::string_view>()(seed));
  GrammarMatcher matcher(grammar, trie);
  GrammarMatcher by_bytes(grammar, trie);
  std::string text;
  for (int count = 0; count < most_tokens; ++count) {
    const Mask mask = matcher.allowed();
    require(allows(mask, TinyModel::end) == matcher.complete() &&
                by_bytes.complete() == matcher.complete(),
            "a text may end exactly when it is complete", text);
    const Token token = draw_token(mask, tokenizer.size(), random);
    if (token == TinyModel::end) {
      require(is_utf8(text), "a grammar's text is UTF-8", text);
      return text;
    }
    const auto other = static_cast<Token>(random() % tokenizer.size());
    require(allows(mask, other) || !takes(matcher, other), "a masked token is refused", text);
    text += tokenizer.piece(token);
    require(takes(matcher, token), "an allowed token is taken", text);
    for (const unsigned char byte : tokenizer.piece(token)) {
      require(takes(by_bytes, byte), "an allowed token is taken byte by byte", text);
    }
  }
  return std::nullopt;
}

}  // namespace kamerton::fuzz
