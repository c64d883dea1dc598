#include "backends/opencl/settings.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

namespace kamerton::opencl {
namespace {

/// A panel's rows, and the slices that share it.
constexpr std::array<std::array<int, 2>, 8> matvec_shapes{
    {{32, 8}, {32, 4}, {32, 16}, {32, 32}, {16, 16}, {16, 32}, {64, 4}, {64, 16}}};

std::string shape_name(std::array<int, 2> shape) {
  return std::to_string(shape[0]) + "x" + std::to_string(shape[1]);
}

Choice matvec_choice(const Context& context) {
  Choice choice{"opencl.matvec",
                "The work-group for one token: rows side by side, by slices of their length",
                {},
                Course::decode};
  const std::size_t largest = context.traits().largest_work_group;
  for (const auto shape : matvec_shapes) {
    if (std::cmp_less_equal(shape[0] * shape[1], largest)) {
      choice.candidates.push_back(shape_name(shape));
    }
  }
  return choice;
}

const Choice matmul_choice{"opencl.matmul_from",
                           "The fewest tokens that take the tiled product",
                           {"17", "9", "33"},
                           Course::small_batches};

const Choice splits_choice{"opencl.attention_splits",
                           "The most work-groups that share a KV head's pages in generation",
                           {"32", "1", "8", "128"},
                           Course::long_decode};

const Choice piece_choice{
    "opencl.piece_kib", "The most that one buffer holds of a matrix", {"device", "16"}};

}  // namespace

std::vector<Choice> list_choices(const Context& context) {
  return {matvec_choice(context), matmul_choice, splits_choice, piece_choice};
}

Settings resolve_settings(const Context& context, const Picks& picks) {
  const auto [rows, slices] =
      *std::ranges::find(matvec_shapes, picks.get(matvec_choice(context)), shape_name);
  return {.panel_rows = rows,
          .slices = slices,
          .matmul_from = picks.get_number(matmul_choice),
          .attention_splits = picks.get_number(splits_choice),
          .piece_bytes = picks.get(piece_choice) == "device"
                             ? context.largest_buffer()
                             : std::size_t{1024} * picks.get_number(piece_choice)};
}

}  // namespace kamerton::opencl
