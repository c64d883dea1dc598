#include "server/form.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/storage.h"
#include "base/units.h"
#include "base/utf8.h"
#include "formats/diagnosis.h"

namespace kamerton::server {
namespace {

constexpr std::string_view line_end = "\r\n";
constexpr std::size_t absent = std::string_view::npos;

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

/// The value of `name` in a header such as `form-data; name="file"; filename="a;b.wav"`.
std::optional<std::string_view> find_parameter(std::string_view header, std::string_view name) {
  for (std::size_t start = header.find(';'); start != absent; start = header.find(';')) {
    const std::size_t equals = header.find('=', start);
    if (equals == absent) {
      break;
    }
    const std::string key = http::lower_case(trim(header.substr(start + 1, equals - start - 1)));
    header = trim(header.substr(equals + 1));
    const bool quoted = header.starts_with('"');
    header.remove_prefix(quoted ? 1 : 0);
    const std::string_view value = header.substr(0, header.find(quoted ? '"' : ';'));
    if (key == name) {
      return quoted ? value : trim(value);
    }
    header.remove_prefix(value.size());
  }
  return std::nullopt;
}

std::string read_boundary(const http::Request& request) {
  constexpr std::size_t longest = 200;
  const std::string_view type = request.header("content-type").value_or("");
  if (http::lower_case(trim(type.substr(0, type.find(';')))) != "multipart/form-data") {
    throw ArgumentError("the body's type is {}; send multipart/form-data, as `curl -F` does",
                        quote(type));
  }
  const std::string_view boundary = find_parameter(type, "boundary").value_or("");
  if (boundary.empty() || boundary.size() > longest) {
    throw ArgumentError("Content-Type must name a boundary of 1 to {} characters", longest);
  }
  return std::string(boundary);
}

struct FormPart {
  std::string_view name;
  std::string_view content;
};

/// `text` starts with the line end that follows a boundary.
FormPart read_part(std::string_view text) {
  constexpr std::size_t max_header_bytes = std::size_t{8} << 10;
  constexpr std::string_view disposition = "\r\ncontent-disposition:";
  const std::size_t header_end = text.substr(0, max_header_bytes).find("\r\n\r\n");
  if (header_end == absent) {
    throw ArgumentError("a part of the form has no blank line after its header");
  }
  const std::size_t start = http::lower_case(text.substr(0, header_end)).find(disposition);
  const std::string_view line = start == absent ? "" : text.substr(start + line_end.size());
  const auto name = find_parameter(line.substr(0, line.find(line_end)), "name");
  if (!name) {
    throw ArgumentError("a part of the form has no Content-Disposition with a name");
  }
  return {*name, text.substr(header_end + 2 * line_end.size())};
}

/// Finds `needle` in `text`, a part of `upload`, and leaves little of that resident on the way.
std::size_t scan(const Storage& upload, std::string_view text, std::string_view needle) {
  constexpr std::size_t stride = std::size_t{1} << 20;
  for (std::size_t start = 0; start < text.size(); start += stride) {
    const std::string_view window = text.substr(start, stride + needle.size());
    if (const std::size_t found = window.find(needle); found != absent) {
      return start + found;
    }
    upload.release(std::as_bytes(std::span(window)));
  }
  return absent;
}

std::vector<FormPart> split_parts(const Storage& upload, const std::string& boundary) {
  std::string_view body = as_text(upload.bytes());
  const std::string delimiter = "\r\n--" + boundary;
  // At the very start, a delimiter needs no line end before it.
  if (const auto opening = std::string_view(delimiter).substr(line_end.size());
      body.starts_with(opening)) {
    body.remove_prefix(opening.size());
  } else if (const std::size_t first = scan(upload, body, delimiter); first != absent) {
    body.remove_prefix(first + delimiter.size());
  } else {
    throw ArgumentError("the body lacks the boundary that Content-Type names");
  }
  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    const std::size_t size = scan(upload, body, delimiter);
    if (size == absent) {
      throw ArgumentError("the form is cut off before its last boundary");
    }
    if (parts.size() == Form::max_parts) {
      throw ArgumentError("the form has over {} parts", Form::max_parts);
    }
    parts.push_back(read_part(body.substr(0, size)));
    body.remove_prefix(size + delimiter.size());
  }
  return parts;
}

/// With LF line ends, which browsers send as CRLF, and no byte-order mark.
std::string read_text(const FormPart& part) {
  if (part.content.size() > Form::max_field_bytes) {
    throw ArgumentError("the field {} is over {}; a recording goes in `file`", quote(part.name),
                        format_bytes(Form::max_field_bytes));
  }
  std::string text(part.content.substr(part.content.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  if (valid_utf8_length(text) < text.size() || text.find('\0') != absent) {
    throw ArgumentError("the field {} is not UTF-8 text", quote(part.name));
  }
  for (std::size_t at = 0; (at = text.find(line_end, at)) != absent;) {
    text.erase(at, 1);
  }
  std::ranges::replace(text, '\r', '\n');
  return text;
}

Json typed(const std::string& text) {
  const std::string word = http::lower_case(trim(text));
  if (word == "true" || word == "false") {
    return word == "true";
  }
  char* end = nullptr;
  const double number = std::strtod(word.c_str(), &end);
  return !word.empty() && *end == '\0' && std::isfinite(number) ? Json(number) : Json(text);
}

}  // namespace

Form Form::parse(const http::Request& request, std::initializer_list<std::string_view> text_names) {
  KAMERTON_ASSERT(request.upload != nullptr);
  std::optional<std::string_view> file;
  std::map<std::string_view, Json> values;
  std::map<std::string_view, Array> lists;
  for (const FormPart& part : split_parts(*request.upload, read_boundary(request))) {
    if (part.name == "file") {
      if (file) {
        throw ArgumentError("the form has two parts named `file`; send one in each request");
      }
      file = part.content;
    } else if (const std::string text = read_text(part); part.name.ends_with("[]")) {
      lists[part.name.substr(0, part.name.size() - 2)].add(text);
    } else if (!text.empty()) {
      values[part.name] = std::ranges::count(text_names, part.name) > 0 ? Json(text) : typed(text);
    }
  }
  for (const auto& [name, list] : lists) {
    values[name] = list;
  }
  Object fields;
  for (const auto& [name, value] : values) {
    fields.add(name, value);
  }
  return {Field::parse_own(fields.text()), file, request.upload};
}

}  // namespace kamerton::server
