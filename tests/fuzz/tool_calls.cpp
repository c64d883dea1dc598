// A model's tool calls, and the definitions of tools.

#include <array>

#include "fuzz/grammar_walk.h"
#include "fuzz/target.h"
#include "text/tools/tool_call_parser.h"
#include "text/tools/tool_grammar.h"

namespace kamerton::fuzz {
namespace {

/// A reply in each ToolFormat.
constexpr std::array replies{
    R"(Sure. <tool_call>{"name": "write", "arguments": {"path": "é \"\n\ud83d\ude00", "count": -2.5e3}})"
    R"(</tool_call> <tool_call>{'arguments': "{\"a\": [1, null]}", 'name': 'now',}</tool_call>)",
    "<tool_call>\n<function=write>\n<parameter=path>\na\n</parameter>\n<parameter=count>\n2\n"
    "</parameter>\n<parameter=x>\n[True]\n</parameter>\n</function>\n</tool_call> Done",
    R"(<|tool_call_start|>[write(path='it\'s \x41', x=[1, (None,), {'a': False}]), now()]<|tool_call_end|>)",
    R"(<|python_tag|>{"name": "write", "parameters": {"mode": "a"}}; {"name": "now", "parameters": {}})",
    R"([TOOL_CALLS][{"name": "write", "arguments": {path: a}, "id": "x"}, {"name": "now"}])",
    R"(So[TOOL_CALLS]write[ARGS]{"count": 1}[TOOL_CALLS]now[CALL_ID]abc123XYZ[ARGS]{})",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>{\"count\": 1}<｜tool▁call▁end｜>",
    R"(<|tool_call>call:write{path:<|"|>a"\<|"|>,x:[{<|"|>k<|"|>:-1.5}]}<tool_call|><|tool_call>call:now{})",
    "<tool_call>write\n<arg_key>path</arg_key>\n<arg_value>a</arg_value><arg_key>count</arg_key>"
    "<arg_value>2</arg_value></tool_call><tool_call>now</tool_call>",
    R"(<|start|>assistant<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"path": "a"})",
    R"(So <TOOLCALL>[{"name": "write", "arguments": "{\"path\": \"a\"}"}, {"name": "now"}]</TOOLCALL>)",
    "So<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>{\"path\": "
    "\"a\"}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"};
static_assert(replies.size() == static_cast<std::size_t>(ToolFormat::deepseek_v31) + 1);

constexpr std::string_view definition =
    R"({"type":"function","function":{"name":"write","parameters":{"type":"object",)"
    R"("required":["path"],"properties":{"path":{"type":"string","maxLength":2},)"
    R"("count":{"anyOf":[{"type":"integer"},{"$ref":"#/$defs/none"}]},"mode":{"enum":["a","w"]}},)"
    R"("$defs":{"none":{"type":"null"}}}}})";

struct Reply {
  struct Call {
    std::string name;
    std::string arguments;

    bool operator==(const Call&) const = default;
  };

  std::string content;
  std::vector<Call> calls;
  int complete_calls = 0;

  bool operator==(const Reply&) const = default;
};

Reply parse(ToolFormat format, const std::vector<Tool>& tools, std::string_view text,
            std::size_t step) {
  ToolCallParser parser(format, tools);
  const bool is_text = is_utf8(text);
  Reply reply;
  const auto take = [&](const std::vector<ToolPiece>& pieces) {
    for (const ToolPiece& piece : pieces) {
      if (!piece.name.empty()) {
        reply.calls.push_back({piece.name});
      }
      require(piece.call == -1 || piece.call + 1 == std::ssize(reply.calls),
              "calls are named first, and do not interleave");
      (piece.call < 0 ? reply.content : reply.calls.back().arguments) += piece.text;
    }
  };
  for (std::size_t at = 0; at < text.size(); at += step) {
    take(parser.push(text.substr(at, step)));
  }
  take(parser.finish());
  reply.complete_calls = parser.complete_calls();

  require(!is_text || is_utf8(reply.content), "text yields text", reply.content);
  for (int index = 0; is_text && index < reply.complete_calls; ++index) {
    const auto& [name, arguments] = reply.calls.at(index);
    require(is_utf8(name) && arguments.starts_with('{') && is_json(arguments),
            "a complete call has a name and a JSON object", arguments);
  }
  return reply;
}

bool check_reply(std::string_view input) {
  static const std::vector<Tool> tools =
      read_tools(Inputs{std::string(definition), R"({"name":"now"})"});
  const auto format = static_cast<ToolFormat>(take_choice(input, replies.size()));
  const Reply whole = parse(format, tools, input, input.size());
  for (const std::size_t step : {1, 7}) {
    require(parse(format, tools, input, step) == whole, "a reply reads the same however it is cut");
  }
  return whole.complete_calls > 0;
}

Inputs reply_seeds() {
  Inputs seeds{with_choice(0, "```json\n{\"name\": \"now\"}\n```")};
  for (std::size_t format = 0; format < replies.size(); ++format) {
    seeds.push_back(with_choice(format, replies[format]));
  }
  return seeds;
}

bool check_definition(std::string_view input) {
  const auto format = static_cast<ToolFormat>(take_choice(input, replies.size()));
  return accepts<ArgumentError>([&] {
    const std::vector<Tool> tools = read_tools(Inputs{std::string(input)});
    if (const auto text = draw_text(tool_call_grammar(format, tools, false), input)) {
      // Harmony's prompt has the start of the first header.
      const std::string whole =
          std::string(format == ToolFormat::harmony ? tool_markers(format).open : "") + *text;
      const Reply reply = parse(format, tools, whole, whole.size());
      require(reply.complete_calls == 1 && reply.calls.front().name == tools.front().name,
              "what a tool's grammar allows is read as a call of it", *text);
    }
  });
}

Inputs definition_seeds() {
  Inputs seeds;
  for (std::size_t format = 0; format < replies.size(); ++format) {
    seeds.push_back(with_choice(format, definition));
  }
  return seeds;
}

}  // namespace

const Target tool_calls_target{"tool_calls", check_reply, reply_seeds};
const Target tool_grammar_target{"tool_grammar", check_definition, definition_seeds};

}  // namespace kamerton::fuzz
