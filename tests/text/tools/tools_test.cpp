#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/error.h"
#include "formats/gguf/metadata.h"
#include "support/files.h"
#include "text/chat/chat_template.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tools/harmony_grammar.h"
#include "text/tools/plain_tools.h"
#include "text/tools/tool_call_parser.h"
#include "text/tools/tool_grammar.h"

namespace kamerton {
namespace {

using nlohmann::json;

constexpr std::array all_formats{
    ToolFormat::hermes,   ToolFormat::qwen_xml,     ToolFormat::lfm,
    ToolFormat::llama3,   ToolFormat::mistral_list, ToolFormat::mistral_args,
    ToolFormat::deepseek, ToolFormat::gemma,        ToolFormat::glm,
    ToolFormat::harmony,  ToolFormat::nemotron,     ToolFormat::deepseek_v31};

std::vector<std::string> definitions() {
  return {
      R"({"type": "function", "function": {"name": "write", "description": "Writes", "parameters": {
          "type": "object", "required": ["path"], "properties": {
            "path": {"type": "string", "description": "Where"}, "count": {"type": "integer", "description": "How many"},
            "force": {"type": "boolean", "description": "Even so"}, "mode": {"type": "string", "enum": ["a", "w"], "description": "How"}}}}})",
      R"({"type": "function", "function": {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}}})",
  };
}

struct Reply {
  std::string content;
  std::vector<std::pair<std::string, std::string>> calls;
  int complete = 0;

  bool operator==(const Reply&) const = default;

  /// [content, name, arguments, name, arguments, ...]
  [[nodiscard]] json summary() const {
    json all = json::array({content});
    for (const auto& [name, arguments] : calls) {
      all.push_back(name);
      all.push_back(json::parse(arguments, nullptr, false));
    }
    return all;
  }
};

Reply parse(ToolFormat format, const std::vector<std::string_view>& chunks,
            const std::vector<std::string>& offered = definitions()) {
  ToolCallParser parser(format, read_tools(offered));
  Reply reply;
  const auto take = [&](const std::vector<ToolPiece>& pieces) {
    for (const auto& [call, name, text] : pieces) {
      if (!name.empty()) {
        reply.calls.emplace_back(name, "");
      }
      ASSERT_TRUE(call == -1 || call + 1 == std::ssize(reply.calls));
      (call < 0 ? reply.content : reply.calls.back().second) += text;
    }
  };
  for (const std::string_view chunk : chunks) {
    take(parser.push(chunk));
  }
  take(parser.finish());
  reply.complete = parser.complete_calls();
  return reply;
}

/// Also checks that splitting the text at any byte, and at every byte, changes nothing.
Reply parse_every_way(ToolFormat format, std::string_view text) {
  Reply whole = parse(format, {text});
  std::vector<std::string_view> bytes;
  for (std::size_t cut = 0; cut < text.size(); ++cut) {
    EXPECT_TRUE(parse(format, {text.substr(0, cut), text.substr(cut)}) == whole) << cut << text;
    bytes.push_back(text.substr(cut, 1));
  }
  EXPECT_TRUE(parse(format, bytes) == whole) << text;
  return whole;
}

void expect_reply(ToolFormat format, std::string_view text, std::string_view summary) {
  const Reply reply = parse_every_way(format, text);
  EXPECT_EQ(reply.summary(), json::parse(summary)) << text;
  EXPECT_EQ(reply.complete, reply.calls.size()) << text;
}

