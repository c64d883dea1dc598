#include "text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>

#include <cmath>
#include <iterator>
#include <random>
#include <sstream>

#include "base/error.h"
#include "formats/gguf/reader.h"
#include "support/files.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace kamerton {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;
using Strings = std::vector<std::string>;
using Integers = std::vector<std::int32_t>;

std::vector<Token> encode(const Tokenizer& tokenizer, std::string_view text,
                          Origin origin = Origin::markup, Framing framing = Framing::none) {
  return tokenizer.encode(MarkedText(text, origin), framing);
}

/// Runs on each published vocabulary with its texts and the ids that `transformers` gave them.
class Published : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto path = test::shared_data("tokenizers/ggml-vocab-" + GetParam() + ".gguf")) {
      path_ = path->string();
    }
  }

  [[nodiscard]] Tokenizer load() const { return Tokenizer(GgufFile::read_metadata(path_)); }
  [[nodiscard]] std::string read(const char* suffix) const {
    return test::read_file(path_ + suffix);
  }

 private:
  std::string path_;
};

INSTANTIATE_TEST_SUITE_P(Tokenizer, Published, testing::Values("gpt-2", "llama-spm"));

TEST_P(Published, GivesThePublishedIdsAndDecodesThem) {
  constexpr std::string_view separator = "\n__ggml_vocab_test__\n";
  const Tokenizer tokenizer = load();
  const std::string texts = read(".inp");
  std::istringstream lines(read(".out"));
  std::size_t begin = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::size_t end = texts.find(separator, begin);
    ASSERT_NE(end, std::string::npos);
    const std::string text = texts.substr(begin, end - begin);
    begin = end + separator.size();
    std::istringstream ids(line);
    const std::vector<Token> expected(std::istream_iterator<Token>(ids), {});
    EXPECT_EQ(encode(tokenizer, text), expected) << text;
    EXPECT_EQ(tokenizer.decode(expected, ControlTokens::show), text);
  }
  EXPECT_EQ(begin, texts.size());
}

TEST_P(Published, AnyBytesRoundTrip) {
  const Tokenizer tokenizer = load();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int round = 0; round < 500; ++round) {
    std::string text;
    for (auto parts = random() % 24; parts > 0; --parts) {
      const std::string_view sample = "a é  😀\n<s>€";
      text += static_cast<char>(random());
      text += sample.substr(random() % sample.size(), random() % 6);
    }
    for (const Origin origin : {Origin::markup, Origin::user}) {
      ASSERT_EQ(tokenizer.decode(encode(tokenizer, text, origin), ControlTokens::show), text);
    }
  }
}

TEST_P(Published, MarksDoNotChangeOrdinaryText) {
  const Tokenizer tokenizer = load();
  const std::string_view text = "Hello  wörld's\n\n 1234 <b>";
  for (std::size_t cut = 0; cut <= text.size(); ++cut) {
    MarkedText marked(text.substr(0, cut), Origin::markup);
    marked.append(text.substr(cut), Origin::user);
    EXPECT_EQ(tokenizer.encode(marked, Framing::none), encode(tokenizer, text));
  }
}

/// A megabyte of `unit` and then a letter, so that the run does not reach the end of the text.
std::string megabyte_of(std::string_view unit) {
  std::string text(unit);
  while (text.size() < 1'000'000) {
    text += text;
  }
  return text + "x";
}

// Quadratic work on these texts would take hours.
TEST_P(Published, EncodesAMegabyteLongWord) {
  const Tokenizer tokenizer = load();
  for (const char* unit : {" ", "ab"}) {
    const std::string text = megabyte_of(unit);
    EXPECT_TRUE(tokenizer.decode(encode(tokenizer, text), ControlTokens::show) == text);
  }
}

TEST(PreTokenizer, SplitsMegabyteLongRuns) {
  // The last run is of marks that NFC must reorder.
  for (const char* unit : {" ", " \n", "A", "1", "!", "中", "\xFF", "\u0305\u0316"}) {
    const std::string text = megabyte_of(unit);
    for (const char* name :
         {"smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "deepseek-llm",
          "deepseek-coder", "deepseek-v3", "falcon", "minicpm5", "seed-coder", "viking"}) {
      std::size_t bytes = 0;
      const PreTokenizer pre_tokenizer(*find_pre_tokenizer_rules(name));
      pre_tokenizer.split(text, [&](std::string_view word) { bytes += word.size(); });
      EXPECT_EQ(bytes, text.size()) << name;
    }
  }
}

enum : Token { less, s, more, space, less_s, start, end, think, turn_end, padding, s_s };

/// Its merges would spell the control token "<s>".
Metadata small_bpe() {
  Metadata metadata("small.gguf");
  metadata.set("tokenizer.ggml.model", "gpt2");
  metadata.set("tokenizer.ggml.pre", "gpt-2");
  metadata.set_array("tokenizer.ggml.tokens", Strings{"<", "s", ">", "Ġ", "<s", "<s>", "<s>s>",
                                                      "<<", "<|im_end|>", "[PAD9]", "ss"});
  metadata.set_array("tokenizer.ggml.token_type", Integers{1, 1, 1, 1, 1, 3, 3, 4, 1, 5, 1});
  metadata.set_array("tokenizer.ggml.merges", Strings{"< s", "<s >"});
  metadata.set<std::int32_t>("tokenizer.ggml.bos_token_id", start);
  metadata.set<std::int32_t>("tokenizer.ggml.eos_token_id", end);
  return metadata;
}

