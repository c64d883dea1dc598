#pragma once

#include <span>
#include <string_view>

namespace kamerton::server {

struct WebFile {
  std::string_view path;  ///< "/index.html".
  std::string_view content;
};

/// The files of web/, which the build puts into the program.
std::span<const WebFile> web_files();

}  // namespace kamerton::server
