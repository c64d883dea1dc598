#include "server/form.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/storage.h"
#include "base/units.h"
#include "base/utf8.h"
#include "formats/diagnosis.h"
#include "server/http/inflow.h"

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

/// See Form::delimiter.
std::string read_delimiter(const http::Request& request) {
  constexpr std::size_t longest = 200;
  const std::string_view type = request.header("content-type").value_or("");
  const std::string kind = http::lower_case(trim(type.substr(0, type.find(';'))));
  if (kind.starts_with("audio/") || kind.starts_with("video/")) {
    return {};
  }
  if (kind != "multipart/form-data") {
    throw ArgumentError(
        "the body's type is {}; send multipart/form-data, as `curl -F` does, or the recording "
        "alone with a type such as audio/wav",
        quote(type));
  }
  const std::string_view boundary = find_parameter(type, "boundary").value_or("");
  if (boundary.empty() || boundary.size() > longest) {
    throw ArgumentError("Content-Type must name a boundary of 1 to {} characters", longest);
  }
  return fmt::format("\r\n--{}", boundary);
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

[[noreturn]] void throw_cut_off() {
  throw ArgumentError("the form is cut off before its last boundary");
}

struct FormParts {
  std::vector<FormPart> parts;
  std::optional<std::string_view> unfinished;  ///< The text of a last part with no delimiter.
};

FormParts split_parts(const Storage& upload, const std::string& delimiter) {
  std::string_view body = as_text(upload.bytes());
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
      return {std::move(parts), body};
    }
    if (parts.size() == Form::max_parts) {
      throw ArgumentError("the form has over {} parts", Form::max_parts);
    }
    parts.push_back(read_part(body.substr(0, size)));
    body.remove_prefix(size + delimiter.size());
  }
  return {std::move(parts)};
}

/// Of a request whose body is the file.
std::vector<FormPart> parts_of_query(const http::Request& request) {
  std::vector<FormPart> parts{{"file", as_text(request.upload->bytes())}};
  for (const auto& [name, value] : request.query) {
    if (name != "autoload") {
      parts.push_back({name, value});
    }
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

Form make_form(const http::Request& request, std::string delimiter, std::span<const FormPart> parts,
               std::initializer_list<std::string_view> text_names) {
  std::optional<std::string_view> file;
  std::map<std::string_view, Json> values;
  std::map<std::string_view, Array> lists;
  for (const FormPart& part : parts) {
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
  return {Field::parse_own(fields.text()), file, request.upload, std::move(delimiter)};
}

/// Passes on a body's bytes up to a delimiter, or all of them if that is empty.
class FilePipe final : public speech::Pipe {
 public:
  FilePipe(std::string_view start, std::shared_ptr<http::Inflow> rest, std::string delimiter)
      : held_(start), rest_(std::move(rest)), delimiter_(std::move(delimiter)) {}

  std::size_t read(std::span<char> bytes) override {
    while (true) {
      const std::size_t end = delimiter_.empty() ? absent : held_.find(delimiter_);
      // The last bytes may turn out to begin the delimiter.
      const std::size_t certain =
          end != absent ? end : held_.size() - std::min(held_.size(), delimiter_.size());
      if (certain > 0) {
        const std::size_t count = held_.copy(bytes.data(), std::min(certain, bytes.size()));
        held_.erase(0, count);
        return count;
      }
      if (end == 0 && held_.size() >= delimiter_.size() + closing.size()) {
        require_last();
        return 0;
      }
      const std::size_t count = rest_->read(bytes);
      if (count == 0 && delimiter_.empty()) {
        return 0;
      }
      if (count == 0) {
        throw_cut_off();
      }
      held_.append(bytes.data(), count);
    }
  }

  void interrupt() override { rest_->end(http::Fault{.message = "the upload is no longer read"}); }

 private:
  static constexpr std::string_view closing = "--";

  void require_last() const {
    if (!std::string_view(held_).substr(delimiter_.size()).starts_with(closing)) {
      throw ArgumentError(
          "the form goes on after `file`, which was transcribed as it arrived; send every other "
          "field before it");
    }
  }

  std::string held_;
  std::shared_ptr<http::Inflow> rest_;
  std::string delimiter_;
};

}  // namespace

Form Form::parse(const http::Request& request, std::initializer_list<std::string_view> text_names) {
  KAMERTON_ASSERT(request.upload != nullptr);
  const std::string delimiter = read_delimiter(request);
  const auto [parts, unfinished] = delimiter.empty() ? FormParts{parts_of_query(request)}
                                                     : split_parts(*request.upload, delimiter);
  if (unfinished) {
    throw_cut_off();
  }
  return make_form(request, delimiter, parts, text_names);
}

std::optional<Form> Form::parse_start(const http::Request& request,
                                      std::initializer_list<std::string_view> text_names) {
  const std::string delimiter = read_delimiter(request);
  if (delimiter.empty()) {
    return parse(request, text_names);
  }
  auto [parts, unfinished] = split_parts(*request.upload, delimiter);
  if (!unfinished || parts.emplace_back(read_part(*unfinished)).name != "file") {
    return std::nullopt;
  }
  return make_form(request, delimiter, parts, text_names);
}

std::shared_ptr<speech::Pipe> Form::pipe_file(std::shared_ptr<http::Inflow> rest) const {
  return std::make_shared<FilePipe>(file.value(), std::move(rest), delimiter);
}

}  // namespace kamerton::server