TEST(ToolCallParser, ReadsEachFormat) {
  constexpr std::string_view calls =
      R"(["Sure.", "write", {"path": "é \"q\"\n\\", "count": 2, "force": true}, "now", {}])";
  const std::string arguments = R"({"path": "é \"q\"\n\\", "count": 2, "force": true})";
  const std::string first = R"({"name": "write", "arguments": )" + arguments + "}";
  const std::string second = R"({"name": "now", "arguments": {}})";
  expect_reply(ToolFormat::hermes,
               "Sure.\n<tool_call>\n" + first + "\n</tool_call>\n<tool_call>\n" + second +
                   "\n</tool_call>\n",
               calls);
  expect_reply(ToolFormat::mistral_list, "Sure.[TOOL_CALLS][" + first + ", " + second + "]", calls);
  expect_reply(ToolFormat::nemotron,
               "Sure.\n\n<TOOLCALL>[" + first + ", " + second + "]</TOOLCALL>\n", calls);
  expect_reply(ToolFormat::mistral_args,
               "Sure.[TOOL_CALLS]write[ARGS]" + arguments + "[TOOL_CALLS]now[ARGS]{}", calls);
  expect_reply(
      ToolFormat::lfm,
      R"(Sure.<|tool_call_start|>[write(path='é "q"\n\\', count=2, force=True), now()]<|tool_call_end|>)",
      calls);
  expect_reply(ToolFormat::qwen_xml,
               "Sure.\n\n<tool_call>\n<function=write>\n<parameter=path>\né "
               "\"q\"\n\\\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
               "<parameter=force>\nTrue\n</parameter>\n</function>\n</"
               "tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
               calls);
  expect_reply(
      ToolFormat::llama3,
      R"(<|python_tag|>{"name": "write", "parameters": {"path": "a"}}; {"name": "now", "parameters": {}})",
      R"(["", "write", {"path": "a"}, "now", {}])");
}

TEST(ToolCallParser, ReadsGemmasAndGlmsRawStrings) {
  constexpr std::string_view calls =
      R"(["Sure.", "write", {"path": "\n\"},\\<", "count": 2, "$a b": [{"c": "d"}]}, "now", {}])";
  expect_reply(
      ToolFormat::gemma,
      "Sure.<|tool_call>call:write{path:<|\"|>\n\"},\\<<|\"|>,count:2,"
      "$a b:[{<|\"|>c<|\"|>:<|\"|>d<|\"|>}]}<tool_call|><|tool_call>call:now{}<tool_call|>",
      calls);
  expect_reply(
      ToolFormat::glm,
      "Sure.\n<tool_call>write\n<arg_key>path</arg_key>\n<arg_value>\n\"},\\<</arg_value>\n"
      "<arg_key>count</arg_key><arg_value>2</arg_value><arg_key>$a b</arg_key>"
      "<arg_value>[{\"c\": \"d\"}]</arg_value></tool_call>\n<tool_call>now</tool_call>",
      calls);
}

TEST(ToolCallParser, AHarmonyHeaderNamesItsToolOnEitherSideOfTheChannel) {
  for (const std::string header : {" to=functions.write<|channel|>commentary json",
                                   "<|channel|>commentary to=functions.write <|constrain|>json",
                                   "<|channel|>analysis to=write"}) {
    expect_reply(ToolFormat::harmony,
                 "Wait.<|start|>assistant" + header + R"(<|message|>{"path": "a"})",
                 R"(["Wait.", "write", {"path": "a"}])");
  }
}

TEST(ToolCallParser, ABareObjectIsACallOnlyIfItNamesAnOfferedTool) {
  for (const ToolFormat format : all_formats) {
    expect_reply(format, R"( {"name": "now", "parameters": {}})", R"(["", "now", {}])");
    expect_reply(format, "```json\n{\"name\": \"now\"}\n```", R"(["", "now", {}])");
    for (const std::string text :
         {R"({"name": "Ada", "arguments": {}})", R"({"age": 3, "name": "now"})",
          R"(Use {"name": "now"})", " a <tool_ca", "[TOOL", "```json\n[1]\n``` \n",
          "<tool_call> is a tag"}) {
      expect_reply(format, text, json::array({text}).dump());
    }
  }
}

TEST(ToolCallParser, BareXmlIsACallOnlyIfItNamesAnOfferedTool) {
  expect_reply(ToolFormat::qwen_xml, "I will look.\n\n<function=now>\n</function>\n</tool_call>",
               R"(["I will look.", "now", {}])");
  for (const std::string text :
       {"See <function=other>\n</function>", "Write <function=now> to call it", "a <function=no"}) {
    expect_reply(ToolFormat::qwen_xml, text, json::array({text}).dump());
  }
}

TEST(ToolCallParser, ForgivesCommonSlips) {
  constexpr std::string_view call = R"(["", "write", {"path": "a"}])";
  for (const std::string body : {R"({"arguments": {"path": "a"}, "name": "write"})",
                                 R"({"name": "write", "arguments": "{\"path\": \"a\"}"})",
                                 R"({'name': 'write', 'arguments': {'path': 'a',}})",
                                 R"({"name": "write", "arguments": {path: a})",
                                 R"({"name": "write", "arguments": {"path": "a"}, "id": "x"})"}) {
    expect_reply(ToolFormat::hermes, "<tool_call>" + body + "</tool_call>", call);
    expect_reply(ToolFormat::hermes, "<tool_call>" + body, call);
  }
  expect_reply(ToolFormat::qwen_xml,
               "<function=write><parameter=path>a</parameter></function></tool_call>", call);
  expect_reply(
      ToolFormat::lfm,
      "<|tool_call_start|>[write(path='it's \\d\\x41\n', x=[1, (None,)])]<|tool_call_end|>Done",
      R"(["Done", "write", {"path": "it's \\dA\n", "x": [1, [null]]}])");
}

