#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/fields.h"
#include "server/http/message.h"

namespace kamerton::server {

/// A request's upload, of type multipart/form-data.
struct Form {
  static constexpr int max_parts = 128;
  static constexpr std::size_t max_field_bytes = std::size_t{64} << 10;

  /// The parts but `file`, as a JSON object would have them. A value that spells a number or a
  /// boolean is one, unless its name is among `text_names`. An empty value is absent, and the
  /// values of a name that ends in "[]" are a list under the name without it.
  Field fields;
  std::optional<std::string_view> file;
  std::shared_ptr<const Storage> storage;  ///< What `file` is a view of.

  /// Throws ArgumentError.
  static Form parse(const http::Request& request,
                    std::initializer_list<std::string_view> text_names);
};

}  // namespace kamerton::server
