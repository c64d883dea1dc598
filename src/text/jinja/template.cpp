#include "text/jinja/template.h"

#include <algorithm>

#include "base/units.h"
#include "base/utf8.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

namespace kamerton::jinja {
namespace {

constexpr std::size_t most_source_bytes = std::size_t{1} << 20U;

}  // namespace

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  if (source.size() > most_source_bytes) {
    throw ArgumentError("{} has {}; a template may have at most {}", name_,
                        format_bytes(source.size()), format_bytes(most_source_bytes));
  }
  int line = 1;
  try {
    block_ = parse(source, line);
  } catch (const Fault& fault) {
    fail(line, fault.what());
  }
}

MarkedText Template::render(const Dict& variables) const {
  int line = 1;
  try {
    return interpret(block_, variables, line);
  } catch (const Fault& fault) {
    fail(line, fault.what());
  }
}

void Template::fail(int line, std::string_view cause) const {
  std::string message = repair_utf8(cause);
  std::ranges::replace_if(
      message, [](unsigned char byte) { return byte < ' '; }, ' ');
  throw ArgumentError("{}, line {}: {}", name_, line, message);
}

}  // namespace kamerton::jinja
