#include "backends/cuda/passes.h"

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>
#include <utility>

#include "backends/cuda/attention.h"
#include "backends/cuda/mixers.h"
#include "base/overloaded.h"

namespace kamerton::cuda {
namespace {

/// The pass that lies `skipped` before the last, if it is of that kind.
template <typename Kind>
const Kind* last_pass(std::span<const Pass> passes, std::size_t skipped = 0) {
  return passes.size() > skipped ? std::get_if<Kind>(&passes[passes.size() - 1 - skipped])
                                 : nullptr;
}

/// A split product that only adds to the operand's input is summed as that is read.
void absorb_addends(std::vector<Pass>& earlier, PrepareOperand& prepare) {
  const auto* sums = last_pass<FinishSums>(earlier);
  if (sums != nullptr && sums->token_scales == nullptr && sums->product.epilogue == Epilogue::add &&
      sums->product.output == prepare.input.rows && sums->product.parts[0].bias == nullptr) {
    prepare.addends = sums->raw;
    earlier.pop_back();
  }
}

/// Between two of cuBLAS's products, one kernel does an epilogue, a norm and the conversion.
std::optional<Bridge> build_bridge(std::vector<Pass>& earlier, const PrepareOperand& prepare) {
  const Input& input = prepare.input;
  if (input.norm_weight != nullptr || !suits_bridge(input.width)) {
    return std::nullopt;
  }
  Bridge bridge{.width = input.width, .operand = prepare.operand};
  const float* source = input.rows;
  std::size_t absorbed = 0;
  if (const auto* norm = last_pass<Normalize>(earlier);
      norm != nullptr && norm->rows > 1 && !norm->layer.accumulates && norm->layer.stretches == 1 &&
      norm->layer.input != norm->layer.output && norm->layer.output == source) {
    bridge.norm = norm->layer;
    bridge.stores_norm = !prepare.spent_input;
    source = norm->layer.input;
    ++absorbed;
  }
  if (const auto* sums = last_pass<FinishSums>(earlier, absorbed);
      sums != nullptr && sums->token_scales != nullptr && sums->product.output == source &&
      sums->product.factors == nullptr && !sums->product.gated() &&
      sums->product.epilogue != Epilogue::store) {
    bridge.raw = sums->raw;
    bridge.product = sums->product;
    bridge.stores_product = absorbed > 0 || !prepare.spent_input;
    ++absorbed;
  }
  earlier.resize(earlier.size() - absorbed);
  return absorbed > 0 ? std::optional(bridge) : std::nullopt;
}

/// The kernel that prepares a prompt's heads can scale them and add their biases too.
void absorb_projection(std::vector<Pass>& earlier, const BatchShape& shape, Attend& attend) {
  const AttentionLayer& layer = attend.op->layer();
  const int first_role = layer.heads == 0 ? key_role : query_role;
  const int last_role = layer.stores_keys() ? value_role : query_role;
  const auto* sums = last_pass<FinishSums>(earlier);
  if (sums == nullptr || sums->raw.values != layer.input || sums->token_scales == nullptr ||
      sums->product.epilogue != Epilogue::store || layer.gated || layer.head_gates ||
      layer.indexed() || shape.has_single_rows) {
    return;
  }
  // A matrix may hold the rows of several roles.
  UnfinishedInput input{.token_scales = sums->token_scales};
  int taken = 0;
  for (int role = first_role, index = 0; role <= last_role; ++role) {
    const Part& part = sums->product.parts[index];
    input.biases[role] = part.bias != nullptr ? part.bias + taken : nullptr;
    taken += (role == query_role ? layer.heads : layer.kv_heads) * layer.head_width;
    if (taken > part.matrix.rows) {
      return;
    }
    if (taken == part.matrix.rows) {
      taken = 0;
      ++index;
    }
  }
  attend.unfinished = input;
  earlier.pop_back();
}

/// In decode, a scan convolves its inputs as it reads them.
void absorb_convolution(std::vector<Pass>& earlier, const BatchShape& shape, ScanRows& scan) {
  const auto* convolve = last_pass<Convolve>(earlier);
  if (convolve != nullptr && shape.decodes && scan.op->can_absorb(*convolve->op)) {
    scan.neighbours.conv = convolve->op->layer();
    scan.link = convolve->link;
    earlier.pop_back();
  }
}

/// A Mix op adds up what a later Spread op's shares come from. Returns whether one does.
bool join_mix(std::span<Pass> earlier, const MixRows& sums) {
  if (sums.layer.output != nullptr || !sums.mix) {
    return false;
  }
  const auto latest_first = std::views::reverse(earlier);
  const auto host = std::ranges::find_if(latest_first, [&](const Pass& pass) {
    const auto* mix = std::get_if<MixRows>(&pass);
    return mix != nullptr && mix->mix == sums.mix;
  });
  if (host != latest_first.end()) {
    MixLayer& layer = std::get<MixRows>(*host).layer;
    layer.weights = sums.layer.weights;
    layer.parts = sums.layer.parts;
  }
  return host != latest_first.end();
}

/// Where a pass keeps that norm of its output, or null if it cannot run it.
FusedNorm* place_for(Pass& host, const Normalize& norm) {
  const NormLayer& layer = norm.layer;
  if (auto* spread = std::get_if<SpreadRows>(&host)) {
    const bool fits =
        layer.input == spread->layer.output && layer.stretches == spread->layer.streams;
    return fits ? &spread->layer.norm : nullptr;
  }
  auto* scan = std::get_if<ScanRows>(&host);
  const bool fits = scan != nullptr && scan->neighbours.conv.channels > 0 && norm.rows == 1 &&
                    scan->op->can_absorb(layer);
  return fits ? &scan->neighbours.norm : nullptr;
}

/// A Spread or a Scan op normalises what it has written. Returns whether one does.
bool join_writer(std::span<Pass> earlier, const Normalize& norm) {
  FusedNorm* place = earlier.empty() ? nullptr : place_for(earlier.back(), norm);
  if (place == nullptr || place->width > 0 || norm.layer.width > max_fused_norm_width ||
      norm.layer.accumulates) {
    return false;
  }
  *place = norm.layer;
  return true;
}

/// A shared expert's two products carry the Route op that follows them. Returns whether they do.
bool board(std::span<Pass> earlier, const Routing& routing) {
  if (earlier.size() < 2) {
    return false;
  }
  const Router& router = routing.router;
  const std::array hosts{std::get_if<MultiplyRows>(&earlier[earlier.size() - 2]),
                         std::get_if<MultiplyRows>(&earlier.back())};
  const auto independent = [&](const MultiplyRows* host) {
    return host != nullptr && host->rider.job == Rider::Job::none &&
           host->tokens == routing.tokens && host->product.output != router.input.rows &&
           host->product.output != router.output && host->product.output != routing.logits &&
           host->input.rows != router.output;
  };
  if (!std::ranges::all_of(hosts, independent)) {
    return false;
  }
  hosts[0]->rider = {Rider::Job::logits, routing};
  hosts[1]->rider = {Rider::Job::choice, routing};
  return true;
}

/// Returns whether earlier passes take over all of this one's work.
bool join_earlier(std::span<Pass> earlier, const Pass& pass) {
  return std::visit(Overloaded{[&](const Routing& routing) { return board(earlier, routing); },
                               [&](const MixRows& sums) { return join_mix(earlier, sums); },
                               [&](const Normalize& norm) { return join_writer(earlier, norm); },
                               [](const auto& /*other*/) { return false; }},
                    pass);
}

void multiply_rows(const Context& context, const MultiplyRows& pass) {
  const auto& [input, product, tokens, lookahead, rider] = pass;
  const Settings& settings = context.settings;
  const Workspace& workspace = context.workspace;
  if (tokens == 1) {
    multiply_vector(context.stream, settings.hardware, settings.matvec, input, product, lookahead,
                    rider);
  } else {
    multiply_few_rows(context.stream, settings.hardware, settings.matvec, input,
                      {workspace.operand, workspace.token_scales, tokens}, workspace.splits,
                      product, lookahead, rider);
  }
}

}  // namespace

std::vector<Pass> fuse(std::vector<Pass> passes, const BatchShape& shape) {
  std::vector<Pass> fused;
  fused.reserve(passes.size());
  for (Pass& pass : passes) {
    if (join_earlier(fused, pass)) {
      continue;
    }
    if (auto* attend = std::get_if<Attend>(&pass)) {
      absorb_projection(fused, shape, *attend);
    } else if (auto* scan = std::get_if<ScanRows>(&pass)) {
      absorb_convolution(fused, shape, *scan);
    } else if (auto* prepare = std::get_if<PrepareOperand>(&pass)) {
      if (prepare->layout != OperandLayout::plain) {
        absorb_addends(fused, *prepare);
      } else if (const std::optional<Bridge> bridge = build_bridge(fused, *prepare)) {
        pass = *bridge;
      }
    }
    fused.push_back(std::move(pass));
  }
  return fused;
}

void launch(std::span<const Pass> passes, const Context& context) {
  Stream& stream = context.stream;
  const Overloaded launch_one{
      [&](const Launch& own) { own(context); },
      [&](const FinishSums& sums) {
        finish_products(stream, sums.raw, sums.token_scales, sums.tokens, sums.product);
      },
      [&](const Normalize& norm) { normalize_rows(stream, norm.layer, norm.rows, norm.link); },
      [&](const PrepareOperand& prepare) {
        prepare_operand(stream, prepare.input, prepare.addends, prepare.layout, prepare.operand);
      },
      [&](const Attend& attend) {
        attend.op->enqueue(context, attend.unfinished, attend.lookahead);
      },
      [&](const Convolve& convolve) { convolve.op->enqueue(context, convolve.link); },
      [&](const ScanRows& scan) { scan.op->enqueue(context, scan); },
      [&](const MixRows& mix) { mix_rows(stream, mix.layer, mix.rows, mix.link); },
      [&](const SpreadRows& spread) {
        spread_rows(stream, spread.layer, spread.rows, spread.link);
      },
      [&](const MultiplyRows& rows) { multiply_rows(context, rows); },
      [&](const Routing& routing) {
        route(stream, context.settings.hardware, context.settings.overlap, routing);
      },
      [&](const Bridge& bridge) { cross_bridge(stream, bridge); },
  };
  for (const Pass& pass : passes) {
    std::visit(launch_one, pass);
  }
}

}  // namespace kamerton::cuda
