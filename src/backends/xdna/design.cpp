#include "backends/xdna/design.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>
#include <string_view>

#include "base/environment.h"
#include "base/error.h"
#include "base/storage.h"
#include "formats/json_view.h"

namespace kamerton::xdna {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 9> keys{
    "xclbin", "instructions", "dtype_in", "dtype_out", "M", "K", "N", "memory_mib", "timeout_ms"};

std::string_view name_of(Element element) {
  return element == Element::int8 ? "i8" : "bf16";
}

Element read_element(const JsonView& manifest) {
  const JsonView input = manifest["dtype_in"];
  if (input.text() != "i8" && input.text() != "bf16") {
    input.reject(R"("i8" or "bf16")");
  }
  const bool integers = input.text() == "i8";
  // A design adds up in its output type, so a narrower one overflows or loses the small terms.
  if (const JsonView output = manifest["dtype_out"]; output.text() != (integers ? "i32" : "f32")) {
    output.reject(integers ? R"(a design built for "i32")" : R"(a design built for "f32")");
  }
  return integers ? Element::int8 : Element::bfloat16;
}

int read_size(const JsonView& value) {
  constexpr int smallest_tile = 32;
  constexpr int largest = 8192;
  const auto size = static_cast<int>(value.integer(smallest_tile, largest));
  if (size % smallest_tile != 0) {
    value.reject("a multiple of 32");
  }
  return size;
}

/// AMD's compiler writes them as they lie in memory. It used to write hexadecimal lines.
std::vector<std::uint32_t> read_instructions(const fs::path& path) {
  const auto file = Storage::map(path);
  const std::string_view bytes(reinterpret_cast<const char*>(file->bytes().data()),
                               file->bytes().size());
  std::vector<std::uint32_t> words;
  bool whole = false;
  if (bytes.find_first_not_of("0123456789abcdefABCDEF\r\n") == std::string_view::npos) {
    std::istringstream lines{std::string(bytes)};
    for (std::uint32_t word = 0; lines >> std::hex >> word;) {
      words.push_back(word);
      whole = (lines >> std::ws).eof();
    }
  } else if (bytes.size() % sizeof(std::uint32_t) == 0) {
    words.resize(bytes.size() / sizeof(std::uint32_t));
    std::memcpy(words.data(), bytes.data(), bytes.size());
    whole = true;
  }
  if (!whole) {
    throw FileError("{} is not a list of 32-bit instructions", path.string());
  }
  return words;
}

void check_xclbin(const fs::path& path) {
  constexpr std::string_view magic = "xclbin2";
  const auto file = Storage::map(path);
  if (file->bytes().size() < magic.size() ||
      std::memcmp(file->bytes().data(), magic.data(), magic.size()) != 0) {
    throw FileError("{} is not an xclbin", path.string());
  }
}

Design read_manifest(const fs::path& manifest) {
  const JsonView json = JsonView::read_optional(manifest);
  if (!json) {
    throw FileError("there is no NPU design at {}", manifest.string());
  }
  for (const auto& [key, value] : json.members()) {
    if (std::ranges::find(keys, key) == keys.end()) {
      throw FileError("{}, but the only keys are: {}", value.describe(), fmt::join(keys, ", "));
    }
  }
  const auto file = [&](std::string_view key) { return manifest.parent_path() / json[key].text(); };
  const auto number = [&](std::string_view key, std::int64_t usual) {
    constexpr std::int64_t largest = 1 << 20;
    return json[key] ? json[key].integer(1, largest) : usual;
  };
  Design design{.manifest = manifest,
                .xclbin = file("xclbin"),
                .instructions = read_instructions(file("instructions")),
                .element = read_element(json),
                .tokens = read_size(json["M"]),
                .columns = read_size(json["K"]),
                .rows = read_size(json["N"]),
                .budget = static_cast<std::uint64_t>(number("memory_mib", 4096)) << 20U,
                .timeout = std::chrono::milliseconds(number("timeout_ms", 2000))};
  check_xclbin(design.xclbin);
  return design;
}

}  // namespace

std::string Design::describe() const {
  return fmt::format("{}, {}x{}x{}", name_of(element), tokens, columns, rows);
}

fs::path manifest_path() {
  const auto variable = [](const char* name) { return fs::path(environment_variable(name)); };
  if (fs::path named = variable("KAMERTON_XDNA_DESIGN"); !named.empty()) {
    return named;
  }
  const fs::path folder = variable("XDG_CONFIG_HOME");
  return (folder.empty() ? variable("HOME") / ".config" : folder) / "kamerton" / "xdna.json";
}

Design read_design(const fs::path& manifest) {
  try {
    return read_manifest(manifest);
  } catch (const FileError& error) {
    // The readers' remedies are for files that were downloaded.
    const std::string_view message = error.what();
    throw FileError("{}; docs/guide/devices.md has the steps to make a design",
                    message.substr(0, message.rfind("; ")));
  }
}

}  // namespace kamerton::xdna
