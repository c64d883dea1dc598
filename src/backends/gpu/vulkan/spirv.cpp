#include "backends/gpu/vulkan/spirv.h"

#include <algorithm>
#include <array>
#include <map>

namespace kamerton::gpu::vulkan {
namespace {

// The numbers are the SPIR-V specification's.
enum class Opcode : std::uint16_t {
  extended = 12,
  type_bool = 20,
  type_int = 21,
  type_float = 22,
  type_vector = 23,
  type_array = 28,
  type_struct = 30,
  type_pointer = 32,
  constant = 43,
  variable = 59,
  load = 61,
  access_chain = 65,
  decorate = 71,
  add = 129,
  subtract = 131,
  multiply = 133,
  divide = 136,
  scale = 142,
  dot = 148,
};

constexpr std::size_t header_words = 5;
constexpr std::uint32_t extended_fma = 50;
constexpr std::uint32_t no_contraction = 42;
constexpr std::uint32_t workgroup_storage = 4;

using Words = std::span<const std::uint32_t>;

/// An instruction's first word is its length, above its opcode.
void for_each_instruction(Words spirv, const auto& visit) {
  for (std::size_t at = header_words; at < spirv.size(); at += spirv[at] >> 16U) {
    visit(static_cast<Opcode>(spirv[at] & 0xFFFFU), spirv.subspan(at, spirv[at] >> 16U));
  }
}

}  // namespace

void forbid_contraction(std::vector<std::uint32_t>& spirv) {
  constexpr std::array arithmetic{Opcode::add,    Opcode::subtract, Opcode::multiply,
                                  Opcode::divide, Opcode::scale,    Opcode::dot};
  constexpr std::uint32_t decoration = 3U << 16U | static_cast<std::uint32_t>(Opcode::decorate);
  std::vector<std::uint32_t> decorations;
  std::ptrdiff_t place = 0;
  for_each_instruction(spirv, [&](Opcode opcode, Words words) {
    if (opcode == Opcode::decorate) {
      place = words.data() - spirv.data();
    } else if (std::ranges::count(arithmetic, opcode) > 0 ||
               (opcode == Opcode::extended && words[4] == extended_fma)) {
      decorations.insert(decorations.end(), {decoration, words[2], no_contraction});
    }
  });
  spirv.insert(spirv.begin() + place, decorations.begin(), decorations.end());
}

std::size_t count_local_bytes(Words spirv) {
  // By id: a type's bytes, those that a pointer points at, or a constant's value.
  std::map<std::uint32_t, std::size_t> sizes;
  std::map<std::uint32_t, std::size_t> uncounted;
  std::size_t total = 0;
  for_each_instruction(spirv, [&](Opcode opcode, Words words) {
    switch (opcode) {
      case Opcode::type_bool:
        sizes[words[1]] = sizeof(std::uint32_t);
        break;
      case Opcode::type_int:
      case Opcode::type_float:
        sizes[words[1]] = words[2] / 8;
        break;
      case Opcode::type_vector:
        sizes[words[1]] = sizes[words[2]] * words[3];
        break;
      case Opcode::type_array:
        sizes[words[1]] = sizes[words[2]] * sizes[words[3]];
        break;
      case Opcode::type_struct:
        for (const std::uint32_t member : words.subspan(2)) {
          sizes[words[1]] += sizes[member];
        }
        break;
      case Opcode::type_pointer:
        sizes[words[1]] = sizes[words[3]];
        break;
      case Opcode::constant:
        sizes[words[2]] = words[3];
        break;
      case Opcode::variable:
        uncounted[words[2]] = words[3] == workgroup_storage ? sizes[words[1]] : 0;
        break;
      case Opcode::load:
      case Opcode::access_chain:
        if (const auto first_use = uncounted.extract(words[3])) {
          total += first_use.mapped();
        }
        break;
      default:
        break;
    }
  });
  return total;
}

}  // namespace kamerton::gpu::vulkan