Metadata small_sentence_piece() {
  Metadata metadata = small_bpe();
  metadata.set("tokenizer.ggml.model", "llama");
  metadata.erase("tokenizer.ggml.merges");
  metadata.set_array("tokenizer.ggml.scores", std::vector<float>(s_s + 1));
  metadata.set("tokenizer.ggml.add_space_prefix", false);
  metadata.set<std::int32_t>("tokenizer.ggml.unknown_token_id", padding);
  return metadata;
}

TEST(Tokenizer, AControlTokenNeedsEveryByteFromMarkup) {
  const Tokenizer tokenizer(small_sentence_piece());
  EXPECT_THAT(encode(tokenizer, "s<s>"), ElementsAre(s, start));
  for (std::size_t users = 0; users < 3; ++users) {
    MarkedText text;
    for (std::size_t index = 0; index < 3; ++index) {
      text.append(std::string_view("<s>").substr(index, 1),
                  index == users ? Origin::user : Origin::markup);
    }
    EXPECT_THAT(tokenizer.encode(text, Framing::none), ElementsAre(less_s, more));
  }
  EXPECT_THAT(encode(Tokenizer(small_bpe()), "<s>", Origin::user), ElementsAre(less, s, more));
}

TEST(Tokenizer, AUsersTextCannotSpellAMarkerThatIsUserDefined) {
  for (const char* marker : {"<|tool_call>", "<tool_call|>", "<|\"|>", "<｜User｜>"}) {
    Metadata metadata = small_sentence_piece();
    auto pieces = metadata.get_array<std::string>("tokenizer.ggml.tokens");
    pieces[think] = marker;
    metadata.set_array("tokenizer.ggml.tokens", pieces);
    const Tokenizer tokenizer(metadata);
    EXPECT_THAT(encode(tokenizer, marker), ElementsAre(think));
    EXPECT_THAT(encode(tokenizer, marker, Origin::user), testing::Not(testing::Contains(think)));
    EXPECT_FALSE(tokenizer.is_control(think)) << "a reply still shows it";
  }
}

TEST(Tokenizer, TakesTheLongestAddedTokenThatIsAllowed) {
  const Tokenizer tokenizer(small_bpe());
  EXPECT_THAT(encode(tokenizer, "<s>s><s>s"), ElementsAre(end, start, s));
  MarkedText text("<s>", Origin::markup);
  text.append("s><<", Origin::user);
  text.append("<s>", Origin::markup);
  EXPECT_THAT(tokenizer.encode(text, Framing::none), ElementsAre(start, s, more, think, start));
}

TEST(Tokenizer, FramesOnceAndOnlyAsTheModelAsks) {
  Metadata metadata = small_bpe();
  EXPECT_THAT(encode(Tokenizer(metadata), "s", Origin::user, Framing::document), ElementsAre(s));
  metadata.set("tokenizer.ggml.add_bos_token", true);
  metadata.set("tokenizer.ggml.add_eos_token", true);
  const Tokenizer tokenizer(metadata);
  EXPECT_THAT(encode(tokenizer, ""), IsEmpty());
  EXPECT_THAT(encode(tokenizer, "", Origin::user, Framing::document), ElementsAre(start, end));
  EXPECT_THAT(encode(tokenizer, "s", Origin::user, Framing::prompt), ElementsAre(start, s));
  EXPECT_THAT(encode(tokenizer, "<s> <s>s>", Origin::markup, Framing::document),
              ElementsAre(start, space, end));
}

TEST(Tokenizer, DescribesTokens) {
  const Tokenizer tokenizer(small_bpe());
  EXPECT_THAT(tokenizer.end_tokens(), ElementsAre(end, turn_end));
  EXPECT_TRUE(tokenizer.ends_generation(turn_end));
  EXPECT_FALSE(tokenizer.ends_generation(start));
  EXPECT_EQ(tokenizer.find("<s>"), start);
  EXPECT_EQ(tokenizer.find(" "), space);
  EXPECT_EQ(tokenizer.find("<s>s"), std::nullopt);
  const std::vector<Token> tokens{start, think, space, padding, turn_end};
  EXPECT_EQ(tokenizer.decode(tokens, ControlTokens::show), "<s><< <|im_end|>");
  EXPECT_EQ(tokenizer.decode(tokens, ControlTokens::hide), "<< ");
  EXPECT_THROW((void)tokenizer.piece(-1), ArgumentError);
  EXPECT_THROW((void)tokenizer.piece(tokenizer.size()), ArgumentError);
}

