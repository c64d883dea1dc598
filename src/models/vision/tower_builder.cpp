#include "models/vision/tower_builder.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

// Far beyond any real tower. They keep an image's sizes within an int.
constexpr int longest_patch_side = 64;
constexpr int largest_merge = 16;
constexpr std::int64_t most_positions = 1 << 20;

}  // namespace

std::string in_tower_block(int layer, std::string_view name) {
  return "v." + in_block(layer, name);
}

Tensor remake_matrix(const Tensor& origin, std::int64_t rows, std::int64_t columns,
                     const std::function<void(std::int64_t, std::span<float>)>& fill_row) {
  const WeightFormat format =
      format_info(origin.format).quantized ? WeightFormat::f32 : origin.format;
  std::vector<std::byte> bytes;
  bytes.reserve(packed_bytes(format, rows * columns));
  std::vector<float> values(columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    fill_row(row, values);
    append_encoded(format, values, bytes);
  }
  Tensor result{origin.name, format, {columns, rows}};
  adopt_bytes(result, std::move(bytes));
  return result;
}

TowerBuilder::TowerBuilder(ModelReader& reader, int usual_merge, std::string_view merge_key)
    : ProgramBuilder(reader),
      tower_{.patch_side = reader.count("patch_size"),
             .merge = reader.count(merge_key, usual_merge)},
      epsilon_(reader.number("attention.layer_norm_epsilon")) {
  reader.require_supported(tower_.patch_side <= longest_patch_side, "patch_size");
  reader.require_supported(tower_.merge <= largest_merge, merge_key);
}

void TowerBuilder::interleave_channels(std::span<const float> planar,
                                       std::span<float> interleaved) const {
  const int area = tower_.patch_side * tower_.patch_side;
  for (int index = 0; index < 3 * area; ++index) {
    interleaved[index] = planar[index % 3 * area + index / 3];
  }
}

Tensor TowerBuilder::patch_matrix(std::string_view name) {
  const bool flat = reader().shape_of(name).size() == 2;
  Tensor kernel = flat ? reader().matrix(name, width(), patch_width())
                       : reader().tensor(name, {tower_.patch_side, tower_.patch_side, 3, width()});
  kernel.shape = {patch_width(), width()};
  std::vector<float> planar(patch_width());
  return remake_matrix(kernel, width(), patch_width(), [&](std::int64_t row, std::span<float> to) {
    kernel.decode_row(row, planar);
    interleave_channels(planar, to);
  });
}

void TowerBuilder::add_patches(Tensor matrix) {
  Projection projection{std::move(matrix)};
  if (constexpr std::string_view bias = "v.patch_embd.bias"; reader().has_tensor(bias)) {
    projection.bias = reader().vector(bias, width());
  }
  add(LinearOp{.input = pixels(), .projections = {std::move(projection)}, .output = residual});
}

Tensor TowerBuilder::position_grid() {
  const std::int64_t count = reader().table(positions, width()).rows();
  const std::int64_t side = std::llround(std::sqrt(static_cast<double>(count)));
  if (side * side != count || count > most_positions) {
    throw_inconsistent(reader().metadata().source(), "{} has {} rows, which make no usable square",
                       positions, count);
  }
  tower_.position_side = static_cast<int>(side);
  return reader().float_matrix(positions, count, width());
}

Tensor TowerBuilder::position_axes() {
  const std::vector<std::int64_t>& shape = reader().shape_of(positions);
  const std::int64_t side = shape.size() > 1 ? std::min(shape[1], most_positions) : 1;
  Tensor table = in_floats(reader().tensor(positions, {width(), side, 2}));
  table.shape = {width(), 2 * side};
  tower_.position_side = static_cast<int>(side);
  return table;
}

void TowerBuilder::add_positions(Tensor table, int taps) {
  tower_.taps = taps;
  taps_ = activation("taps", std::int64_t{2} * taps);
  add(GatherOp{.taps = taps_, .table = std::move(table), .output = residual});
}

Heads TowerBuilder::heads() const {
  constexpr std::string_view name = "attention.head_count";
  const int count = reader().count(name);
  reader().require(count <= width(), name, "at most the embedding length");
  Heads heads{.queries = count,
              .kv = reader().count("attention.head_count_kv", count),
              .width = reader().count("attention.head_dim", width() / count)};
  reader().require(count % heads.kv == 0, "attention.head_count_kv", "a divisor of the head count");
  reader().require(heads.width <= width(), "attention.head_dim", "at most the embedding length");
  heads.scale = 1 / std::sqrt(static_cast<float>(heads.width));
  return heads;
}

Rope TowerBuilder::axial_rope(float base, std::uint8_t first_axis, std::uint8_t second_axis) {
  reader().require(heads().width % 4 == 0, "attention.head_count",
                   "one that leaves each head a multiple of 4");
  const int pairs = heads().width / 4;
  Rope rope{.pairing = RopePairing::halves};
  for (const std::uint8_t axis : {first_axis, second_axis}) {
    for (int pair = 0; pair < pairs; ++pair) {
      rope.frequencies.push_back(static_cast<float>(std::pow(base, -1.0 * pair / pairs)));
      rope.axes.push_back(axis);
    }
  }
  tower_.rotates = true;
  return rope;
}