TEST(ToolCallParser, ReplacesHalfOfASurrogatePair) {
  expect_reply(ToolFormat::mistral_args,
               R"([TOOL_CALLS]write[ARGS]{"path": "\ud83d\ude00 \ud83d\u0041 \ude00 \ud83d"})",
               R"(["", "write", {"path": "😀 \ufffdA \ufffd \ufffd"}])");
}

TEST(ToolCallParser, AValueWithANullOrAByteOrderMarkIsAString) {
  using std::string_literals::operator""s;
  expect_reply(ToolFormat::lfm, "<|tool_call_start|>[write(count=1\0x, force=\uFEFFtrue)]"s,
               R"(["", "write", {"count": "1\u0000x", "force": "\ufefftrue"}])");
  expect_reply(ToolFormat::qwen_xml,
               "<function=write><parameter=count>1\0x</parameter></function>"s,
               R"(["", "write", {"count": "1\u0000x"}])");
}

TEST(ToolCallParser, XmlValuesTakeTheirTypeFromTheSchema) {
  expect_reply(
      ToolFormat::qwen_xml,
      "<tool_call><function=write><parameter=count>\n7\n</parameter><parameter=path>\n7\n</"
      "parameter> x\n\n</parameter>"
      "<parameter=mode>\ntrue\n</parameter><parameter=other>\n[1]\n</parameter></function></"
      "tool_call>",
      R"(["", "write", {"count": 7, "path": "7\n</parameter> x\n", "mode": "true", "other": [1]}])");
}

TEST(ToolCallParser, ArgumentsStreamAndACutOffCallIsNotComplete) {
  ToolCallParser parser(ToolFormat::hermes, read_tools(definitions()));
  const std::vector<ToolPiece> pieces =
      parser.push(R"(<tool_call>{"name": "write", "arguments": {"path": "a)");
  ASSERT_EQ(pieces.size(), 1);
  EXPECT_EQ(pieces[0].name, "write");
  EXPECT_EQ(pieces[0].text, R"({"path": "a)");
  EXPECT_THAT(parser.finish(), testing::IsEmpty());
  EXPECT_EQ(parser.complete_calls(), 0);
}

TEST(ToolCallParser, EveryCompleteCallHasAnObjectWhateverTheText) {
  const std::vector<std::string> words{"<tool_call>",
                                       "</tool_call>",
                                       "[TOOL_CALLS]",
                                       "[ARGS]",
                                       "<|tool_call_start|>",
                                       "<function=write>",
                                       "</function>",
                                       "<parameter=path>",
                                       "<parameter=count>",
                                       "</parameter>",
                                       R"({"name": "write", "arguments": {)",
                                       "now(",
                                       "{",
                                       "}",
                                       "[",
                                       "]",
                                       "(",
                                       ")",
                                       "\"",
                                       "'",
                                       "\\",
                                       "\\u00",
                                       ":",
                                       "=",
                                       ",",
                                       " ",
                                       "\n",
                                       "1",
                                       "e",
                                       "é",
                                       "\t"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed,cert-msc32-c,cert-msc51-cpp)
  int complete = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const ToolFormat format = all_formats.at(trial % all_formats.size());
    std::string text =
        std::string(tool_markers(format).open) + words[trial % 3 == 0 ? 5 : 10 + trial % 2];
    for (int word = 0; word < 14; ++word) {
      text += words[random() % words.size()];
    }
    const Reply reply = parse(format, {text});
    for (int call = 0; call < reply.complete; ++call, ++complete) {
      ASSERT_TRUE(json::parse(reply.calls[call].second, nullptr, false).is_object())
          << text << "\n"
          << reply.calls[call].second;
    }
  }
  EXPECT_GT(complete, 1000);
}

