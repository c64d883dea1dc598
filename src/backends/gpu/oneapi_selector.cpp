#include "backends/gpu/oneapi_selector.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>

#include "base/error.h"

namespace kamerton::gpu {
namespace {

constexpr std::array<std::string_view, 7> apis{"*",   "level_zero", "opencl", "cuda",
                                               "hip", "native_cpu", "offload"};
constexpr std::array<std::string_view, 4> types{"*", "cpu", "gpu", "fpga"};

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    parts.push_back(part);
  }
  return parts;
}

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace

OneApiSelector::OneApiSelector(std::string_view text, std::string_view api) {
  const auto refuse = [&](std::string_view part, std::string_view fault) {
    throw ArgumentError("ONEAPI_DEVICE_SELECTOR is '{}', in which '{}' {}", text, part, fault);
  };
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  bool only_discards = true;
  for (const std::string& term : split(lower, ';')) {
    const bool discards = term.starts_with('!');
    only_discards = only_discards && discards;
    const std::vector<std::string> parts = split(term.substr(discards ? 1 : 0), ':');
    if (parts.size() != 2 || std::ranges::count(apis, parts[0]) == 0) {
      refuse(term, "is not an API and its devices, such as level_zero:gpu or opencl:0");
    }
    for (const std::string& device : split(parts[1], ',')) {
      if (!is_number(device) && std::ranges::count(types, device) == 0) {
        refuse(device, "is not a whole device; give a number, gpu, cpu or *");
      }
      if (parts[0] == api || parts[0] == "*") {
        (discards ? discarded_ : accepted_).push_back(device);
      }
    }
  }
  if (only_discards) {
    accepted_.emplace_back("*");
  }
}

bool OneApiSelector::admits_any() const {
  return !accepted_.empty() && std::ranges::count(discarded_, "*") == 0;
}

bool OneApiSelector::admits(int index, bool is_gpu) const {
  const auto matches = [&](const std::string& device) {
    return device == "*" || device == std::to_string(index) || device == (is_gpu ? "gpu" : "cpu");
  };
  return std::ranges::any_of(accepted_, matches) && std::ranges::none_of(discarded_, matches);
}

}  // namespace kamerton::gpu
