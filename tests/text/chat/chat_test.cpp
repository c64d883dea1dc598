#include <fmt/format.h>
#include <gmock/gmock.h>

#include "formats/gguf/metadata.h"
#include "text/chat/chat_template.h"
#include "text/chat/reasoning_splitter.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

using testing::ElementsAre;
using testing::Pair;

enum : Token { a, space, newline, a_newline, think, end_think, end, spelled, spelled_rest, bytes };

/// A SentencePiece vocabulary of the tokens above, then every byte. Any `markers` follow as control
/// tokens, in place of those for thinking.
Metadata make_metadata(const std::vector<std::string>& markers = {}) {
  std::vector<std::string> pieces{"a",        "▁",     "\n",   "a\n", "<think>",
                                  "</think>", "<end>", "</th", "ink>"};
  std::vector<std::int32_t> kinds{1, 1, 1, 1, 4, 4, 3, 1, 1};
  for (int byte = 0; byte < 256; ++byte) {
    pieces.push_back(fmt::format("<0x{:02X}>", byte));
    kinds.push_back(6);
  }
  if (!markers.empty()) {
    pieces[think] = "<unused>";
    pieces.insert(pieces.end(), markers.begin(), markers.end());
    kinds.resize(pieces.size(), 3);
  }
  Metadata metadata;
  metadata.set("tokenizer.ggml.model", "llama");
  metadata.set("tokenizer.ggml.add_space_prefix", false);
  metadata.set("tokenizer.ggml.eos_token_id", Token{end});
  metadata.set_array("tokenizer.ggml.tokens", pieces);
  metadata.set_array("tokenizer.ggml.token_type", kinds);
  metadata.set_array("tokenizer.ggml.scores", std::vector<float>(pieces.size()));
  return metadata;
}

/// The reasoning and the content.
std::pair<std::string, std::string> split(const std::vector<Token>& prompt,
                                          const std::vector<Token>& reply,
                                          const Tokenizer& tokenizer = Tokenizer(make_metadata())) {
  ReasoningSplitter splitter(tokenizer, prompt);
  std::pair<std::string, std::string> parts;
  for (const Token token : reply) {
    const ReplyPiece piece = splitter.push(token);
    (piece.reasoning ? parts.first : parts.second) += piece.bytes;
  }
  return parts;
}

TEST(ReasoningSplitter, DropsTheMarkersAndTheSpaceAroundThem) {
  EXPECT_THAT(split({a}, {newline, think, newline, a_newline, space, a_newline, end_think, newline,
                          newline, a_newline, end}),
              Pair("a\n a", "a\n"));
}

TEST(ReasoningSplitter, ASpelledOutMarkerIsText) {
  EXPECT_THAT(split({a}, {think, spelled, spelled_rest, a}), Pair("</think>a", ""));
}

TEST(ReasoningSplitter, OnlyTheEndOfThePromptOpensReasoning) {
  EXPECT_THAT(split({think, newline}, {a, end_think, a, a}), Pair("a", "aa"));
  EXPECT_THAT(split({think, a, newline}, {a}), Pair("", "a"));
  EXPECT_THAT(split({think, end_think, newline}, {think, a}), Pair("", "<think>a"));
}

TEST(ReasoningSplitter, AReplyWithoutReasoningIsUnchanged) {
  EXPECT_THAT(split({}, {space, a_newline, think, end_think}), Pair("", " a\n<think></think>"));
}

/// The same for texts, in a vocabulary with Gemma's and Harmony's markers.
std::pair<std::string, std::string> split_text(std::string_view prompt, std::string_view reply) {
  const Tokenizer tokenizer(make_metadata(
      {"<|channel>", "<channel|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"}));
  const auto encode = [&](std::string_view text) {
    return tokenizer.encode({text, Origin::markup}, Framing::none);
  };
  return split(encode(prompt), encode(reply), tokenizer);
}

TEST(ReasoningSplitter, GemmasLabelIsNoPartOfTheReasoning) {
  EXPECT_THAT(split_text("a", "<|channel>thought\nthought\n<channel|>So"), Pair("thought", "So"));
  EXPECT_THAT(split_text("<|channel>thought\n", "though<channel|>So"), Pair("though", "So"));
  EXPECT_THAT(split_text("<|channel>thought\n<channel|>", "thought"), Pair("", "thought"));
  EXPECT_THAT(split_text("<|channel>thought again", "So"), Pair("", "So"));
}

TEST(ReasoningSplitter, HarmonyGoesByEachMessagesHeader) {
  EXPECT_THAT(split_text("<|start|>assistant",
                         "<|channel|>analysis<|message|>One<|end|><|start|>assistant<|channel|>"
                         "commentary<|message|>Wait. <|end|>"
                         "<|start|>assistant<|channel|>analysis<|message|> "
                         "two<|end|><|start|>assistant<|channel|>final<|message|>Done"),
              Pair("One two", "Wait. Done"));
  EXPECT_THAT(split_text("<|start|>assistant<|channel|>analysis<|message|>On", "e"), Pair("e", ""));
  EXPECT_THAT(split_text("<|start|>assistant<|channel|>final<|message|>Do", "ne"), Pair("", "ne"));
  const std::string headless(600, 'x');
  EXPECT_THAT(split_text("<|start|>assistant", headless), Pair("", headless));
}

TEST(ChatTemplate, AUsersControlTokenStaysText) {
  Metadata metadata = make_metadata();
  const Tokenizer tokenizer(metadata);
  EXPECT_FALSE(ChatTemplate::from_model(metadata, tokenizer));
  metadata.set("tokenizer.chat_template", "{{ messages[0].content + eos_token }}");
  const MarkedText prompt = ChatTemplate::from_model(metadata, tokenizer)
                                .value()
                                .render({.messages = {{.content = "<end>"}}});
  EXPECT_THAT(tokenizer.encode(prompt, Framing::prompt),
              ElementsAre(bytes + '<', bytes + 'e', bytes + 'n', bytes + 'd', bytes + '>', end));
}

TEST(ChatTemplate, ToolsUseTheirOwnTemplate) {
  Metadata metadata = make_metadata();
  metadata.set("tokenizer.chat_template", "plain");
  metadata.set("tokenizer.chat_template.tool_use", "tools");
  const ChatTemplate chat = ChatTemplate::from_model(metadata, Tokenizer(metadata)).value();
  EXPECT_EQ(chat.render({}).text(), "plain");
  EXPECT_EQ(chat.render({.tools = {"{}"}}).text(), "tools");
}

}  // namespace
}  // namespace kamerton
