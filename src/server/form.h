#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/fields.h"
#include "server/http/message.h"
#include "speech/audio/input.h"

namespace kamerton::server {

/// A request's upload: multipart/form-data, or a bare recording whose fields are in the query.
struct Form {
  static constexpr int max_parts = 128;
  static constexpr std::size_t max_field_bytes = std::size_t{64} << 10;

  /// The parts but `file`, as a JSON object would have them. A value that spells a number or a
  /// boolean is one, unless its name is among `text_names`. An empty value is absent, and the
  /// values of a name that ends in "[]" are a list under the name without it.
  Field fields;
  std::optional<std::string_view> file;
  std::shared_ptr<const Storage> storage;  ///< What `file` is a view of.
  std::string delimiter;                   ///< What ends a part. A bare recording has none.

  /// Throws ArgumentError.
  static Form parse(const http::Request& request,
                    std::initializer_list<std::string_view> text_names);
  /// The same for an upload that is only the start of its body. Returns nothing unless that ends
  /// within `file`.
  static std::optional<Form> parse_start(const http::Request& request,
                                         std::initializer_list<std::string_view> text_names);

  /// After `parse_start`, the whole of `file` as it arrives. Reading its end throws ArgumentError
  /// unless the form ends there too.
  [[nodiscard]] std::shared_ptr<speech::Pipe> pipe_file(std::shared_ptr<http::Inflow> rest) const;
};

}  // namespace kamerton::server
