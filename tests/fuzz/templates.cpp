// Jinja, alone and as a chat template.

#include <algorithm>
#include <sstream>

#include "fuzz/target.h"
#include "models/tiny_model.h"
#include "support/files.h"
#include "text/chat/chat_template.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::fuzz {
namespace {

constexpr std::size_t absent = std::string_view::npos;
/// A letter of the user's that has no other case.
constexpr std::string_view tracer = "😀";

/// Those that the seeds use.
constexpr std::string_view variables = R"({
    "text": "Héllo wörld-fuß 😀", "spaced": "\u3000 a b\t\n c\u00a0 ", "numbers": [3, 1, 2, 1.5, 1],
    "large": [18446744073709551615, -1000000000000000000000000000000, 1e22],
    "table": {"b": [1, {"c": null}], "A": "é\n", "a": true},
    "people": [{"name": "Al", "age": 30, "pet": {"kind": "cat"}}, {"name": "Bo", "age": 41}]})";

void check_marks(std::string_view source, const MarkedText& output) {
  if (source.find(tracer.front()) != absent || source.find("\\U") != absent) {
    return;  // The template may spell the tracer itself.
  }
  const std::string& text = output.text();
  const auto ranges = output.user_ranges();
  for (std::size_t at = text.find(tracer); at != absent; at = text.find(tracer, at + 1)) {
    const auto range = std::ranges::upper_bound(ranges, at, {}, &MarkedText::Range::end);
    require(range != ranges.end() && range->begin <= at && at + tracer.size() <= range->end,
            "the user's text stays marked", text);
  }
}

MarkedText render_chat(std::string_view source) {
  static const Tokenizer tokenizer(test::TinyModel().metadata);
  return ChatTemplate(source, "template", tokenizer)
      .render({.messages = {{.role = Role::system, .content = "Be 😀"},
                            {.content = "😀?"},
                            {.role = Role::assistant,
                             .reasoning = "😀",
                             .tool_calls = {{"id", "f", R"({"😀": ["😀"]})"}}},
                            {.role = Role::tool, .content = "😀", .tool_call_id = "id"}},
               .tools = {R"({"type": "function", "function": {"name": "f😀"}})"}});
}

bool check_template(std::string_view source) {
  static const jinja::Value values = jinja::parse_json(variables, Origin::user, "variables");
  return accepts<ArgumentError>([&] {
    const MarkedText output = source.find("messages") != absent
                                  ? render_chat(source)
                                  : jinja::Template(source, "template").render(values.as_dict());
    require(is_utf8(output.text()) || !is_utf8(source), "text yields text", output.text());
    check_marks(source, output);
  });
}

Inputs template_seeds() {
  Inputs seeds{
      "{{ bos_token }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
      "{%- for message in messages -%}<|{{ message.role }}|>{{ message.reasoning_content }}"
      "{{ message.content | trim }}{% for call in message.tool_calls %}"
      "{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
      "{% if add_generation_prompt %}<|assistant|>{% endif %}"};
  constexpr std::string_view first_faulty_case = "{{ nothing.x }}";
  constexpr std::string_view line_break = "⏎";
  std::istringstream cases(test::read_file(test::source_directory() / "tests/e2e/jinja_cases.txt"));
  for (std::string line; std::getline(cases, line) && line != first_faulty_case;) {
    for (std::size_t at = 0; (at = line.find(line_break)) != absent;) {
      line.replace(at, line_break.size(), "\n");
    }
    seeds.push_back(line);
  }
  return seeds;
}

}  // namespace

const Target jinja_target{"jinja", check_template, template_seeds};

}  // namespace kamerton::fuzz
