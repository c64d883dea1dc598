#include "server/chat_content.h"

#include <optional>

#include "formats/diagnosis.h"
#include "server/call.h"

namespace kamerton::server {
namespace {

using PartReader = std::string (*)(const Field&);

void append_line(std::string& text, std::string_view line) {
  text.append(text.empty() ? "" : "\n").append(line);
}

std::string join_parts(const Field& content, PartReader read_part) {
  if (!content.is_list()) {
    return content.text_or("");
  }
  std::string text;
  for (const Field& part : content.items()) {
    append_line(text, read_part(part));
  }
  return text;
}

/// `body`, under a line for each of these members that the part has.
std::string with_headings(const Field& part, std::initializer_list<std::string_view> keys,
                          std::string_view body) {
  std::string text;
  for (const std::string_view key : keys) {
    if (const Field heading = part[key]) {
      append_line(text, heading.text());
    }
  }
  append_line(text, body);
  return text;
}

/// Nothing for an image, a sound, a PDF or a part that we do not know.
std::optional<std::string> find_text(const Field& part, PartReader read_inner) {
  if (part.is_text()) {
    return part.text();
  }
  const std::string& type = part["type"].text();
  if (type == "text" || type.ends_with("_text")) {
    return part["text"].text();
  }
  if (type == "refusal") {
    return part["refusal"].text();
  }
  if (type == "search_result") {
    return with_headings(part, {"title", "source"}, join_parts(part["content"], read_inner));
  }
  if (type == "tool_reference") {
    return fmt::format("The tool {} is available.", part["tool_name"].text());
  }
  if (type == "document") {
    const Field source = part["source"];
    if (const std::string kind = source["type"].text_or(""); kind == "text" || kind == "content") {
      return with_headings(part, {"title", "context"},
                           join_parts(source[kind == "text" ? "data" : "content"], read_inner));
    }
  }
  if (type == "resource" && part["resource"]["text"]) {  // As MCP servers return it.
    return with_headings(part["resource"], {"uri"}, part["resource"]["text"].text());
  }
  return std::nullopt;
}

std::string read_result_part(const Field& part) {
  if (!part.is_text() && !(part.is_object() && part["type"].is_text())) {
    return part.dump();
  }
  if (std::optional<std::string> text = find_text(part, read_result_part)) {
    return std::move(*text);
  }
  const std::string& type = part["type"].text();
  note_unused("in a tool's result, a part of type", type);
  return fmt::format("[A part of type {} is left out, because the model reads only text.]",
                     quote(type));
}

}  // namespace

std::string read_text(const Field& content) {
  return join_parts(content, read_text_part);
}

std::string read_text_part(const Field& part) {
  std::optional<std::string> text = find_text(part, read_text_part);
  if (!text) {
    part.reject(
        fmt::format("is of type {}, but the model takes only text", quote(part["type"].text())));
  }
  return std::move(*text);
}

std::string read_tool_result(const Field& content) {
  if (!content || content.is_list()) {
    return join_parts(content, read_result_part);
  }
  return content.is_text() ? content.text() : content.dump();
}

}  // namespace kamerton::server