/// Every byte, an end token, and the markers as control tokens.
Tokenizer make_tokenizer() {
  std::vector<std::string> pieces{
      "<end>",  "<tool_call>",         "</tool_call>",     "[TOOL_CALLS]",
      "[ARGS]", "<|tool_call_start|>", "<|tool_call_end|>"};
  pieces.insert(pieces.end(), deepseek_markers.begin(), deepseek_markers.end());
  std::vector<std::int32_t> kinds(pieces.size(), 3);
  for (int byte = 0; byte < 256; ++byte) {
    pieces.push_back(fmt::format("<0x{:02X}>", byte));
    kinds.push_back(6);
  }
  Metadata metadata;
  metadata.set_array("tokenizer.ggml.tokens", pieces);
  metadata.set_array("tokenizer.ggml.scores", std::vector<float>(pieces.size()));
  metadata.set_array("tokenizer.ggml.token_type", kinds);
  metadata.set("tokenizer.ggml.eos_token_id", Token{0});
  metadata.set("tokenizer.ggml.add_space_prefix", false);
  metadata.set("tokenizer.ggml.model", "llama");
  return Tokenizer(metadata);
}

bool matches(const Grammar& grammar, const std::string& text) {
  const Tokenizer tokenizer = make_tokenizer();
  const TokenTrie trie(tokenizer);
  GrammarMatcher matcher(grammar, trie);
  for (const Token token : tokenizer.encode({text, Origin::markup}, Framing::none)) {
    if ((matcher.allowed()[token / 32] >> (token % 32) & 1U) == 0) {
      return false;
    }
    matcher.accept(token);
  }
  return matcher.complete();
}

TEST(ToolCallGrammar, HoldsCallsToTheirSchemas) {
  const std::vector<Tool> tools = read_tools(definitions());
  const auto check = [&](ToolFormat format, std::string_view frame, std::string_view good,
                         std::string_view bad) {
    const Grammar grammar = tool_call_grammar(format, tools, false);
    const std::string call = fmt::format(fmt::runtime(frame), good);
    EXPECT_TRUE(matches(grammar, call)) << call;
    EXPECT_EQ(parse(format, {call}).complete, 1) << call;
    EXPECT_FALSE(matches(grammar, fmt::format(fmt::runtime(frame), bad))) << call;
    EXPECT_FALSE(matches(grammar, "Sure." + call));
    EXPECT_FALSE(matches(tool_call_grammar(format, std::span(tools).last(1), false), call));
  };
  constexpr std::string_view good = R"({"path": "a", "count": 1})";
  check(ToolFormat::hermes, "<tool_call>\n{{\"name\": \"write\", \"arguments\": {}}}\n</tool_call>",
        good, "{}");
  check(ToolFormat::llama3, R"({{"name": "write", "parameters": {}}})", good, R"({"path": 1})");
  check(ToolFormat::nemotron, R"(<TOOLCALL>[{{"name": "write", "arguments": {}}}]</TOOLCALL>)",
        good, "{}");
  check(ToolFormat::deepseek_v31,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        good, "{}");
  check(ToolFormat::mistral_list, R"([TOOL_CALLS][{{"name": "write", "arguments": {}}}])", good,
        "[]");
  check(ToolFormat::mistral_args, "[TOOL_CALLS]write[ARGS]{}", good, R"({"count": 1})");
  check(ToolFormat::mistral_args, "[TOOL_CALLS]write[CALL_ID]abc123XYZ[ARGS]{}", good, "{}");
  check(ToolFormat::lfm, "<|tool_call_start|>[write({})]<|tool_call_end|>", R"(path="a", mode="w")",
        R"(path="a", mode="x")");
  check(ToolFormat::glm,
        "<tool_call>write<arg_key>path</arg_key><arg_value>{}</arg_value></tool_call>", "a\n</arg",
        "a</arg_value>b");
  check(ToolFormat::qwen_xml,
        "<tool_call>\n<function=write>\n<parameter=path>\n{}\n</parameter>\n</function>\n</"
        "tool_call>",
        "<</p> </param<", "a</parameter>b");
}

