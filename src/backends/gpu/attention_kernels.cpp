#include "backends/gpu/attention_kernels.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "backends/gpu/attention_check.h"
#include "backends/gpu/fallback.h"

namespace kamerton::gpu {
namespace {

/// The elements that kernels/chunks.glsl reads at a time.
constexpr int chunk_elements = 8;

int bits_of(WeightFormat format) {
  return format == WeightFormat::f16 ? 16 : format == WeightFormat::q8_0 ? 8 : 4;
}

/// `try_variant`, for the kernel of that kind.
bool try_attention(Resources& resources, std::string_view kind, const Recipe& recipe,
                   const auto& build, const auto& check) {
  const std::string name =
      fmt::format("the {} kernel for heads of {}", kind, recipe.macros.at("HEAD_WIDTH"));
  return try_variant(resources, name, fmt::format("{} {}", name, recipe.macros), build, check);
}

/// The queries in one work-group of `attend`. They take half of the 32 KiB of local memory that
/// every device has, or most of it if they are as wide as a latent.
int prompt_queries_for(const Heads& heads) {
  const int floats = heads.width > 4 * group_lanes ? 7000 : 4096;
  return std::min(32, floats / heads.width / 2 * 2);
}

/// The heads in one work-group of `attend_lone`. Eight wide ones need more than those 32 KiB, and
/// pay only where they still leave enough work-groups.
int lone_queries_for(const Heads& heads, const Traits& device) {
  constexpr int many_heads = 64;
  constexpr std::size_t other_bytes = std::size_t{21} << 10U;
  const int group = heads.queries / heads.kv;
  const bool fit = sizeof(float) * (8 + 2) * heads.width + other_bytes <= device.local_bytes;
  return group > 4 && (heads.width <= 2 * group_lanes || (fit && group >= many_heads)) ? 8 : 4;
}

/// The macros of attention_matrices.glsl.
struct MatrixTiling {
  int subgroups = 0;
  int tile_slots = 32;
  int slice_width = 0;
};

/// Empty if the device's matrices or its local memory do not suit the heads.
std::optional<MatrixTiling> tile_matrices(const Traits& device, int width, int value_width) {
  // A slice's sums take up to 64 registers of each lane.
  constexpr int widest_slice = 128;
  constexpr int group_queries = 64;
  constexpr int side = 16;
  constexpr std::size_t desk_line_bytes = 144;
  const int lines = device.matrices.value().m;
  const int query_lanes = device.subgroup_sizes[0] / lines;
  MatrixTiling tiling{
      .subgroups = device.is_gpu ? group_queries / lines : 4,
      .slice_width = round_up(divide_up(value_width, divide_up(value_width, widest_slice)), side)};
  const auto local_bytes = [&] {
    const std::size_t slot_halves = round_up(width, side) + tiling.slice_width + 2 * chunk_elements;
    return 2 * slot_halves * tiling.tile_slots + desk_line_bytes * lines * tiling.subgroups;
  };
  if (width > 2 * widest_slice) {
    // The queries leave few registers, so more lanes fetch shorter tiles.
    tiling.tile_slots = side;
    tiling.subgroups *= 2;
    tiling.subgroups /= local_bytes() > device.local_bytes ? 2 : 1;
  } else if (local_bytes() > device.local_bytes) {
    tiling.tile_slots = side;
  }
  const bool suits =
      width % chunk_elements == 0 && query_lanes > 0 &&
      query_lanes * chunk_elements <= tiling.tile_slots && local_bytes() <= device.local_bytes &&
      std::cmp_less_equal(tiling.subgroups * device.subgroup_sizes[0], device.largest_work_group);
  return suits ? std::optional(tiling) : std::nullopt;
}

/// The macros of one program of attention_teams.glsl.
struct TeamTiling {
  int team = 0;
  int team_slots = 0;
  int queries = 1;
  int lanes = 0;

