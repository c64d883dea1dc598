#include "text/tools/tool_call_parser.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <random>

#include "text/chat/harmony.h"
#include "text/tools/values.h"

namespace kamerton {
namespace {

using tools::Parse;
using tools::skip_space;
using tools::TextStream;

/// The text of a JSON string. Empty for anything else.
std::string unquote(const std::string& json) {
  const auto value = nlohmann::json::parse(json, nullptr, false);
  return value.is_string() ? value.get<std::string>() : "";
}

/// Arguments are an object, which some models put inside a string.
std::string as_object(const std::string& json) {
  const std::string inner = json.starts_with('"') ? unquote(json) : json;
  return tools::is_json(inner) && nlohmann::json::parse(inner).is_object() ? inner : "{}";
}

/// XML gives every value as bare text, so only the schema tells the string "1" from the number.
std::string typed_value(const std::string& text, const grammar::ValueOutline& outline) {
  const std::string json = text == "True"    ? "true"
                           : text == "False" ? "false"
                           : text == "None"  ? "null"
                                             : text;
  if (!tools::is_json(json) || std::ranges::count(outline.texts, text) > 0) {
    return tools::quote(text);
  }
  const grammar::Types type = grammar::type_of(grammar::Json::parse(json));
  const bool fits = type != grammar::type::string && (outline.types & type) != 0;
  return fits || (outline.types & grammar::type::string) == 0 ? json : tools::quote(text);
}

/// What ends a bare value.
struct ValueEnd {
  std::string_view tag;
  std::array<std::string_view, 3> following_tags;
  std::string_view padding;  ///< It may stand on either side of the value.
};

constexpr ValueEnd qwen_value_end{
    "</parameter>", {"<parameter=", "</function>", "</tool_call>"}, "\n"};
constexpr ValueEnd glm_value_end{glm_markers[3], {glm_markers[0], "</tool_call>"}};

}  // namespace

class ToolCallParser::Implementation {
 public:
  Implementation(ToolFormat format, std::vector<Tool> tools)
      : format_(format),
        markers_(tool_markers(format)),
        value_end_(format == ToolFormat::glm ? glm_value_end : qwen_value_end),
        tools_(std::move(tools)),
        reply_(read_reply()) {
    reply_.await_suspend(std::noop_coroutine());
  }

  const std::vector<ToolPiece>& push(std::string_view text, bool last) {
    pieces_.clear();
    text_.append(text);
    if (last) {
      text_.close();
    }
    reply_.await_resume();
    flush_arguments();
    return pieces_;
  }

  [[nodiscard]] const ToolMarkers& markers() const { return markers_; }
  [[nodiscard]] int complete_calls() const { return complete_calls_; }

 private:
  Parse read_reply() {
    // An object with no marker is a call only before any content.
    for (bool has_content = false;;) {
      const std::size_t start = text_.position();
      co_await skip_space(text_);
      const std::size_t after_space = text_.position();
      const int earlier_calls = calls_;
      if (co_await text_.accept(markers_.open)) {
        co_await read_marked_calls();
      } else if (format_ == ToolFormat::qwen_xml) {
        co_await read_bare_xml_call();
      } else if (format_ == ToolFormat::deepseek) {
        if (co_await text_.accept(deepseek_markers.front())) {
          co_await read_deepseek_calls();
        }
      }
      if (!has_content && text_.position() == after_space) {
        co_await read_bare_call();
      }
      if (calls_ > earlier_calls) {
        continue;
      }
      text_.rewind(after_space);
      const bool ended = co_await text_.peek() == TextStream::end;
      if (!ended) {
        text_.take();
      }
      if (calls_ == 0 || !ended) {
        add_content(text_.since(has_content || calls_ == 0 ? start : after_space));
      }
      if (ended) {
        co_return true;
      }
      has_content = true;
    }
  }

  Parse read_marked_calls() {
    if (format_ == ToolFormat::harmony) {
      co_return co_await read_harmony_call();
    }
    if (format_ == ToolFormat::deepseek_v31) {
      co_return co_await read_deepseek_calls();
    }
    co_await skip_space(text_);
    const bool listed = co_await text_.accept("[");
    while (co_await read_call()) {
      const std::size_t after_call = text_.position();
      co_await skip_space(text_);
      const int next = co_await text_.peek();
      if (next == ',' || next == ';') {
        text_.take();
      } else if (next != '{' && (next != '<' || format_ != ToolFormat::qwen_xml)) {
        text_.rewind(after_call);
        break;
      }
    }
    co_await accept_after_space(listed ? "]" : "");
    co_return co_await accept_after_space(markers_.close);
  }