TEST(ToolCallGrammar, HoldsGemmasNotationToTheSchema) {
  const std::vector<std::string> offered{
      R"({"name": "f", "parameters": {"required": ["z"], "properties": {
      "z": {"type": "array", "items": {"enum": ["x", 1]}}, "a b": {"type": "object"},
      "m": {"type": "string", "maxLength": 2}}}})"};
  const Grammar grammar = tool_call_grammar(ToolFormat::gemma, read_tools(offered), false);
  const auto allows = [&](const std::string& arguments) {
    return matches(grammar, "<|tool_call>call:f{" + arguments + "}<tool_call|>");
  };
  EXPECT_TRUE(allows(R"(<|"|>a b<|"|>:{k:null},m:<|"|>"\<|"|>,z:[<|"|>x<|"|>,1])"));
  EXPECT_FALSE(allows(R"(z:["x"])") || allows(R"("z":[])") || allows(R"(m:<|"|>abc<|"|>,z:[])") ||
               allows(""));
}

TEST(ToolCallGrammar, HoldsAHarmonyReplyToItsHeaders) {
  const Grammar calls = optional_call_grammar(ToolFormat::harmony, read_tools(definitions()), true);
  const Grammar fresh = after_analysis(calls, HarmonyReader::Part::header);
  const std::string analysis = "<|channel|>analysis<|message|><|start|>assistant";
  for (const std::string last :
       {"<|channel|>final<|message|>Hi", " to=functions.now<|channel|>commentary<|message|>{}",
        "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"}) {
    EXPECT_TRUE(matches(fresh, last) && matches(fresh, analysis + last)) << last;
    EXPECT_TRUE(matches(after_analysis(calls, HarmonyReader::Part::reasoning),
                        "<|start|>assistant" + last));
  }
  EXPECT_FALSE(matches(fresh, "Hi") || matches(fresh, analysis) ||
               matches(fresh, " to=functions.write<|channel|>commentary<|message|>{}"));
}

TEST(ToolCallGrammar, ANameMayHoldAnyLetters) {
  const std::vector<std::string> offered{
      R"x({"name": "web: a>b (new)", "parameters": {"properties": {"x > y": {"const": 1}}}})x"};
  for (const auto& [format, call] : std::vector<std::pair<ToolFormat, std::string>>{
           {ToolFormat::lfm, R"(<|tool_call_start|>[web: a>b (new)("x > y"=1)]<|tool_call_end|>)"},
           {ToolFormat::mistral_args, R"([TOOL_CALLS]web: a>b (new)[ARGS]{"x > y": 1})"},
           {ToolFormat::qwen_xml,
            "<tool_call>\n<function=web: a>b (new)>\n<parameter=x > y>\n1\n</parameter>\n"
            "</function>\n</tool_call>"}}) {
    EXPECT_TRUE(matches(tool_call_grammar(format, read_tools(offered), false), call)) << call;
    EXPECT_EQ(parse(format, {call}, offered).summary(),
              json::parse(R"x(["", "web: a>b (new)", {"x > y": 1}])x"));
  }
}

TEST(ToolCallGrammar, RefusesABareNameThatStartsLikeAList) {
  const std::vector<Tool> tools = read_tools(std::vector<std::string>{R"({"name": "[f]"})"});
  EXPECT_THAT([&] { tool_call_grammar(ToolFormat::mistral_args, tools, false); },
              testing::ThrowsMessage<ArgumentError>(testing::HasSubstr("\"[f]\"")));
  EXPECT_NO_THROW(tool_call_grammar(ToolFormat::hermes, tools, false));
}

TEST(ToolCallGrammar, AllowsSeveralCallsOnlyInParallel) {
  const std::vector<Tool> tools = read_tools(definitions());
  const std::string twice = "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[ARGS]{}";
  EXPECT_TRUE(matches(tool_call_grammar(ToolFormat::mistral_args, tools, true), twice));
  EXPECT_FALSE(matches(tool_call_grammar(ToolFormat::mistral_args, tools, false), twice));
}

TEST(ToolCallGrammar, AnOptionalCallFollowsAnyText) {
  const Grammar grammar =
      optional_call_grammar(ToolFormat::mistral_args, read_tools(definitions()), true);
  EXPECT_TRUE(matches(grammar, "No [TOOL is needed."));
  EXPECT_TRUE(matches(grammar, "So:[TOOL_CALLS]now[ARGS]{}"));
  EXPECT_FALSE(matches(grammar, "So:[TOOL_CALLS]other[ARGS]{}"));
}