  [[nodiscard]] int step_slots() const { return lanes / team * team_slots; }
};

/// A lane has about four chunks each of queries, sums, keys and values. A CPU gets fewer, and fewer
/// lanes, which it compiles sooner.
TeamTiling tile_teams(const Traits& device, const Heads& heads, bool splits) {
  const int subgroup = device.subgroup_sizes[0];
  const unsigned chunks = heads.width / chunk_elements;
  TeamTiling tiling{.team = std::clamp(static_cast<int>(std::bit_ceil(chunks)), 4, subgroup)};
  const int own_chunks = divide_up(static_cast<int>(chunks), tiling.team);
  tiling.team_slots = std::max(1, (device.is_gpu ? 4 : 2) / own_chunks);
  if (splits) {
    const int group = heads.queries / heads.kv;
    tiling.queries = divide_up(group, divide_up(group, tiling.team_slots));
  }
  tiling.lanes = !device.is_gpu ? 4 * subgroup : splits ? 256 : 512;
  const auto local_bytes = [&] {
    const int held_heads = (tiling.lanes / subgroup + 1) * tiling.queries + 2;
    return sizeof(float) * held_heads * (heads.width + 16);
  };
  while (tiling.lanes > subgroup && (local_bytes() > device.local_bytes ||
                                     std::cmp_greater(tiling.lanes, device.largest_work_group))) {
    tiling.lanes /= 2;
  }
  return tiling;
}

Recipe splits_recipe(const Resources& resources, const AttentionOp& op, int value_width,
                     int queries, std::initializer_list<std::string_view> files) {
  Recipe recipe = heads_recipe(resources, op, value_width, queries, {"splits.cl"});
  recipe.files.insert(recipe.files.end(), files);
  recipe.macros.emplace("MERGED_AT_ONCE", resources.context().traits().is_gpu ? 16 : 2);
  return recipe;
}

Recipe teams_recipe(const Resources& resources, const AttentionOp& op, const TeamTiling& tiling,
                    bool splits) {
  Recipe recipe = splits_recipe(resources, op, op.heads.width, tiling.queries,
                                {"chunks.glsl", "attention_teams.glsl"});
  recipe.macros.insert({{"HEAD_LANES", tiling.lanes},
                        {"TEAM", tiling.team},
                        {"TEAM_SLOTS", tiling.team_slots},
                        {"SPLITS", flag(splits)}});
  return recipe;
}

}  // namespace

Recipe heads_recipe(const Resources& resources, const AttentionOp& op, int value_width, int queries,
                    std::initializer_list<std::string_view> files) {
  const auto [keys, values] = resources.cache_formats();
  const Heads& heads = op.heads;
  Recipe recipe{
      .files = {"cache.cl", "heads.cl"},
      .macros = {{"HEAD_WIDTH", heads.width},
                 {"VALUE_WIDTH", value_width},
                 {"KEY_BITS", bits_of(keys)},
                 {"VALUE_BITS", bits_of(value_width < heads.width ? keys : values)},
                 {"CROSS", flag(op.cross())},
                 {"STORES", flag(op.stores_keys())},
                 {"SEES_MEDIA", flag(op.sees_media_both_ways())},
                 {"NORMS", flag(heads.query_norm || heads.key_norm || heads.value_epsilon)},
                 {"ROPE_AXES", flag(!heads.rope.axes.empty())},
                 {"ALIGNED_ROWS", flag(op.input_width() % 4 == 0)},
                 {"SPAN_TOKENS", op.indexed() != nullptr ? op.indexed()->span_tokens : 0},
                 {"QUERIES", queries}},
      .strict = true};
  recipe.files.insert(recipe.files.end(), files);
  return recipe;
}

PromptAttention::PromptAttention(Resources& resources, const AttentionOp& op, int value_width)
    : value_width_(value_width) {
  const int queries = prompt_queries_for(op.heads);
  const Recipe plain{{"cache.cl", "attention.cl"},
                     splits_recipe(resources, op, value_width, queries, {}).macros};
  if (resources.settings().prompt_kernel != PromptKernel::matrices ||
      !build_matrices(resources, op, plain)) {
    attend_ = resources.kernel(plain, "attend");
    merge_.reset();
    queries_ = queries;
    slices_ = 1;
  }
}

bool PromptAttention::build_matrices(Resources& resources, const AttentionOp& op,
                                     const Recipe& plain) {
  const Traits& device = resources.context().traits();
  const std::optional<MatrixTiling> tiling = tile_matrices(device, op.heads.width, value_width_);
  if (!tiling) {
    return false;
  }
  Recipe recipe{{"cache.cl", "splits.cl", "chunks.glsl", "attention_matrices.glsl"}, plain.macros};
  use_matrices(recipe, device);
  recipe.macros.insert({{"PROMPT_SUBGROUPS", tiling->subgroups},
                        {"TILE_SLOTS", tiling->tile_slots},
                        {"SLICE_WIDTH", tiling->slice_width},
                        {"ON_CPU", flag(!device.is_gpu)}});
  queries_ = tiling->subgroups * device.matrices.value().m;
  slices_ = divide_up(value_width_, tiling->slice_width);
  filling_queries_ = 2 * device.compute_units * queries_ / slices_;
  resources.scratch(Scratch::results, partial_bytes(value_width_, filling_queries_));

  const auto build = [&] {
    attend_ = resources.kernel(recipe, "attend_on_matrices");
    merge_ = resources.kernel(recipe, "merge_prompt_splits");
  };
  const auto check = [&] {
    const Segment prompt{.rows = 37, .position = 90};
    for (const int splits : {1, checked_splits}) {
      check_attention(resources, op, value_width_, {prompt}, [&](auto&&... call) {
        launch(call..., {.count = 1, .most_rows = prompt.rows}, splits);
      });
    }
  };
  return try_attention(resources, "matrices", recipe, build, check);
}

Grid PromptAttention::grid_for(const AttentionOperands& operands, SegmentRun run,
                               int splits) const {
  return {operands.shape.kv_heads * slices_ * splits,
          divide_up(run.most_rows * operands.group(), queries_), run.count};
}

int PromptAttention::splits_for(const AttentionOperands& operands, SegmentRun run, int rows,
                                int seen) const {
  // Short segments leave most of a work-group idle, so it counts as at least one's worth.
  const int queries = std::max(rows * operands.shape.heads,
                               operands.shape.kv_heads * grid_for(operands, run, 1).y * queries_);
  return merge_ ? std::max(1, std::min(filling_queries_ / queries, seen / split_slots)) : 1;
}

void PromptAttention::launch(Queue& queue, const AttentionOperands& operands,
                             const DeviceBatch& batch, SegmentRun run, int splits) const {
  const auto attend = [&](const auto&... more) {
    queue.launch(attend_, grid_for(operands, run, splits), operands.input, operands.keys,
                 operands.values, operands.output, batch.buffer, operands.shape, run.first,
                 operands.sinks, more...);
  };
  if (!merge_) {
    attend();
    return;
  }
  attend(operands.partials, splits);
  if (splits > 1) {
    queue.launch(*merge_,
                 {groups_for(operands.shape.heads * value_width_ / 4), run.most_rows, run.count},
                 operands.input, operands.output, batch.buffer, operands.shape, run.first,
                 operands.sinks, operands.partials, splits);
  }
}

LoneAttention::LoneAttention(Resources& resources, const AttentionOp& op, int value_width)
    : value_width_(value_width) {
  const Traits& device = resources.context().traits();
  if (device.language == Language::glsl && op.indexed() == nullptr &&
      value_width == op.heads.width && value_width % chunk_elements == 0) {
    build_teams(resources, op);
  }
  if (!attend_short_) {
    queries_ = lone_queries_for(op.heads, device);
    const Recipe recipe =
        splits_recipe(resources, op, value_width, queries_, {"attention_lone.cl"});
    attend_ = resources.kernel(recipe, "attend_lone");
    merge_ = resources.kernel(recipe, "merge_splits");
    can_fuse_ = !op.stores_keys() || (op.heads.queries / op.heads.kv <= queries_ &&
                                      op.indexed() == nullptr && device.language != Language::glsl);
  }
}

void LoneAttention::build_teams(Resources& resources, const AttentionOp& op) {
  const Traits& device = resources.context().traits();
  const TeamTiling whole = tile_teams(device, op.heads, false);
  const TeamTiling split = tile_teams(device, op.heads, true);
  const Recipe recipe = teams_recipe(resources, op, split, true);
  // Merging splits takes about as long as four steps.
  short_slots_ = std::max(4 * whole.step_slots(), int{split_slots});
  queries_ = split.queries;
  // A work-group takes most of a unit's registers, and a second wave would pay all its waits again.
  const int tiles = op.heads.kv * divide_up(op.heads.queries / op.heads.kv, queries_);
  filling_splits_ = std::max(device.compute_units / tiles, checked_splits);
  // A launch with splits is a decode batch, or has no more rows than splits are allowed.
  const int rows = std::max(max_decode_rows, resources.settings().attention_splits);
  arrivals_ = &resources.allocate(sizeof(int) * op.heads.queries * rows, &MemoryUse::scratch);

  const auto build = [&] {
    attend_ = resources.kernel(recipe, "attend_in_teams");
    attend_short_ = resources.kernel(teams_recipe(resources, op, whole, false), "attend_in_teams");
  };
  const auto check = [&] {
    const Segment brief{.rows = 1, .position = 75};
    const Segment deep{.first_row = 1, .rows = 1, .position = short_slots_ + 43};
    check_attention(resources, op, value_width_, {brief, deep}, [&](auto&&... call) {
      launch(call..., {.count = 2,
                       .most_seen = deep.position + 1,
                       .most_splits = checked_splits,
                       .fused = true});
    });
  };
  if (!try_attention(resources, "teams", recipe, build, check)) {
    attend_short_.reset();
  }
}

void LoneAttention::launch(Queue& queue, const AttentionOperands& operands,
                           const DeviceBatch& batch, const LoneRows& rows) const {
  if (attend_short_) {
    launch_teams(queue, operands, batch, rows);
    return;
  }
  const AttentionShape& shape = operands.shape;
  const int splits = std::min(rows.most_splits, divide_up(rows.most_seen, int{split_slots}));
  queue.launch(attend_,
               {divide_up(operands.group(), queries_), shape.kv_heads * splits, rows.count},
               operands.input, operands.keys, operands.values, operands.output, batch.buffer, shape,
               rows.first, operands.sinks, operands.query_norm, operands.key_norm,
               operands.frequencies, operands.spans, operands.partials, splits, flag(rows.fused));
  if (splits > 1) {
    queue.launch(merge_, {groups_for(shape.heads * value_width_ / 4), rows.count}, operands.input,
                 operands.output, operands.partials, batch.buffer, shape, rows.first,
                 operands.sinks, splits);
  }
}

void LoneAttention::launch_teams(Queue& queue, const AttentionOperands& operands,
                                 const DeviceBatch& batch, const LoneRows& rows) const {
  const int segments = batch.segment_offset(rows.first);
  const auto run = [&](const Kernel& kernel, int queries, int splits) {
    queue.launch(
        kernel,
        {divide_up(operands.group(), queries), operands.shape.kv_heads * splits, rows.count},
        operands.input, operands.keys, operands.values, operands.output, batch.buffer,
        operands.shape, segments, operands.sinks, operands.query_norm, operands.key_norm,
        operands.frequencies, operands.partials, *arrivals_, splits, short_slots_,
        flag(rows.fused));
  };
  const bool any_short = rows.least_seen <= short_slots_;
  if (any_short) {
    run(attend_short_.value(), 1, 1);
  }
  if (rows.most_seen > short_slots_) {
    if (any_short) {
      queue.allow_overlap();
    }
    run(attend_, queries_,
        std::min({rows.most_splits, filling_splits_, divide_up(rows.most_seen, int{page_slots})}));
  }
}

}  // namespace kamerton::gpu