/// Whether `spelling` ends generation as the token "ss" of a vocabulary, with that kind.
bool ends_as(Metadata metadata, const std::string& spelling, TokenKind kind) {
  auto tokens = metadata.get_array<std::string>("tokenizer.ggml.tokens");
  auto kinds = metadata.get_array<std::int32_t>("tokenizer.ggml.token_type");
  tokens[s_s] = spelling;
  kinds[s_s] = static_cast<std::int32_t>(kind);
  metadata.set_array("tokenizer.ggml.tokens", tokens);
  metadata.set_array("tokenizer.ggml.token_type", kinds);
  return Tokenizer(metadata).ends_generation(s_s);
}

TEST(Tokenizer, EndsGenerationByATokensKindAndUse) {
  using enum TokenKind;
  for (const char* marker : {"<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|eot_id|>"}) {
    EXPECT_TRUE(ends_as(small_bpe(), marker, control)) << marker;
    EXPECT_TRUE(ends_as(small_bpe(), marker, user_defined)) << marker;
    EXPECT_FALSE(ends_as(small_sentence_piece(), marker, normal)) << marker;
  }
  EXPECT_FALSE(ends_as(small_bpe(), "<|fim_middle|>", control));
  // Gemma keeps HTML's tags whole, and Qwen has this one as a word.
  EXPECT_TRUE(ends_as(small_bpe(), "</s>", control));
  EXPECT_FALSE(ends_as(small_bpe(), "</s>", user_defined));
  EXPECT_FALSE(ends_as(small_bpe(), "</s>", normal));

  Metadata metadata = small_bpe();
  metadata.set_array("tokenizer.ggml.merges", Strings{"<| end|>"});
  EXPECT_FALSE(ends_as(metadata, "<|end|>", normal));
  metadata = small_bpe();
  metadata.set("tokenizer.chat_template", "{{ text }}<end_of_turn>");
  EXPECT_TRUE(ends_as(metadata, "<end_of_turn>", user_defined));
  metadata.set<std::int32_t>("tokenizer.ggml.fim_pad_token_id", s_s);
  EXPECT_TRUE(ends_as(metadata, "<gap>", control));
}

TEST(Tokenizer, TakesAWholeWordOnlyWhereMergesAreIgnored) {
  Metadata metadata = small_bpe();
  EXPECT_THAT(encode(Tokenizer(metadata), "ss"), ElementsAre(s, s));
  metadata.set("tokenizer.ggml.pre", "llama-bpe");
  EXPECT_THAT(encode(Tokenizer(metadata), "ss"), ElementsAre(s_s));
}

TEST(Tokenizer, SentencePieceWithoutByteTokensGivesOneUnknownForARun) {
  EXPECT_THAT(encode(Tokenizer(small_sentence_piece()), "sé€s"), ElementsAre(s, padding, s));
}

TEST(Tokenizer, RefusesWhatItDoesNotKnowByName) {
  for (const char* key : {"tokenizer.ggml.model", "tokenizer.ggml.pre"}) {
    Metadata metadata = small_bpe();
    metadata.set(key, "llama-b");
    EXPECT_THAT([&] { return Tokenizer(metadata); },
                ThrowsMessage<UnsupportedError>(AllOf(HasSubstr(key), HasSubstr("\"llama-b\""))));
  }
}

template <typename Value>
void expect_corrupt(Metadata metadata, const std::string& name, const Value& value,
                    const char* fault) {
  const std::string key = "tokenizer.ggml." + name;
  if constexpr (MetadataValue<Value>) {
    metadata.set(key, value);
  } else {
    metadata.set_array(key, value);
  }
  EXPECT_THAT([&] { return Tokenizer(metadata); },
              ThrowsMessage<FileError>(AllOf(HasSubstr("small.gguf"), HasSubstr(fault))))
      << key;
}

TEST(Tokenizer, NamesTheFaultInACorruptVocabulary) {
  expect_corrupt(small_bpe(), "tokens", Strings{}, "tokens has 0 tokens");
  expect_corrupt(small_bpe(), "token_type", Integers{1}, "token_type has 1 values for 11 tokens");
  expect_corrupt(small_bpe(), "token_type", Integers(11, 7), "token 0 the unknown type 7");
  expect_corrupt(small_bpe(), "token_type", Integers(11, 6), "byte token 0 as \"<\"");
  expect_corrupt(small_bpe(), "bos_token_id", 11, "bos_token_id is 11");
  expect_corrupt(small_bpe(), "eot_token_id", -2, "eot_token_id is -2");
  expect_corrupt(small_bpe(), "eos_token_ids", Integers{1, 99}, "eos_token_ids is 99");
  for (const char* merge : {"", "ss", "ss ", " ss"}) {
    expect_corrupt(small_bpe(), "merges", Strings{"s s", merge}, "at 1, which is not two tokens");
  }
  expect_corrupt(small_bpe(), "merges", Strings{"s <"}, "\"s <\" at 0, which does not make");
  expect_corrupt(small_sentence_piece(), "scores", std::vector<float>(3), "scores has 3 values");
  expect_corrupt(small_sentence_piece(), "scores", std::vector<float>(11, NAN), "scores is NaN");
  Metadata without_bos = small_bpe();
  without_bos.erase("tokenizer.ggml.bos_token_id");
  expect_corrupt(without_bos, "add_bos_token", true, "add_bos_token is true");
}

}  // namespace
}  // namespace kamerton
