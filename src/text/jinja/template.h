#pragma once

#include <string>
#include <string_view>

#include "text/jinja/syntax.h"
#include "text/marked_text.h"

namespace kamerton::jinja {

/// A Jinja template, read and rendered as `transformers` has Jinja2 do it. Immutable, so any number
/// of threads may share one. Every failure is an ArgumentError that gives `name` and the line.
class Template {
 public:
  Template(std::string_view source, std::string name);

  /// Bytes that are marked as the user's in `variables` stay marked, whatever the template does.
  [[nodiscard]] MarkedText render(const Dict& variables) const;

 private:
  [[noreturn]] void fail(int line, std::string_view cause) const;

  std::string name_;
  Block block_;
};

}  // namespace kamerton::jinja