ActivationId TowerBuilder::add_attention(ActivationId projected, Heads heads) {
  const ActivationId output = activation("attended", std::int64_t{heads.queries} * heads.width);
  // Keys and values matter only within their layer, so all layers use one cache.
  add(AttentionOp{.input = projected,
                  .heads = std::move(heads),
                  .cache = {0},
                  .mask = BidirectionalMask{},
                  .output = output});
  return output;
}

void TowerBuilder::add_plain_layer(int layer, const Rope& rope) {
  const auto name = [&](std::string_view stem) { return in_tower_block(layer, stem); };
  Heads own = heads();
  own.rope = rope;
  const std::int64_t queries = std::int64_t{own.queries} * own.width;
  const std::int64_t keys = std::int64_t{own.kv} * own.width;
  LinearOp linear{.input = add_norm(layer_norm(name("ln1"), residual, epsilon_))};
  if (reader().has_tensor(name("attn_qkv.weight"))) {
    linear.projections = {reader().projection(name("attn_qkv"), queries + 2 * keys, width())};
  } else {
    linear.projections = {reader().projection(name("attn_q"), queries, width()),
                          reader().projection(name("attn_k"), keys, width()),
                          reader().projection(name("attn_v"), keys, width())};
  }
  const ActivationId projected = add(std::move(linear), "projected");
  add_to_residual(add_attention(projected, std::move(own)), name("attn_out"));
  add_plain_feed_forward(layer);
}

void TowerBuilder::add_plain_feed_forward(int layer) {
  std::string up = in_tower_block(layer, "ffn_up");
  std::string down = in_tower_block(layer, "ffn_down");
  // The first published files of SmolVLM and Gemma 3 have each matrix under the other's name.
  if (reader().shape_of(up + ".weight").front() != width()) {
    std::swap(up, down);
  }
  const std::int64_t hidden = reader().table(up + ".weight", width()).rows();
  const ActivationId input = add_norm(layer_norm(in_tower_block(layer, "ln2"), residual, epsilon_));
  add_to_residual(add({.input = input,
                       .projections = {reader().projection(up, hidden, width())},
                       .epilogue = Epilogue::activate,
                       .nonlinearity = read_nonlinearity()},
                      "hidden"),
                  down);
}

Nonlinearity TowerBuilder::read_nonlinearity() const {
  const Metadata& metadata = reader().metadata();
  const bool gelu = metadata.get<bool>("clip.use_gelu", false);
  if (gelu == metadata.get<bool>("clip.use_silu", false)) {
    throw UnsupportedError("{} must set one of clip.use_gelu and clip.use_silu; convert it again",
                           metadata.source());
  }
  return gelu ? Nonlinearity::gelu : Nonlinearity::silu;
}

NormOp TowerBuilder::layer_norm(const std::string& stem, ActivationId input, float epsilon) {
  return {.input = input,
          .norm = {reader().vector(stem + ".weight", width_of(input)), epsilon},
          .centered = true,
          .bias = reader().vector(stem + ".bias", width_of(input)),
          .output = input};
}

ActivationId TowerBuilder::add_norm(NormOp op, std::string_view output_name) {
  const ActivationId output = op.output = activation(output_name, width_of(op.input));
  add(std::move(op));
  return output;
}

ActivationId TowerBuilder::add_mlp(ActivationId input, const std::string& first,
                                   const std::string& second, Nonlinearity nonlinearity,
                                   std::string_view output_name) {
  const std::int64_t rows = reader().table(first + ".weight", width_of(input)).rows();
  const ActivationId hidden =
      add({.input = input,
           .projections = {reader().projection(first, rows, width_of(input))},
           .epilogue = Epilogue::activate,
           .nonlinearity = nonlinearity},
          "merger");
  return add({.input = hidden, .projections = {reader().projection(second, text_width(), rows)}},
             output_name);
}

ActivationId TowerBuilder::add_fold(ActivationId input, bool averages,
                                    std::string_view output_name) {
  const int rows = tower_.merge * tower_.merge;
  const ActivationId output =
      activation(output_name, std::int64_t{width_of(input)} * (averages ? 1 : rows));
  program().activations[output].outputs_only = true;
  add(FoldOp{.input = input, .rows = rows, .averages = averages, .output = output});
  return output;
}

void TowerBuilder::keep_tokens() {
  add(KeepOutputsOp{});
  patch_activations_ = static_cast<int>(program().activations.size());
}

VisionTower TowerBuilder::finish(ActivationId output) {
  for (Activation& own : std::span(program().activations).subspan(patch_activations_)) {
    own.outputs_only = true;
  }
  const std::vector inputs{pixels(), taps_};
  Program finished = finish_with_rows(output);
  finished.entry_points.front().name = "encode";
  finished.entry_points.front().inputs = inputs;
  tower_.model.program = std::move(finished);
  return std::move(tower_);
}

}  // namespace kamerton
