#include "server/web_files.h"

#include <algorithm>
#include <map>
#include <string>

namespace kamerton::server {

const WebFile* find_web_file(std::string_view path) {
  const auto files = web_files();
  const auto found = std::ranges::find(files, path == "/" ? "/index.html" : path, &WebFile::path);
  return found == files.end() ? nullptr : &*found;
}

http::Response serve_web_file(const WebFile& file) {
  // The page may load nothing from elsewhere, send nothing there, parse no string as HTML, and be
  // framed by nobody. KaTeX sizes some symbols with a style attribute, and a message's images are
  // data URLs.
  constexpr const char* policy =
      "default-src 'self'; img-src 'self' data:; style-src-attr 'unsafe-inline'; "
      "object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
      "require-trusted-types-for 'script'; trusted-types 'none'";
  static const std::map<std::string_view, const char*> types{
      {".css", "text/css; charset=utf-8"},
      {".html", "text/html; charset=utf-8"},
      {".js", "text/javascript; charset=utf-8"},
      {".svg", "image/svg+xml; charset=utf-8"},
      {".woff2", "font/woff2"}};
  return {.content_type = types.at(file.path.substr(file.path.rfind('.'))),
          .headers = {{"Content-Security-Policy", policy}},
          .body = std::string(file.content)};
}

}  // namespace kamerton::server
