// Usage: grammar_driver VOCABULARY.gguf
// Each line of stdin has a "gbnf" or a "schema", and any of these, which the answer has too:
//   texts    whether each of these texts matches
//   masks    the tokens allowed after each of these lists of tokens
//   samples  that many random replies, less those that do not end
//   timing   the microseconds that each token of this text takes

#include "text/driver.h"

#include <chrono>
#include <optional>
#include <random>

#include "base/error.h"
#include "text/grammar/matcher.h"

namespace kamerton::test {
namespace {

bool has(std::span<const std::uint32_t> mask, Token token) {
  const auto index = static_cast<std::size_t>(token);
  return ((mask[index / 32] >> (index % 32)) & 1U) != 0;
}

std::vector<Token> encode(const TokenTrie& trie, const std::string& text) {
  return trie.tokenizer().encode(MarkedText(text, Origin::user), Framing::none);
}

/// With `check_masks`, also asserts that the mask and `accept` agree.
bool matches(GrammarMatcher matcher, const TokenTrie& trie, const std::string& text,
             bool check_masks) {
  std::vector<Token> tokens = encode(trie, text);
  tokens.push_back(trie.tokenizer().end_tokens().front());
  for (const Token token : tokens) {
    const bool allowed = check_masks && has(matcher.allowed(), token);
    try {
      matcher.accept(token);
    } catch (const ArgumentError& error) {
      if (!std::string_view(error.what()).starts_with("the grammar does not allow")) {
        throw;
      }
      KAMERTON_ASSERT(!allowed);
      return false;
    }
    KAMERTON_ASSERT(allowed || !check_masks);
  }
  return matcher.complete();
}

std::vector<Token> allowed_after(GrammarMatcher matcher, const TokenTrie& trie, const Json& start) {
  for (const Token token : start) {
    matcher.accept(token);
  }
  const auto mask = matcher.allowed();
  std::vector<Token> tokens;
  for (Token token = 0; token < trie.tokenizer().size(); ++token) {
    if (has(mask, token)) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

/// Draws mostly from the tokens that give JSON its structure, so that replies end.
std::optional<std::string> sample(GrammarMatcher matcher, const TokenTrie& trie,
                                  std::mt19937& random) {
  const Tokenizer& tokenizer = trie.tokenizer();
  std::vector<Token> favoured{tokenizer.end_tokens().front()};
  for (const char* text : {"\"", "}", "]", ",", "{", "[", "\\", ".", "-", "0", "9", "\","}) {
    favoured.push_back(tokenizer.find(text).value());
  }
  std::string text;
  for (int step = 0; step < 300; ++step) {
    const auto mask = matcher.allowed();
    Token token = favoured[random() % favoured.size()];
    // Single bytes come first in the vocabulary.
    const std::size_t range = random() % 2 == 0 ? 256 : static_cast<std::size_t>(tokenizer.size());
    for (int attempt = 0; !has(mask, token); ++attempt) {
      token =
          attempt < 2000 ? static_cast<Token>(random() % range) : (token + 1) % tokenizer.size();
    }
    if (tokenizer.ends_generation(token)) {
      return text;
    }
    matcher.accept(token);
    text += tokenizer.piece(token);
  }
  return std::nullopt;
}

std::vector<double> time_tokens(GrammarMatcher matcher, const std::vector<Token>& tokens) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  for (const Token token : tokens) {
    const auto start = Clock::now();
    KAMERTON_ASSERT(has(matcher.allowed(), token));
    matcher.accept(token);
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return times;
}

Json answer(const Json& request, const TokenTrie& trie) {
  const Grammar grammar = request.contains("gbnf")
                              ? Grammar::from_gbnf(request.value("gbnf", ""))
                              : Grammar::from_json_schema(request.value("schema", ""));
  Json reply = Json::object();
  for (const std::string text : request.value("texts", Json())) {
    reply["texts"].push_back(
        matches({grammar, trie}, trie, text, request.value("check_masks", true)));
  }
  for (const Json& start : request.value("masks", Json())) {
    reply["masks"].push_back(allowed_after({grammar, trie}, trie, start));
  }
  const int samples = request.value("samples", 0);
  std::mt19937 random(static_cast<unsigned>(samples));
  for (int count = 0; count < samples; ++count) {
    if (const auto text = sample({grammar, trie}, trie, random)) {
      reply["samples"].push_back(*text);
    }
  }
  if (request.contains("timing")) {
    reply["timing"] = time_tokens({grammar, trie}, encode(trie, request.at("timing")));
  }
  return reply;
}

}  // namespace

Answer make_answer(const Tokenizer& tokenizer) {
  return [trie = TokenTrie(tokenizer)](const Json& request) { return answer(request, trie); };
}

}  // namespace kamerton::test