  /// Takes nothing unless it finds a call.
  Parse read_call() {
    const std::size_t start = text_.position();
    const int earlier_calls = calls_;
    co_await skip_space(text_);
    if (co_await text_.accept("{")) {
      co_await read_json_call(format_ == ToolFormat::llama3);
    } else if (co_await text_.accept("<function=")) {
      co_await read_xml_call();
    } else if (format_ == ToolFormat::glm) {
      co_await read_glm_call();
    } else if (format_ == ToolFormat::gemma) {
      co_await text_.accept("call:");
      co_await read_named_call("{");
    } else {
      co_await read_named_call(markers_.arguments.empty() ? "(" : markers_.arguments);
    }
    if (calls_ == earlier_calls) {
      text_.rewind(start);
    }
    co_return calls_ > earlier_calls;
  }

  /// These models often leave out the opening marker, above all after a sentence. Takes nothing
  /// unless it finds a call of an offered tool.
  Parse read_bare_xml_call() {
    const std::size_t start = text_.position();
    if (!co_await text_.accept("<function=")) {
      co_return false;
    }
    const std::size_t name_start = text_.position();
    std::string name;
    bool is_call = co_await accept_offered_name(tools_, ">", name);
    if (is_call) {
      text_.take();
      is_call = co_await accept_following_tag();
    }
    text_.rewind(is_call ? name_start : start);
    if (is_call) {
      co_await read_xml_call();
      co_await accept_after_space(markers_.close);
    }
    co_return is_call;
  }

  /// After the marker that opens them all. Between its own, a call is `f`, the separator and an
  /// object. R1 has `function`, the separator, `f` and the object in a code fence.
  Parse read_deepseek_calls() {
    const auto& [open_all, close_all, open_one, close_one, separator] = deepseek_markers;
    while (co_await accept_after_space(open_one)) {
      std::string name;
      co_await accept_offered_name(tools_, separator, name);
      co_await tools::read_name(text_, name);
      co_await text_.accept(separator);
      std::string second_name;
      co_await accept_offered_name(tools_, "\n", second_name);
      co_await tools::read_name(text_, second_name);
      name = second_name.empty() ? name : second_name;
      co_await accept_after_space("```json");
      const bool has_arguments = co_await accept_after_space("{");
      if (name.empty() || !has_arguments) {
        co_return false;
      }
      open_call(name);
      close_call(co_await tools::read_members(text_, arguments_, '}'));
      co_await accept_after_space("```");
      co_await accept_after_space(close_one);
    }
    co_return co_await accept_after_space(close_all);
  }

  Parse read_bare_call() {
    const bool fenced = co_await text_.accept("```json");
    if (co_await accept_after_space("{")) {
      co_await read_json_call(true);
    }
    if (calls_ > 0) {
      co_await accept_after_space(fenced ? "```" : ";");
    }
    co_return true;
  }

  /// After the brace. With `cautious`, the object is content unless it names an offered tool.
  Parse read_json_call(bool cautious) {
    std::string name;
    std::string held;
    bool streamed = false;
    for (std::string key; co_await read_member_key(key);) {
      const bool holds_arguments = key == "arguments" || key == "parameters";
      if (cautious && !streamed && !holds_arguments && key != "name" && key != "type" &&
          key != "id") {
        co_return false;
      }
      const int next = co_await text_.peek();
      if (holds_arguments && !streamed && !name.empty() && next == '{') {
        open_call(name);
        close_call(co_await tools::read_value(text_, arguments_));
        streamed = true;
        continue;
      }
      std::string value;
      if (!co_await tools::read_value(text_, value)) {
        co_return false;
      }
      if (key == "name") {
        name = unquote(value);
      } else if (holds_arguments) {
        held = std::move(value);
      }
      if (cautious && !streamed && key == "name" && find_tool(tools_, name) == nullptr) {
        co_return false;
      }
    }
    const bool closed = co_await accept_after_space("}");
    if (!streamed && !name.empty() && (closed || !held.empty())) {
      open_call(name);
      arguments_ = as_object(held);
      close_call(true);
    }
    co_return true;
  }

  Parse read_member_key(std::string& key) {
    co_await accept_after_space(",");
    co_await skip_space(text_);
    const int next = co_await text_.peek();
    if (next != '"' && next != '\'') {
      co_return false;
    }
    std::string json;
    co_await tools::read_value(text_, json);
    key = unquote(json);
    co_await accept_after_space(":");
    co_return co_await skip_space(text_);
  }

