// Multipart forms, whose input is a Content-Type, a line break and a body; and queries.

#include <array>

#include "base/storage.h"
#include "fuzz/target.h"
#include "server/form.h"
#include "server/http/inflow.h"

namespace kamerton::fuzz {
namespace {

using server::Form;

server::http::Request make_request(std::string_view type, std::string_view body) {
  const auto bytes = std::as_bytes(std::span(body));
  return {.headers = {{"content-type", std::string(type)}},
          .upload = Storage::adopt({bytes.begin(), bytes.end()})};
}

std::string part(std::string_view name, std::string_view content) {
  return fmt::format("--edge\r\nContent-Disposition: form-data; name=\"{}\"\r\n\r\n{}\r\n", name,
                     content);
}

/// The file of a form whose body is live after `known` bytes, if those end within the file.
std::optional<std::string> read_live(std::string_view type, std::string_view body,
                                     std::size_t known) {
  const std::optional<Form> form = Form::parse_start(make_request(type, body.substr(0, known)), {});
  if (!form) {
    return std::nullopt;
  }
  const auto rest = std::make_shared<server::http::Inflow>([] {});
  rest->add(body.substr(known));
  rest->end();
  const std::shared_ptr<speech::Pipe> pipe = form->pipe_file(rest);
  std::string file;
  std::array<char, 7> block{};
  while (const std::size_t count = pipe->read(block)) {
    file.append(block.data(), count);
  }
  return file;
}

void check_upload(std::string_view bytes) {
  require(read_live("audio/wav", bytes, bytes.size() / 2) == bytes,
          "a bare recording arrives as it was sent");
  if (bytes.find("--edge") == std::string_view::npos) {
    constexpr std::string_view type = "multipart/form-data; boundary=edge";
    const std::string body = part("file", bytes) + "--edge--";
    require(Form::parse(make_request(type, body), {}).file == bytes,
            "a file arrives as it was sent");
    // The start ends within the file, or within the delimiter after it.
    const std::size_t unknown = 3 + bytes.size() % 8 + (bytes.size() % 2) * (bytes.size() / 2);
    require(read_live(type, body, body.size() - unknown) == bytes,
            "a live file arrives as it was sent");
  }
}

bool check_form(std::string_view input) {
  check_upload(input);
  const std::string_view type = input.substr(0, input.find('\n'));
  const std::string_view body = input.substr(std::min(type.size() + 1, input.size()));
  const auto request = make_request(type, body);
  accepts<ArgumentError>([&] { read_live(type, body, body.size() / 2); });
  return accepts<ArgumentError>([&] {
    const Form form = Form::parse(request, {"prompt"});
    require(!form.file || input.find(*form.file) != std::string::npos,
            "a file is a part of the body");
    const server::Field prompt = form.fields["prompt"];
    require(!prompt || prompt.is_text() || prompt.is_list(), "a text field stays text");
    require(is_json(form.fields.dump()), "the fields are JSON");
  });
}

Inputs form_seeds() {
  return {"multipart/form-data; boundary=edge\n" + part("file", "RIFF\r\n--") +
              part("prompt", "12") + part("temperature", " 0.5") + part("stream", "True") +
              part("units[]", "\xEF\xBB\xBFé\r\nb") + part("language", "") + "--edge--\r\n",
          "Multipart/Form-Data; charset=utf-8; boundary=\"a;b\"\npreamble\r\n--a;b\r\n"
          "Content-Type: audio/wav\r\ncontent-disposition: form-data; filename=\"a;b\"; name=file"
          "\r\n\r\n\xFF\r\n--a;b--",
          "audio/wav\nRIFF"};
}

bool check_query(std::string_view input) {
  server::http::Request request;
  request.set_target(input);
  require(input.starts_with(request.path) && request.path.find('?') == std::string::npos,
          "the path is what comes before the query");

  std::string target = "/?other&name=";
  for (const char byte : input) {
    target += fmt::format("%{:02X}", static_cast<unsigned char>(byte));
  }
  request = {};
  request.set_target(target);
  require(request.parameter("name") == input, "a parameter arrives as it was sent");
  return true;
}

Inputs query_seeds() {
  return {"/props?model=owner%2Fname%3AQ8_0&autoload=false", "/?a+b=%&=&%4"};
}

}  // namespace

const Target query_target{"query", check_query, query_seeds};
const Target form_target{"form", check_form, form_seeds};

}  // namespace kamerton::fuzz