TEST(ToolCallGrammar, ABareStringFollowsItsSchema) {
  const std::vector<std::string> offered{R"({"name": "f", "parameters": {"properties": {
      "a": {"anyOf": [{"$ref": "#/$defs/code"}, {"const": "none"}, {"type": "null"}]}},
      "$defs": {"code": {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3}}}})"};
  const Grammar grammar = tool_call_grammar(ToolFormat::qwen_xml, read_tools(offered), false);
  const auto allows = [&](const std::string& value) {
    return matches(grammar, "<tool_call>\n<function=f>\n<parameter=a>\n" + value +
                                "\n</parameter>\n</function>\n</tool_call>");
  };
  EXPECT_TRUE(allows("ABC") && allows("none") && allows("null"));
  EXPECT_FALSE(allows("ABCD") || allows("abc") || allows("\"ABC\""));
}

TEST(ToolCallGrammar, LeavesOutOnlyWhatItCannotEnforce) {
  const std::vector<std::string> odd{R"x({"name": "f", "parameters": {"required": 3, "properties": {
      "a": {"pattern": "(?=x)"}, "b": {"$ref": "http://elsewhere"}, "c": {"multipleOf": 3, "maximum": 5}, "d": 7,
      "e": {"oneOf": [{"type": "integer"}, {"type": "number"}], "enum": null}, "f": {"type": "int"}}}})x"};
  for (const ToolFormat format : all_formats) {
    EXPECT_NO_THROW(tool_call_grammar(format, read_tools(odd), true));
  }
  const Grammar grammar = tool_call_grammar(ToolFormat::mistral_args, read_tools(odd), false);
  EXPECT_TRUE(matches(grammar, R"([TOOL_CALLS]f[ARGS]{"a": "y", "c": 4, "e": 1, "f": []})"));
  for (const std::string arguments :
       {R"({"a": 1})", R"({"c": 6})", R"({"e": ""})", R"({"z": 1})"}) {
    EXPECT_FALSE(matches(grammar, "[TOOL_CALLS]f[ARGS]" + arguments)) << arguments;
  }
}

/// The calls in what follows the question.
void expect_calls(ToolFormat format, const MarkedText& prompt, const std::vector<ToolCall>& calls) {
  std::string text = prompt.text().substr(prompt.text().find("QUESTION"));
  text.erase(0, format == ToolFormat::llama3 ? text.find('{') : 0);
  const Reply reply = parse(format, {text});
  std::vector<std::string_view> bytes;
  for (const char& byte : text) {
    bytes.emplace_back(&byte, 1);
  }
  EXPECT_TRUE(parse(format, bytes) == reply) << text;
  ASSERT_EQ(reply.complete, calls.size()) << text;
  for (std::size_t index = 0; index < calls.size(); ++index) {
    EXPECT_EQ(reply.calls[index].first, calls[index].name) << text;
    EXPECT_EQ(json::parse(reply.calls[index].second), json::parse(calls[index].arguments)) << text;
  }
}

void expect_round_trip(const std::filesystem::path& path) {
  SCOPED_TRACE(path.string());
  const ChatTemplate chat(test::read_file(path), "template", make_tokenizer());
  const ToolFormat format = tool_format_of(chat);
  std::vector<ToolCall> calls{
      {"call_1", "write",
       R"x({"path": "a \"b\" it's\né f('c', d['e'])", "count": 12, "force": false,)x"
       R"( "more": [null, "'", {"x": -0.5}]})"},
      {"call_2", "now", "{}"},
      {"call_3", "write", R"({"path": "12"})"}};
  calls.resize(format == ToolFormat::llama3 ? 1 : calls.size());
  const Conversation conversation{
      .messages = {{Role::user, "QUESTION"}, {.role = Role::assistant, .tool_calls = calls}},
      .tools = definitions(),
      .end = PromptEnd::closed};
  expect_calls(format, render_with_tools(chat, conversation), calls);
  if (format == ToolFormat::deepseek || format == ToolFormat::deepseek_v31) {
    expect_calls(format, chat.render(conversation), calls);
  }
}

TEST(ToolCallParser, ReadsWhatEveryPublishedTemplateWrites) {
  int templates = 0;
  for (const char* name : {"templates", "tool-templates"}) {
    const auto folder = test::shared_data(name);
    if (!folder) {
      return;
    }
    for (const std::filesystem::path& path : std::filesystem::directory_iterator(*folder)) {
      expect_round_trip(path);
      ++templates;
    }
  }
  EXPECT_GE(templates, 21);
}

}  // namespace
}  // namespace kamerton