  /// `f(x=1)`, `f{x:1}` or `f[ARGS]{"x": 1}`. An id is dropped, since a model's own may come twice.
  Parse read_named_call(std::string_view after_name) {
    std::string name;
    co_await accept_offered_name(tools_, after_name, name);
    if (name.empty()) {
      co_await accept_offered_name(tools_, mistral_id_marker, name);
    }
    if (!co_await tools::read_name(text_, name)) {
      co_return false;
    }
    if (co_await text_.accept(mistral_id_marker)) {
      std::string id;
      co_await tools::read_name(text_, id);
    }
    co_await text_.accept(markers_.arguments);
    co_await skip_space(text_);
    const int next = co_await text_.peek();
    if (next == '(' || next == '{') {
      text_.take();
      open_call(name);
      close_call(co_await tools::read_members(text_, arguments_, next == '(' ? ')' : '}'));
    }
    co_return true;
  }

  /// After the role. The header names the tool before its channel, or after it.
  Parse read_harmony_call() {
    std::string name;
    while (!co_await text_.accept(harmony::message)) {
      if (co_await text_.accept(harmony::recipient)) {
        co_await text_.accept(harmony::functions);
        name.clear();
        co_await read_tool_name({harmony::channel, harmony::constrain, harmony::message, " "},
                                name);
      } else if (co_await text_.peek() == TextStream::end) {
        co_return false;
      } else {
        text_.take();
      }
    }
    const bool has_arguments = co_await accept_after_space("{");
    if (name.empty() || !has_arguments) {
      co_return false;
    }
    open_call(name);
    close_call(co_await tools::read_members(text_, arguments_, '}'));
    co_return true;
  }

  Parse read_glm_call() {
    const auto& [open_key, close_key, open_value, close_value] = glm_markers;
    std::string name;
    co_await read_tool_name({open_key, markers_.close, "\n"}, name);
    const std::size_t after_name = text_.position();
    const bool is_call = co_await accept_following_tag();
    if (name.empty() || !is_call) {
      co_return false;
    }
    text_.rewind(after_name);
    const Tool* tool = find_tool(tools_, name);
    open_call(name);
    arguments_ += '{';
    for (std::string_view separator; co_await accept_after_space(open_key);) {
      std::string key;
      while (!co_await text_.accept(close_key)) {
        if (co_await text_.peek() == TextStream::end) {
          co_return false;
        }
        key += text_.take();
      }
      co_await accept_after_space(open_value);
      if (!co_await read_xml_argument(tool, std::exchange(separator, ", "), key)) {
        co_return false;
      }
    }
    co_await skip_space(text_);
    const bool goes_on = co_await text_.peek() != TextStream::end;
    arguments_ += goes_on ? "}" : "";
    close_call(goes_on);
    co_return true;
  }

  /// An offered name that one of `followers` follows, or else any plain one.
  Parse read_tool_name(std::array<std::string_view, 4> followers, std::string& name) {
    for (const std::string_view follower : followers) {
      if (co_await accept_offered_name(tools_, follower, name)) {
        co_return true;
      }
    }
    co_return co_await tools::read_name(text_, name);
  }

  Parse read_xml_argument(const Tool* tool, std::string_view separator, const std::string& key) {
    arguments_.append(separator).append(tools::quote(key)).append(": ");
    return read_xml_value(tool != nullptr ? tool->outline_of(key) : any_value_);
  }

  /// After `<function=`.
  Parse read_xml_call() {
    std::string name;
    co_await accept_offered_name(tools_, ">", name);
    if (!co_await read_tag_name(name)) {
      co_return false;
    }
    const Tool* tool = find_tool(tools_, name);
    open_call(name);
    arguments_ += '{';
    for (std::string_view separator; co_await accept_after_space("<parameter=");) {
      std::string key;
      if (tool != nullptr) {
        co_await accept_offered_name(tool->parameters.properties, ">", key);
      }
      co_await read_tag_name(key);
      if (!co_await read_xml_argument(tool, std::exchange(separator, ", "), key)) {
        co_return false;
      }
    }
    const bool closed = co_await accept_after_space("</function>");
    const bool goes_on = closed || co_await text_.peek() != TextStream::end;
    arguments_ += goes_on ? "}" : "";
    close_call(goes_on);
    co_return true;
  }

