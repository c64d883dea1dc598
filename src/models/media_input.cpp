#include "models/media_input.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "models/model.h"
#include "models/program_builder.h"

namespace kamerton {
namespace {

constexpr ActivationId stream = ProgramBuilder::residual;

/// Puts each op before the one that has its index. It joins the layer and the entry point of the op
/// that it follows.
void insert_ops(Program& program, std::map<int, Op> added) {
  for (auto& next : std::views::reverse(added)) {
    const int index = next.first;
    program.ops.insert(program.ops.begin() + index, std::move(next.second));
    const auto shift = [&](OpRange& range) {
      range.begin += range.begin >= index ? 1 : 0;
      range.end += range.end >= index ? 1 : 0;
    };
    std::ranges::for_each(program.layers, shift);
    std::ranges::for_each(program.entry_points, shift, &EntryPoint::ops);
  }
}

void see_media_both_ways(Model& model, MediaUse::BothWays which) {
  for (const OpRange layer : model.program.layers) {
    for (int index = layer.begin; index < layer.end; ++index) {
      auto* attention = std::get_if<AttentionOp>(&model.program.ops[index]);
      auto* mask = attention != nullptr ? std::get_if<CausalMask>(&attention->mask) : nullptr;
      if (mask != nullptr && (which == MediaUse::BothWays::always || mask->window > 0)) {
        mask->media_both_ways = true;
      }
    }
  }
}

/// A batch gives places for one length of span: see Batch::span_shifts.
int find_index_span_tokens(const Model& model) {
  int tokens = 0;
  for (const Op& op : model.program.ops) {
    if (const auto* index = std::get_if<IndexOp>(&op)) {
      if (tokens != 0 && tokens != index->span_tokens) {
        throw UnsupportedError(
            "{}.attention.compress_ratios holds both {} and {}, and Kamerton runs such a model "
            "only on text; run it without a projector",
            model.family, tokens, index->span_tokens);
      }
      tokens = index->span_tokens;
    }
  }
  return tokens;
}

}  // namespace

void add_media_input(Model& model, const MediaUse& use) {
  Program& program = model.program;
  const int width = program.activations[stream].width;
  if (model.embeds()) {
    throw UnsupportedError("this {} model {}, and takes no projector", model.family,
                           model.purpose());
  }
  // The last layer may work on the outputs alone.
  if (use.later_layers >= std::ssize(program.layers)) {
    throw UnsupportedError("the projector adds to {} layers, which is too many for a model of {}",
                           use.later_layers, program.layers.size());
  }
  KAMERTON_ASSERT(use.width == width * (1 + use.later_layers));

  const auto source = static_cast<ActivationId>(program.activations.size());
  program.activations.push_back({"media", use.width});
  const auto embeds = std::ranges::find_if(program.ops, [](const Op& op) {
    const std::vector<ActivationId> written = traits_of(op).writes;
    return std::ranges::count(written, stream) > 0;
  });
  std::map<int, Op> splices{{static_cast<int>(embeds - program.ops.begin()) + 1,
                             SpliceOp{.source = {source}, .output = stream}}};
  for (int part = 1; part <= use.later_layers; ++part) {
    splices.emplace(
        program.layers[part - 1].end,
        SpliceOp{.source = {source, part * width}, .accumulates = true, .output = stream});
  }
  insert_ops(program, std::move(splices));
  if (use.both_ways != MediaUse::BothWays::never) {
    see_media_both_ways(model, use.both_ways);
  }
  program.entry_points.front().media = source;
  model.media = use;
  model.media->index_span_tokens = find_index_span_tokens(model);
  program.validate();
}

}  // namespace kamerton
