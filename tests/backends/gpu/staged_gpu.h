#pragma once

#include <array>
#include <cstdint>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>

#include "base/environment.h"

/// What the stand-ins for OpenCL's and Level Zero's drivers share.
namespace staged {

/// $KAMERTON_TEST_GPU: "adreno", "iris", "a770" or "b60", or empty for a GPU with nothing special.
inline std::string_view gpu() {
  return kamerton::environment_variable("KAMERTON_TEST_GPU");
}

/// Both show an Arc as the same card.
inline constexpr std::array<std::uint8_t, 16> arc_uuid{0x86, 0x80, 0x11, 0xe2};

/// Writes a program, and its options beside it, in $KAMERTON_TEST_PROGRAM_FOLDER if that is set,
/// for a real compiler to judge.
inline void keep_program(std::string_view bytes, const char* extension, const char* options) {
  const std::string folder(kamerton::environment_variable("KAMERTON_TEST_PROGRAM_FOLDER"));
  if (!folder.empty()) {
    const std::string path =
        folder + "/" + std::to_string(std::hash<std::string_view>()(bytes)) + extension;
    std::ofstream(path) << bytes;
    std::ofstream(path + ".options") << options;
  }
}

}  // namespace staged