  /// A client's name may hold characters that would end any other. Takes one that `follower`
  /// follows.
  template <typename Named>
  Parse accept_offered_name(const std::vector<Named>& offered, std::string_view follower,
                            std::string& name) {
    const std::size_t start = text_.position();
    for (const Named& each : offered) {
      if (co_await text_.accept(each.name)) {
        const bool followed = co_await text_.accept(follower);
        text_.rewind(followed ? start + each.name.size() : start);
        if (followed) {
          name = each.name;
          co_return true;
        }
      }
    }
    co_return false;
  }

  Parse read_tag_name(std::string& name) {
    for (int next = co_await text_.peek(); next != TextStream::end && next != '\n';
         next = co_await text_.peek()) {
      if (text_.take() == '>') {
        co_return !name.empty();
      }
      name += static_cast<char>(next);
    }
    co_return false;
  }

  /// Strings stream. Other values wait for their end, which shows their type.
  Parse read_xml_value(const grammar::ValueOutline& outline) {
    const bool streams = outline.types == grammar::type::string;
    std::string held;
    arguments_ += streams ? "\"" : "";
    co_await text_.accept(value_end_.padding);
    for (int next = co_await text_.peek(); next != TextStream::end; next = co_await text_.peek()) {
      if (next == '\n' || next == '<') {
        if (co_await accept_value_end()) {
          arguments_ += streams ? "\"" : typed_value(held, outline);
          co_return true;
        }
      }
      streams ? tools::append_escaped(arguments_, text_.take()) : held.push_back(text_.take());
    }
    co_return false;
  }

  /// A value may hold the closing tag itself, so the tag counts only before another of the call's.
  Parse accept_value_end() {
    const std::size_t start = text_.position();
    co_await text_.accept(value_end_.padding);
    bool ends = co_await text_.accept(value_end_.tag);
    const std::size_t after_tag = text_.position();
    if (ends) {
      ends = co_await accept_following_tag();
    }
    text_.rewind(ends ? after_tag : start);
    co_return ends;
  }

  /// Finds the end of the text too.
  Parse accept_following_tag() {
    co_await skip_space(text_);
    for (const std::string_view tag : value_end_.following_tags) {
      if (co_await text_.accept(tag)) {
        co_return true;
      }
    }
    co_return co_await text_.peek() == TextStream::end;
  }

  Parse accept_after_space(std::string_view word) { return tools::accept_after_space(text_, word); }

  void add_content(std::string_view content) {
    flush_arguments();
    if (!content.empty()) {
      (pieces_.empty() || pieces_.back().call >= 0 ? pieces_.emplace_back() : pieces_.back())
          .text += content;
    }
  }

  void open_call(const std::string& name) {
    flush_arguments();
    pieces_.push_back({calls_++, name});
  }

  void close_call(bool complete) { complete_calls_ += complete ? 1 : 0; }

  void flush_arguments() {
    if (arguments_.empty()) {
      return;
    }
    if (pieces_.empty() || pieces_.back().call != calls_ - 1) {
      pieces_.push_back({calls_ - 1});
    }
    pieces_.back().text += arguments_;
    arguments_.clear();
  }

  ToolFormat format_;
  ToolMarkers markers_;
  ValueEnd value_end_;
  std::vector<Tool> tools_;
  grammar::ValueOutline any_value_;
  TextStream text_;
  std::vector<ToolPiece> pieces_;
  std::string arguments_;  ///< Of the latest call, and not yet in a piece.
  int calls_ = 0;
  int complete_calls_ = 0;
  Parse reply_;
};

ToolCallParser::ToolCallParser(ToolFormat format, std::vector<Tool> tools)
    : implementation_(std::make_unique<Implementation>(format, std::move(tools))) {}

ToolCallParser::ToolCallParser(ToolCallParser&& other) noexcept = default;
ToolCallParser& ToolCallParser::operator=(ToolCallParser&& other) noexcept = default;
ToolCallParser::~ToolCallParser() = default;

const std::vector<ToolPiece>& ToolCallParser::push(std::string_view text) {
  return implementation_->push(text, false);
}

const std::vector<ToolPiece>& ToolCallParser::finish() {
  return implementation_->push({}, true);
}

const ToolMarkers& ToolCallParser::markers() const {
  return implementation_->markers();
}

int ToolCallParser::complete_calls() const {
  return implementation_->complete_calls();
}

std::string make_tool_call_id() {
  constexpr std::string_view alphabet =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::random_device entropy;
  std::uniform_int_distribution<std::size_t> pick(0, alphabet.size() - 1);
  std::string id(9, ' ');
  std::ranges::generate(id, [&] { return alphabet[pick(entropy)]; });
  return id;
}

}  // namespace kamerton
