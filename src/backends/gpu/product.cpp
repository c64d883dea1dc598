#include "backends/gpu/product.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/gpu/variants.h"
#include "base/arithmetic.h"

namespace kamerton::gpu {
namespace {

/// Those that hold up to so many tokens.
std::vector<int> vector_sizes(int tokens, const Settings& settings) {
  std::vector<int> sizes{1};
  if (tokens >= 2 && settings.vector_kernel == VectorKernel::dots) {
    sizes.push_back(2);
  }
  if (tokens > sizes.back()) {
    sizes.push_back(few_tokens);
  }
  return sizes;
}

std::span<const int> prompt_sizes(const Settings& settings) {
  static constexpr std::array<int, 3> sizes{tile_tokens / 2, tile_tokens, 2 * tile_tokens};
  return settings.prompt_kernel == PromptKernel::matrices ? sizes : std::span(sizes).subspan(1, 1);
}

/// Projections that one launch takes.
struct Bundle {
  std::span<const Projection> projections;
  Finish finish;
};

std::vector<Bundle> bundle(const LinearOp& op) {
  const auto unlike = [](const Projection& left, const Projection& right) {
    return left.weights.format != right.weights.format;
  };
  std::span<const Projection> rest = op.projections;
  if (op.epilogue == Epilogue::gate) {
    return unlike(rest[0], rest[1]) ? std::vector<Bundle>{{rest.first(1), finish_activate},
                                                          {rest.last(1), finish_multiply}}
                                    : std::vector<Bundle>{{rest, finish_gate}};
  }
  if (op.epilogue != Epilogue::store) {
    return {{rest, op.epilogue == Epilogue::add ? finish_add : finish_activate}};
  }
  std::vector<Bundle> bundles;
  while (!rest.empty()) {
    const std::size_t last = std::ranges::adjacent_find(rest, unlike) - rest.begin();
    bundles.push_back({rest.first(std::min(last + 1, rest.size())), finish_store});
    rest = rest.subspan(bundles.back().projections.size());
  }
  return bundles;
}

/// One for each row of the bundle's matrix, expert by expert, or none if all are zero.
std::vector<float> join_biases(const Bundle& bundle) {
  const bool paired = bundle.finish == finish_gate;
  std::vector<float> joined;
  std::size_t rows = 0;
  for (const auto& [weights, bias, terms] : bundle.projections) {
    rows += weights.shape[1];
  }
  std::size_t first = 0;
  for (const auto& [weights, bias, terms] : bundle.projections) {
    const std::size_t own_rows = weights.shape[1];
    joined.resize(bias.empty() ? joined.size() : bias.size() / own_rows * rows);
    for (std::size_t index = 0; index < bias.size(); ++index) {
      joined[index / own_rows * rows + first + index % own_rows * (paired ? 2 : 1)] = bias[index];
    }
    first += paired ? 1 : weights.shape[1];
  }
  return joined;
}

/// The op's norm, with zeros for the padding of its matrices' rows.
std::vector<float> padded_norm(const LinearOp& op) {
  std::vector<float> weight = op.norm ? op.norm->weight : std::vector<float>();
  weight.resize(padded_width(std::ssize(weight)));
  return weight;
}

/// Brings what `work` needs of a matrix to the device, if it lies in the host's memory.
void fetch(Queue& queue, const Matrix& matrix, const Workload& work) {
  // Their loads in flight fill the fastest bus, and leave most of a card to other launches.
  constexpr int groups = 64;
  if (!matrix.copies) {
    return;
  }
  const auto& [kept, landed, shapes, kernel] = *matrix.copies;
  const bool lands = !work.visit || work.visit->landed_tiles != nullptr;
  const Buffer none;
  for (std::size_t index = 0; index < shapes.size(); ++index) {
    queue.launch(kernel, {groups}, *matrix.pieces[index].buffer, *kept[index].buffer,
                 lands ? *landed[index].buffer : none, work.visit ? *work.visit->fetches : none,
                 shapes[index]);
  }
}

}  // namespace

Curve curve_of(Nonlinearity nonlinearity) {
  switch (nonlinearity) {
    case Nonlinearity::gelu:
      return curve_gelu;
    case Nonlinearity::gelu_erf:
      return curve_gelu_erf;
    case Nonlinearity::squared_relu:
      return curve_squared_relu;
    case Nonlinearity::silu:
      break;
  }
  return curve_silu;
}

int tile_size_for(int tokens, Phase phase, const Settings& settings) {
  if (phase == Phase::prompt && tokens >= settings.matmul_from) {
    const std::span<const int> sizes = prompt_sizes(settings);
    return *std::lower_bound(sizes.begin(), sizes.end() - 1, tokens);
  }
  return tokens <= 1 ? 1 : vector_sizes(tokens, settings).back();
}

Products::Products(Resources& resources, MatrixStore& matrices, const LinearOp& op, int most_tokens,
                   bool on_outputs)
    : resources_(resources),
      most_tokens_(most_tokens),
      norm_(resources.upload(padded_norm(op))),
      terms_(resources, op, most_tokens, on_outputs) {
  const std::int64_t columns = op.projections.front().weights.columns();
  shape_.width = padded_width(columns);
  shape_.padding = static_cast<int>(shape_.width - columns);
  shape_.curve = curve_of(op.nonlinearity);
  shape_.epsilon = op.norm ? op.norm->epsilon : 0;
  const int largest = tile_size_for(most_tokens, Phase::prompt, resources.settings());
  reserve_inputs(most_tokens);
  for (const Bundle& part : bundle(op)) {
    const int first_column = part.finish == finish_store ? shape_.output_width : 0;
    MatrixParts parts{.paired = part.finish == finish_gate};
    int rows = 0;
    for (const Projection& projection : part.projections) {
      rows += static_cast<int>(projection.weights.shape[1]);
      parts.tensors.push_back(projection.weights);
      shape_.output_width = (part.finish == finish_store ? shape_.output_width : 0) +
                            static_cast<int>(projection.weights.shape[1]);
    }
    Launch launch{&matrices.add(parts), &resources.upload(join_biases(part)), part.finish,
                  first_column, rows};
    if (!terms_.empty()) {
      terms_.add_result(resources,
                        static_cast<int>(part.projections.data() - op.projections.data()),
                        static_cast<int>(part.projections.size()), parts.paired);
      token_biases_ = &resources.scratch(Scratch::biases, sizeof(float) * rows * most_tokens);
    }
    launch.kernels = choose_kernels(resources, parts, *launch.matrix,
                                    vector_sizes(most_tokens, resources.settings()));
    for (const int size : prompt_sizes(resources.settings())) {
      if (size <= largest) {
        launch.kernels.merge(choose_kernels(resources, parts, *launch.matrix, {&size, 1}));
      }
    }
    launches_.push_back(std::move(launch));
  }
}

void Products::reserve_inputs(int rows) {
  const bool rounds = takes_rounded_rows(resources_.settings().prompt_kernel);
  rounded_ = &resources_.scratch(Scratch::rounded, rounds ? rounded_bytes(rows, shape_.width) : 0);
}

void Products::clamp(const ClampedSwiglu& curve) {
  shape_.curve = curve_clamped;
  shape_.limit = curve.limit;
  shape_.slope = curve.slope;
}

void Products::apply_to_heads(int heads, int input_stride, int output_stride) {
  reserve_inputs(most_tokens_ * heads);
  shape_.heads = heads;
  shape_.input_gap = input_stride - shape_.width;
  shape_.output_width = output_stride;
}

Workload Products::workload(int tokens, Phase phase) const {
  return {.tokens = tokens, .tile_size = tile_size_for(tokens, phase, resources_.settings())};
}

const ProductKernel& Products::kernel_for(const Launch& launch, const Workload& work) const {
  // Smaller tiles do better if these would leave half of the device idle.
  auto kernel = launch.kernels.find(work.tile_size);
  const auto groups_of = [&](const ProductKernel& own) {
    return divide_up(std::max(launch.rows, shape_.output_width), own.group_rows) *
           divide_up(work.tokens, own.group_tokens) * std::max(shape_.heads, 1);
  };
  while (work.tiles == nullptr && kernel->first > few_tokens &&
         std::prev(kernel)->first > few_tokens &&
         2 * groups_of(kernel->second) <= resources_.context().traits().compute_units) {
    --kernel;
  }
  return kernel->second;
}

void Products::enqueue_launch(Queue& queue, const Launch& launch, const Buffer& input,
                              const Buffer& output, const Workload& work, bool adapted) const {
  ProductShape shape = shape_;
  shape.tokens = work.tokens;
  shape.tokens_per_input = work.tokens_per_input;
  shape.routed_from = work.visit ? 0 : work.routed_from;
  shape.routed_to = work.routed_to;
  shape.bias_stride = adapted ? launch.rows : 0;
  shape.expert_bias_stride = launch.rows;
  shape.finish = launch.finish;
  shape.first_column = launch.first_column;
  const ProductBuffers buffers{adapted ? *token_biases_ : *launch.bias, norm_, input, *rounded_,
                               output};
  const auto rounds = [&](const Launch& other) {
    return kernel_for(other, work).rounder.has_value();
  };
  const ProductKernel& kernel = kernel_for(launch, work);
  const Matrix& matrix = *launch.matrix;
  fetch(queue, matrix, work);
  if (rounds(launch) && std::none_of(launches_.data(), &launch, rounds)) {
    kernel.round_input(queue, buffers, shape);
  }
  bool overlaps = launch.first_column > 0;
  const auto multiply = [&](std::span<const Matrix::Piece> pieces, const Buffer* tiles) {
    Workload part = work;
    part.tiles = tiles;
    for (const Matrix::Piece& piece : pieces) {
      if (std::exchange(overlaps, true)) {
        queue.allow_overlap();
      }
      shape.first_row = piece.first_row;
      shape.rows = piece.rows;
      kernel.launch(queue, piece, buffers, part, shape);
    }
  };
  if (!work.visit) {
    multiply(matrix.copies ? matrix.copies->landed : matrix.pieces, work.tiles);
    return;
  }
  if (work.visit->kept_tiles != nullptr) {
    multiply(matrix.copies.value().kept, work.visit->kept_tiles);
  }
  if (work.visit->landed_tiles != nullptr) {
    multiply(matrix.copies.value().landed, work.visit->landed_tiles);
  }
}

void Products::enqueue(Queue& queue, const Buffer& input, const Buffer& output,
                       const Workload& work) const {
  for (const Launch& launch : launches_) {
    enqueue_launch(queue, launch, input, output, work, false);
  }
}

void Products::enqueue(Queue& queue, const Buffer& input, const Buffer& output, int tokens,
                       Phase phase) const {
  enqueue(queue, input, output, workload(tokens, phase));
}

void Products::enqueue(Queue& queue, const Buffer& input, const Buffer& output, int tokens,
                       const DeviceBatch& batch) const {
  if (!terms_.is_used_by(batch.host)) {
    enqueue(queue, input, output, tokens, batch.host.phase);
    return;
  }
  terms_.reduce(queue, batch, tokens, norm_, input);
  for (int index = 0; const Launch& launch : launches_) {
    terms_.expand(queue, batch, tokens, index++, launch.bias, *token_biases_);
    enqueue_launch(queue, launch, input, output, workload(tokens, batch.host.phase), true);
  }
}

}  // namespace kamerton::gpu
