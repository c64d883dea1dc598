#include "backends/cuda/experts.h"

#include <algorithm>

#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/launches.h"
#include "backends/cuda/tiling.h"

namespace kamerton::cuda {
namespace {

std::vector<float> fold_router(const RouteOp& op) {
  const auto width = static_cast<std::size_t>(op.router.columns());
  const std::size_t stride = padded_width(static_cast<int>(width));
  std::vector<float> rows = op.router.to_floats();
  rows.insert(rows.end(), op.shared_gate.begin(), op.shared_gate.end());
  std::vector<float> folded((op.router.rows() + 1) * stride);
  for (std::size_t row = 0; row < rows.size() / width; ++row) {
    for (std::size_t column = 0; column < width; ++column) {
      folded[row * stride + column] =
          rows[row * width + column] * (op.norm ? op.norm->weight[column] : 1);
    }
  }
  return folded;
}

/// Up to here, the CPU is about as quick with an expert as with reading it.
constexpr int few_prompt_rows = 4;
/// With more rows than this for the average expert, hardly any has few.
constexpr int short_prompt_mean_rows = 16;
/// Of one token's experts in a prompt. Most blocks have nothing to do, so the fewer the better.
constexpr std::size_t prompt_bytes_per_multiprocessor = std::size_t{2} << 20;

/// The first expert's matrix and biases, which the others follow.
Part place_experts(const Tensor& tensor, const std::vector<float>& biases, Arena& arena) {
  if (tensor.shape.empty()) {
    return {};
  }
  Matrix matrix = arena.matrix(tensor);
  matrix.rows = static_cast<int>(tensor.shape[1]);
  return {.matrix = matrix,
          .bias = arena.constant(biases),
          .expert_bytes = stored_bytes(matrix),
          .expert_biases = static_cast<std::size_t>(matrix.rows)};
}

/// The most integers in an ExpertOrder.
std::size_t order_integers(int pairs, int experts) {
  return 1 + 4 * static_cast<std::size_t>(pairs) +
         2 * static_cast<std::size_t>(ExpertOrder::most_rows(pairs, experts));
}

ExpertOrder lay_out_order(int* integers, int pairs, int experts) {
  ExpertOrder order{.places = integers + 1, .block_count = integers};
  order.row_tokens = order.places + pairs;
  order.row_experts = order.row_tokens + ExpertOrder::most_rows(pairs, experts);
  order.blocks =
      reinterpret_cast<TokenBlock*>(order.row_experts + ExpertOrder::most_rows(pairs, experts));
  return order;
}

/// The product that makes the hidden rows, without its matrices.
Product describe_hidden(const ExpertsOp& op) {
  Product product{.part_count = op.gated() ? 2 : 1,
                  .epilogue = op.gated() ? Epilogue::gate : Epilogue::activate};
  if (op.clamped) {
    product.gating = {.slope = op.clamped->slope, .limit = op.clamped->limit, .shift = 1};
  } else {
    product.set_nonlinearity(op.nonlinearity);
  }
  return product;
}

/// Whether the kernels for single tokens can run the op.
bool takes_tokens(const ExpertsOp& op, int used, const Hardware& hardware) {
  const auto widest =
      static_cast<int>(std::max(op.up.columns(), used * round_up(op.down.columns(), tile_columns)));
  return (!op.gated() || op.gate.format == op.up.format) && format_info(op.up.format).quantized &&
         format_info(op.down.format).quantized && describe_hidden(op).has_common_epilogue() &&
         used <= matvec_warps && matvec_holds(widest, hardware.block_shared_bytes);
}

}  // namespace

bool cpu_can_imitate(const ExpertsOp& op, int used, const Hardware& hardware) {
  // A card that avoids multiply-adds rounds in another way.
  return takes_tokens(op, used, hardware) && hardware.instructions.fma &&
         find_tile_kernels() != nullptr;
}

Route::Route(const RouteOp& op, std::span<float* const> activations, int most_tokens,
             Arena& arena) {
  router_ = {
      .input = {activations[op.input], static_cast<int>(op.router.columns()), nullptr,
                op.norm ? op.norm->epsilon : 0},
      .normalizes_input = op.norm.has_value(),
      .matrix = arena.constant(fold_router(op)),
      .bias = arena.constant(op.bias),
      .choice_bias = arena.constant(op.choice_bias),
      .expert_scales = arena.constant(op.expert_scales),
      .experts = static_cast<int>(op.router.rows()),
      .groups = op.groups,
      .used = op.used,
      .scores = op.scores,
      .normalized = op.sum_epsilon.has_value(),
      .sum_epsilon = op.sum_epsilon.value_or(0),
      .scale = op.scale,
      .shared_gate = !op.shared_gate.empty(),
      .output = activations[op.output],
      .arrivals = arena.constant(std::vector<std::uint32_t>(most_tokens)),
      .mailboxes = arena.constant(std::vector(
          std::min(most_tokens, Router::few_tokens) * (op.router.rows() + 1), Router::no_mail)),
  };
}

void Route::reserve(WorkspaceSize& size, int most_tokens) const {
  size.raw_floats = std::max(size.raw_floats, most_tokens * (router_.experts + std::size_t{1}));
}

void Route::lower(const Lowering& lowering) const {
  lowering.add(Routing{router_, lowering.rows, lowering.workspace.raw});
}

Experts::Experts(const ExpertsOp& op, std::span<float* const> activations, const Shape& shape,
                 const Settings& settings, Arena& arena)
    : input_{activations[op.residual], static_cast<int>(op.up.columns()),
             op.norm ? arena.constant(op.norm->weight) : nullptr, op.norm ? op.norm->epsilon : 0},
      choice_{activations[op.route], shape.used, op.shared ? activations[*op.shared] : nullptr},
      experts_(static_cast<int>(op.up.shape[2])),
      short_prompt_(std::min(shape.most_tokens, short_prompt_mean_rows * experts_ / shape.used)) {
  if (shape.cache_slots) {
    cache_.emplace(op, shape.used, *shape.cache_slots, short_prompt_, arena);
  }
  const auto [gate, up, down] = cache_ ? cache_->parts()
                                       : std::array{place_experts(op.gate, op.gate_bias, arena),
                                                    place_experts(op.up, op.up_bias, arena),
                                                    place_experts(op.down, op.down_bias, arena)};
  up_ = describe_hidden(op);
  up_.parts = {op.gated() ? gate : up, op.gated() ? up : Part()};
  down_ = {.parts = {down},
           .part_count = 1,
           .epilogue = op.output ? Epilogue::store : Epilogue::add,
           .output = activations[op.output.value_or(op.residual)],
           .output_width = input_.width};
  hidden_ = arena.constant(
      std::vector<float>(std::size_t{max_decode_rows} * shape.used * padded_hidden()));

  const Hardware& hardware = settings.hardware;
  takes_tokens_ = takes_tokens(op, shape.used, hardware);
  shares_with_cpu_ = cache_ && cpu_can_imitate(op, shape.used, hardware);
  decode_ = {hardware, settings.matvec};
  if (shares_with_cpu_) {
    Hardware part = hardware;
    part.multiprocessors = static_cast<int>(std::clamp<std::size_t>(
        shape.used * cache_->pool().record_bytes / prompt_bytes_per_multiprocessor, 1,
        hardware.multiprocessors));
    decode_ = add_imitation(decode_);
    prompt_ =
        add_imitation({.hardware = part, .tuning = {.warps = matvec_warps}, .beside_sorted = true});
  }
}

Experts::TokenPath Experts::add_imitation(TokenPath path) const {
  const Input hidden{.width = choice_.used * padded_hidden()};
  const MatvecShares gate = find_shares(path.hardware, path.tuning, input_, up_, choice_);
  path.input_threads = gate.threads;
  path.hosted = cache_.value().hosted();
  path.hosted.gating = up_.gating;
  path.hosted.matrices[0].order = path.hosted.matrices[1].order = gate.order;
  path.hosted.matrices[2].order =
      find_shares(path.hardware, path.tuning, hidden, down_, choice_).order;
  return path;
}

/// The sorted rows' products are done with the operand by then.
float* Experts::hidden_rows(const Lowering& lowering, const TokenPath& path) const {
  return path.beside_sorted ? reinterpret_cast<float*>(lowering.workspace.operand) : hidden_;
}

void Experts::reserve(WorkspaceSize& size, int most_tokens) const {
  const auto raise = [](std::size_t& most, std::size_t need) { most = std::max(most, need); };
  const int pairs = most_tokens * choice_.used;
  const int rows = ExpertOrder::most_rows(pairs, experts_);
  const int width = std::max(input_.width, hidden_width());
  raise(size.operand_bytes, Operand::bytes(rows, width));
  size.operand_rows = std::max(size.operand_rows, rows);
  raise(size.order_integers, order_integers(pairs, experts_));
  raise(size.sorted_floats, static_cast<std::size_t>(rows) * width);
  if (!fusable(up_) || !down_.parts[0].matrix.quantized()) {
    raise(size.raw_floats, static_cast<std::size_t>(rows) * std::max(up_.rows(), width));
  }
  if (shares_with_cpu_) {
    const std::size_t tokens = short_prompt_;
    raise(size.operand_bytes, tokens * choice_.used * padded_hidden() * sizeof(float));
    raise(size.host_route_floats, tokens * (2 * choice_.used + 1));
    raise(size.host_input_blocks,
          tokens * round_up(input_.width, tile_columns) / InputBlock::columns);
    raise(size.host_result_floats, tokens * choice_.used * input_.width);
  }
}

void Experts::lower(const Lowering& lowering) const {
  if (takes_tokens_ && (lowering.rows == 1 || lowering.shape.decodes)) {
    lower_fetch(lowering, decode_, max_decode_rows);
    lower_token_gates(lowering, decode_);
    lower_token_sums(lowering, decode_);
  } else if (shares_with_cpu_ && lowering.rows <= short_prompt_) {
    // The CPU's results are wanted last, and the gates read the residual before anything is added.
    lower_fetch(lowering, prompt_, few_prompt_rows);
    Launch combine = lower_sorted(lowering);
    lower_token_gates(lowering, prompt_);
    lowering.add(std::move(combine));
    lower_token_sums(lowering, prompt_);
  } else {
    lower_fetch(lowering, prompt_, 0);
    lowering.add(lower_sorted(lowering));
    if (prefetches(lowering.rows, lowering.on_outputs)) {
      lowering.add([](const Context& context) { context.prefetcher->release(context.stream); });
    }
  }
}

void Experts::lower_fetch(const Lowering& lowering, const TokenPath& path, int few_rows) const {
  if (!cache_) {
    return;
  }
  const Settings& settings = lowering.settings;
  ExpertTally& tally = *lowering.workspace.expert_tally;
  Fetch fetch{
      .pool = cache_->pool(),
      .choice = choice_,
      .tokens = lowering.rows,
      .few_rows = few_rows,
      .forced_percent = settings.forced_misses,
      .counts = lowering.shape.decodes || lowering.rows == 1 ? &tally.decode : &tally.prompts};
  if (shares_with_cpu_) {
    fetch.delegation = {settings.cpu_share.value(), lowering.workspace.postbox, &path.hosted,
                        input_, path.input_threads};
  }
  lowering.add(
      [fetch, prefetched = prefetches(lowering.rows, lowering.on_outputs)](const Context& context) {
        Fetch own = fetch;
        own.prefetched = prefetched ? context.prefetcher->acquire(context.stream) : ExpertSet{};
        fetch_experts(context.stream, context.settings.hardware, own);
      });
}

ExpertChoice Experts::token_choice(const Workspace& workspace) const {
  ExpertChoice choice = choice_;
  choice.route = cache_ ? cache_->pool().route : choice.route;
  if (shares_with_cpu_) {
    const Postbox& postbox = workspace.postbox;
    choice.host = {postbox.mailbox.results, &postbox.mailbox.header->answered, postbox.counts};
  }
  return choice;
}

void Experts::lower_token_gates(const Lowering& lowering, const TokenPath& path) const {
  Product up = up_;
  up.output = hidden_rows(lowering, path);
  up.output_width = padded_hidden();
  if (path.beside_sorted && padded_hidden() != hidden_width()) {
    const std::span rows(up.output,
                         static_cast<std::size_t>(lowering.rows) * choice_.used * padded_hidden());
    lowering.add(
        [=](const Context& context) { context.stream.fill(std::as_writable_bytes(rows), 0); });
  }
  lowering.add([this, &path, up, choice = token_choice(lowering.workspace),
                tokens = lowering.rows](const Context& context) {
    multiply_vector(context.stream, path.hardware, path.tuning, input_, up, {}, {}, choice, tokens);
  });
}

void Experts::lower_token_sums(const Lowering& lowering, const TokenPath& path) const {
  Product down = down_;
  ExpertChoice choice = token_choice(lowering.workspace);
  if (path.beside_sorted) {
    down.epilogue = Epilogue::add;
    choice.shared = nullptr;
  }
  lowering.add([&path, input = Input{hidden_rows(lowering, path), choice_.used * padded_hidden()},
                down, choice, tokens = lowering.rows,
                lookahead = lowering.lookahead](const Context& context) {
    multiply_vector(context.stream, path.hardware, path.tuning, input, down, lookahead, {}, choice,
                    tokens);
  });
}

Launch Experts::lower_sorted(const Lowering& lowering) const {
  const Workspace& workspace = lowering.workspace;
  const int tokens = lowering.rows;
  const int pairs = tokens * choice_.used;
  const int rows = ExpertOrder::most_rows(pairs, experts_);
  const ExpertOrder order = lay_out_order(workspace.order, pairs, experts_);
  const Tiling tiling = choose_expert_tiling(lowering.settings, up_, down_,
                                             lowering.rows_to_tile() * choice_.used, experts_);
  lowering.add([=, this](const Context& context) {
    sort_by_expert(context.stream, choice_, tokens, experts_, tiling.shape.tokens, order,
                   cache_ ? cache_->pool().found : nullptr);
  });

  const Operand operand{workspace.operand,
                        workspace.token_scales,
                        rows,
                        {order.blocks, order.block_count,
                         ExpertOrder::most_blocks(pairs, experts_, tiling.shape.tokens)}};
  const auto multiply = [&](const Input& input, Product whole) {
    whole.experts = order.row_experts;
    for_each_launch(lowering, whole, rows, [&](const Product& product) {
      lowering.add([=](const Context& context) {
        if (product.parts[0].matrix.quantized()) {
          prepare_operand(context.stream, input, {}, tiling.layout, operand);
          multiply_tiled(context.stream, context.settings.hardware, tiling, operand, product);
        } else {
          multiply_floats(context.stream, input, rows, product);
        }
      });
    });
  };

  Input gathered = input_;
  gathered.sources = order.row_tokens;
  Product up = up_;
  up.output = workspace.sorted;
  up.output_width = hidden_width();
  multiply(gathered, up);
  // Once they are an operand, the hidden rows can be overwritten.
  Product down = down_;
  down.epilogue = Epilogue::store;
  down.output = down.parts[0].matrix.quantized() ? workspace.sorted : workspace.raw;
  multiply({workspace.sorted, hidden_width()}, down);
  return [=, this, results = down.output](const Context& context) {
    combine_experts(context.stream, choice_, tokens, order.places, results, down_);
  };
}

}  // namespace kamerton::cuda
