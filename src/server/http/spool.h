#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

#include "base/descriptor.h"
#include "base/storage.h"

namespace kamerton::server::http {

/// Gathers an upload in a private file that has no name, and so goes with its last reader however
/// the server ends. Its calls wait for the disk, and throw Error.
class Spool {
 public:
  explicit Spool(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void append(std::string_view bytes);
  /// All that was appended and then `rest`. If nothing was appended, no file is made.
  std::shared_ptr<const Storage> finish(std::string_view rest);

 private:
  void create();
  void require_room(std::size_t bytes) const;
  [[noreturn]] void fail(int error_number) const;

  std::filesystem::path folder_;
  Descriptor file_;
};

}  // namespace kamerton::server::http
