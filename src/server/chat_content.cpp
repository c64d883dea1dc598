#include "server/chat_content.h"

#include <memory>
#include <optional>
#include <utility>

#include "formats/diagnosis.h"
#include "media/image/container.h"
#include "server/base64.h"
#include "service/service.h"
#include "text/chat/attachments.h"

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

[[noreturn]] void reject_part(const Field& part, std::string_view readable) {
  part.reject(fmt::format("is of type {}, but the model takes only {}", quote(part["type"].text()),
                          readable));
}

std::string read_text_part(const Field& part) {
  if (std::optional<std::string> text = find_text(part, read_text_part)) {
    return std::move(*text);
  }
  reject_part(part, "text there");
}

/// A tool may return any JSON.
bool is_part(const Field& item) {
  return item.is_text() || (item.is_object() && item["type"].is_text());
}

std::string leave_out(const Field& part, std::string_view reason) {
  const std::string& type = part["type"].text();
  note_unused("in a tool's result, a part of type", type);
  return fmt::format("[A part of type {} is left out, because {}.]", quote(type), reason);
}

std::string read_result_part(const Field& part) {
  if (!is_part(part)) {
    return part.dump();
  }
  std::optional<std::string> text = find_text(part, read_result_part);
  return text ? std::move(*text) : leave_out(part, "the model reads only text");
}

/// A part that shows an image or a recording.
struct MediaPart {
  MediaKind kind;
  Field data;  ///< Absent if the part only refers to a file.
};

/// Knows OpenAI's parts, Anthropic's and MCP's.
std::optional<MediaPart> find_media(const Field& part) {
  const std::string type = part.is_text() ? "" : part["type"].text();
  const auto inner = [&](std::string_view outer, std::string_view key) {
    return part[outer].is_text() ? part[outer] : part[outer][key];
  };
  if (type == "image_url" || type == "input_image") {
    const Field detail = (part["image_url"].is_object() ? part["image_url"] : part)["detail"];
    if (detail.text_or("auto") != "auto") {
      note_unused("an image's field", "detail");
    }
    return MediaPart{MediaKind::image, inner("image_url", "url")};
  }
  if (type == "input_audio" || type == "audio_url") {
    return MediaPart{MediaKind::audio, inner(type, type == "audio_url" ? "url" : "data")};
  }
  if (type == "image" || type == "audio") {
    return MediaPart{type == "image" ? MediaKind::image : MediaKind::audio,
                     part["source"] ? inner("source", "data") : part["data"]};
  }
  return std::nullopt;
}

std::optional<Attachment> find_attachment(const Field& part, const MediaPart& media) {
  std::optional<std::string> file = media.data ? decode_data(media.data.text()) : std::nullopt;
  if (!file) {
    return std::nullopt;
  }
  return Attachment{.kind = media.kind,
                    .file = std::make_shared<const std::string>(std::move(*file)),
                    .name = fmt::format("`{}`", part.path())};
}

void read_attachment(const Field& part, const MediaPart& media, ChatMessage& message) {
  std::optional<Attachment> attachment = find_attachment(part, media);
  if (!attachment) {
    part.reject(
        "must hold the file itself, as base64 or a data URL of base64: the server fetches no URL, "
        "opens no path and stores no file");
  }
  attach(message, std::move(*attachment));
}

bool takes_media(const Service& service) {
  return service.takes(MediaKind::image) || service.takes(MediaKind::audio);
}

/// What the model takes, and with `wants_media` how it might take more.
std::string describe_inputs(const Service& service, bool wants_media) {
  if (takes_media(service)) {
    return service.takes(MediaKind::image) ? "text and images" : "text and sound";
  }
  return wants_media ? "text; if it has a projector, give the server that with --mmproj" : "text";
}

void read_files(const Service& service, const Field& list, MediaKind kind, ChatMessage& message) {
  for (const Field& item : list.items()) {
    if (!service.takes(kind)) {
      list.reject("is not supported: the model reads only " + describe_inputs(service, true));
    }
    read_attachment(item, {kind, item}, message);
  }
}

/// Texts that meet are separate lines. An attachment needs no such break.
void append_text(ChatMessage& message, std::string_view text) {
  if (!message.attachments.empty() && message.attachments.back().offset == message.content.size()) {
    message.content += text;
  } else {
    append_line(message.content, text);
  }
}

void read_result_item(const Service& service, const Field& item, ChatMessage& message) {
  const std::optional<MediaPart> media =
      takes_media(service) && is_part(item) ? find_media(item) : std::nullopt;
  if (!media || !service.takes(media->kind)) {
    append_text(message, read_result_part(item));
    return;
  }
  std::optional<Attachment> attachment = find_attachment(item, *media);
  if (!attachment) {
    append_text(message, leave_out(item, "it holds no data"));
  } else if (media->kind == MediaKind::image && !image::format_of(*attachment->file)) {
    append_text(message, leave_out(item, "it is no JPEG, PNG, WebP or GIF"));
  } else {
    attach(message, std::move(*attachment));
  }
}

}  // namespace

std::string read_text(const Field& content) {
  return join_parts(content, read_text_part);
}

void read_content(const Call& call, const Field& content, ChatMessage& message) {
  if (!content.is_list()) {
    message.content += content.text_or("");
    return;
  }
  for (const Field& part : content.items()) {
    read_part(call, part, message);
  }
}

void read_part(const Call& call, const Field& part, ChatMessage& message) {
  const Service& service = call.model.service;
  if (const std::optional<std::string> text = find_text(part, read_text_part)) {
    append_text(message, *text);
    return;
  }
  const std::optional<MediaPart> media = find_media(part);
  if (!media || !service.takes(media->kind)) {
    reject_part(part, describe_inputs(service, media.has_value()));
  }
  read_attachment(part, *media, message);
}

void read_tool_result(const Call& call, const Field& content, ChatMessage& message) {
  if (content && !content.is_list()) {
    message.content += content.is_text() ? content.text() : content.dump();
    return;
  }
  for (const Field& item : content.items()) {
    read_result_item(call.model.service, item, message);
  }
}

void read_images(const Call& call, const Field& list, ChatMessage& message) {
  read_files(call.model.service, list, MediaKind::image, message);
}

std::vector<Attachment> read_media(const Call& call, const Field& list) {
  const Service& service = call.model.service;
  ChatMessage message;
  read_files(service, list, service.takes(MediaKind::audio) ? MediaKind::audio : MediaKind::image,
             message);
  return std::move(message.attachments);
}

}  // namespace kamerton::server
