#include "program/program.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace kamerton {

namespace {

/// Checks one op against the program around it.
class OpChecker {
 public:
  OpChecker(const Program& program, int index)
      : program_(program), index_(index), on_outputs_(program.runs_on_outputs(index)) {}

  void check() const {
    const Op& op = program_.ops[index_];
    const OpTraits traits = traits_of(op);
    for (const auto& ids : {traits.reads, traits.writes}) {
      for (const ActivationId id : ids) {
        require(id >= 0 && std::cmp_less(id, program_.activations.size()), "unknown activation");
        require(on_outputs_ || !program_.activations[id].outputs_only,
                "an activation of output rows is used before KeepOutputs");
      }
    }
    const int dimensions = traits.tensor_use == TensorUse::experts ? 3 : 2;
    for (const Tensor* tensor : traits.tensors) {
      expect(tensor->name + "'s number of dimensions", std::ssize(tensor->shape), dimensions);
      require(tensor->elements() > 0, "weights must not be empty");
      expect(tensor->name + "'s size in bytes", std::ssize(tensor->bytes),
             static_cast<std::int64_t>(tensor->size_bytes() +
                                       tensor->gap * (tensor->shape.back() - 1)));
      require(tensor->gap == 0 ||
                  (dimensions == 3 && tensor->shape[1] % Tensor::rows_between_gaps == 0),
              "gaps must lie between experts of whole panels");
    }
    std::visit(*this, op);
  }

  void operator()(const EmbedOp& op) const {
    require(!on_outputs_, "it must precede KeepOutputs");
    expect(op.table.name + "'s row length", op.table.columns(), width(op.output));
    if (op.positions) {
      expect(op.positions->name + "'s row length", op.positions->columns(), width(op.output));
    }
    check_optional("the bias length", op.bias, width(op.output));
    for (const LowRankTerm& term : op.terms) {
      check_term(term, {term.rank(), op.table.rows()}, width(op.output));
    }
  }

  void operator()(const UnfoldOp& op) const {
    check_mixer(op.input, op.output);
    require(std::min(op.before, op.after) >= 0 && std::max(op.before, op.after) <= width(op.input),
            "it must take from none to all of a neighbouring row");
    expect("the output width", width(op.output),
           std::int64_t{op.before} + width(op.input) + op.after);
  }

  void operator()(const LinearOp& op) const {
    const auto count = std::ssize(op.projections);
    require(count >= 1 && count <= LinearOp::max_projections, "too few or too many projections");
    require(op.input != op.output, "its input and output must differ");
    check_norm(op.norm, width(op.input));
    std::int64_t rows = 0;
    for (const auto& [weights, bias, terms] : op.projections) {
      expect(weights.name + "'s row length", weights.columns(), width(op.input));
      check_optional(weights.name + "'s bias length", bias, weights.rows());
      if (op.epilogue != Epilogue::store) {
        expect(weights.name + "'s row count", weights.rows(), width(op.output));
      }
      for (const LowRankTerm& term : terms) {
        check_term(term, {weights.columns(), term.rank()}, weights.rows());
      }
      rows += weights.rows();
    }
    if (op.epilogue == Epilogue::store) {
      expect("the projections' row count", rows, width(op.output));
    } else {
      expect("the projection count", count, op.epilogue == Epilogue::gate ? 2 : 1);
    }
    if (op.factors) {
      const auto [id, first] = *op.factors;
      require(op.epilogue == Epilogue::activate && id != op.output,
              "factors need a nonlinearity, and an activation of their own");
      require(first >= 0 && first + rows <= width(id), "its factors lie outside their activation");
    }
  }

  void operator()(const AttentionOp& op) const {
    const Heads& heads = op.heads;
    check_shared_cache(op);
    require(heads.kv > 0 && heads.queries >= 0 && heads.queries % heads.kv == 0,
            "the KV head count must divide the head count");
    require(op.window() >= 0 && op.reach() >= 0, "the window must not be negative");
    require(2 * std::ssize(heads.rope.frequencies) <= heads.width, "RoPE is wider than a head");
    check_norm(heads.query_norm, heads.width);
    check_norm(heads.key_norm, heads.width);
    check_optional("the number of sinks", heads.sinks, heads.queries);
    require(heads.growth.period > 0, "the queries' growth needs a period");
    require(!heads.gated || !heads.head_gates, "it has two kinds of gates");
    require(op.cache.shared || (op.stores_keys() && !op.stores_only()), "it needs a shared cache");
    require(
        !op.cross() || (!heads.query_norm && !heads.key_norm && heads.rope.frequencies.empty() &&
                        heads.growth.rate == 0 && !heads.gated && !heads.head_gates),
        "a memory needs heads with no norms, RoPE or gates");
    require(!op.cache.borrowed || std::holds_alternative<CausalMask>(op.mask),
            "a borrowed cache needs a causal mask");
    expect("the input width", width(op.input), op.input_width());
    if (op.stores_only()) {
      require(!on_outputs_, "it must precede KeepOutputs");
      require(std::holds_alternative<CausalMask>(op.mask),
              "it has no queries, so its mask can only give the cache's window");
    } else {
      check_mixer(op.input, op.output);
      expect("the output width", width(op.output), std::int64_t{heads.queries} * heads.width);
    }
  }

  void operator()(const NormOp& op) const {
    require(!op.accumulates || op.input != op.output, "its input and output must differ");
    expect("the output width", width(op.output), width(op.input));
    require(op.stretches > 0 && width(op.input) % op.stretches == 0,
            "its stretches must divide the input");
    check_norm(op.norm, width(op.input) / op.stretches);
    check_optional("the bias length", op.bias, op.length());
  }

  void operator()(const RouteOp& op) const {
    require(op.input != op.output, "its input and output must differ");
    require(op.router.format == WeightFormat::f32, "the router must be F32");
    require(op.used >= 1 && op.used <= op.router.rows(),
            "it must use from one to all of the experts");
    check_norm(op.norm, width(op.input));
    expect(op.router.name + "'s row length", op.router.columns(), width(op.input));
    check_optional("the bias length", op.bias, op.router.rows());
    check_optional("the number of experts' scales", op.expert_scales, op.router.rows());
    check_optional("the choice bias's length", op.choice_bias, op.router.rows());
    check_optional("the shared gate's length", op.shared_gate, width(op.input));
    expect("the output width", width(op.output), 2 * op.used + 1);
  }

  void operator()(const ExpertsOp& op) const {
    require(op.route != op.residual && op.shared != op.residual && op.shared != op.route,
            "its activations must differ");
    check_norm(op.norm, width(op.residual));
    const std::int64_t hidden = op.gate.shape[1];
    const std::int64_t experts = op.gate.shape[2];
    for (const Tensor* tensor : {&op.gate, &op.up, &op.down}) {
      const bool down = tensor == &op.down;
      expect(tensor->name + "'s row length", tensor->shape[0], down ? hidden : width(op.residual));
      expect(tensor->name + "'s row count", tensor->shape[1], down ? width(op.residual) : hidden);
      expect(tensor->name + "'s expert count", tensor->shape[2], experts);
    }
    check_optional("the gate's bias length", op.gate_bias, op.gate.rows());
    check_optional("the up projection's bias length", op.up_bias, op.up.rows());
    check_optional("the down projection's bias length", op.down_bias, op.down.rows());
    require(!op.clamped || op.clamped->limit > 0, "its limit must be positive");
    if (op.output) {
      require(op.output != op.residual && op.output != op.route && op.output != op.shared,
              "its activations must differ");
      expect("the output width", width(*op.output), width(op.residual));
    }
    const int used = width(op.route) / 2;
    require(width(op.route) % 2 == 1 && used >= 1 && used <= experts,
            "the route does not have a Route op's width");
    if (const RouteOp* route = last_route(op.route)) {
      expect(route->router.name + "'s row count", route->router.rows(), experts);
    }
    if (op.shared) {
      expect("the shared expert's width", width(*op.shared), width(op.residual));
    }
  }

  void operator()(const ShortConvOp& op) const {
    check_mixer(op.input, op.output);
    expect("the input width", width(op.input), std::int64_t{3} * width(op.output));
    check_conv(op.conv, width(op.output));
    require(!op.centered || op.conv.taps % 2 == 1, "an even number of taps has no centre");
  }

  void operator()(const BlockConvOp& op) const {
    const int channels = width(op.input);
    check_mixer(op.input, op.output);
    check_mixer(op.corrections, op.output);
    expect("the output width", width(op.output), channels);
    require(op.taps > 0, "it needs a tap");
    expect("the convolution's length", std::ssize(op.weights), std::int64_t{channels} * op.taps);
    require(op.group_width > 0 && channels % op.group_width == 0,
            "its groups must divide the channels");
    const std::int64_t corrections = std::int64_t{op.taps} * (channels / op.group_width);
    require(op.first_correction >= 0 && op.first_correction + corrections <= width(op.corrections),
            "its corrections lie outside their activation");
  }

  void operator()(const DeltaNetOp& op) const {
    check_mixer(op.input, op.output);
    require(op.key_heads > 0 && op.value_heads > 0 && op.value_heads % op.key_heads == 0,
            "the key head count must divide the value head count");
    require(op.key_width > 0 && op.value_width > 0, "heads must not be empty");
    const std::int64_t keys = std::int64_t{op.key_heads} * op.key_width;
    const std::int64_t values = std::int64_t{op.value_heads} * op.value_width;
    expect("the output width", width(op.output), values);
    expect("the input width", width(op.input), 2 * (keys + values + op.value_heads));
    check_conv(op.conv, 2 * keys + values);
    expect("the decay rates' length", std::ssize(op.decay_rate), op.value_heads);
    expect("the time bias's length", std::ssize(op.time_bias), op.value_heads);
    require(std::ranges::all_of(op.decay_rate, [](float rate) { return rate <= 0; }),
            "decay rates must be negative");
    check_norm(op.output_norm, op.value_width);
  }

  void operator()(const CarryOp& op) const {
    require(!on_outputs_, "it must precede KeepOutputs");
    expect("the output width", width(op.output), op.width);
    if (op.input) {
      check_mixer(*op.input, op.output);
      expect("the input width", width(*op.input), op.width);
    }
    for (const Op& earlier : program_.slice({0, index_})) {
      if (const auto* other = std::get_if<CarryOp>(&earlier)) {
        expect("the width of the state that it shares", other->width, op.width);
      }
    }
  }

  void operator()(const KeepOutputsOp& op) const {
    require(!on_outputs_, "an entry point has at most one");
    for (const ActivationId id : op.activations) {
      require(std::ranges::count(op.activations, id) == 1, "an activation is listed twice");
    }
    for (const ActivationId id : program_.live_at(index_ + 1)) {
      require(std::ranges::count(op.activations, id) == 1, "a live activation is not listed");
    }
  }

  void operator()(const SelectOp& /*op*/) const {
    const auto ends_here = [&](const EntryPoint& entry) { return entry.ops.end == index_ + 1; };
    require(on_outputs_ && (index_ + 1 == program_.all().end ||
                            std::ranges::any_of(program_.entry_points, ends_here)),
            "it must be the last op of an entry point, and follow KeepOutputs");
  }

 private:
  [[nodiscard]] int width(ActivationId id) const { return program_.activations[id].width; }

  void require(bool condition, std::string_view problem) const {
    if (!condition) {
      throw ArgumentError("op {} ({}): {}", index_, traits_of(program_.ops[index_]).name, problem);
    }
  }

  void expect(std::string_view what, std::int64_t actual, std::int64_t expected) const {
    if (actual != expected) {
      require(false, fmt::format("{} is {}, but must be {}", what, actual, expected));
    }
  }

  void check_norm(const std::optional<RmsNorm>& norm, int length) const {
    if (norm) {
      expect("the norm's length", std::ssize(norm->weight), length);
    }
  }

  void check_optional(std::string_view what, const std::vector<float>& values,
                      std::int64_t length) const {
    if (!values.empty()) {
      expect(what, std::ssize(values), length);
    }
  }

  void check_term(const LowRankTerm& term, const std::vector<std::int64_t>& down_shape,
                  std::int64_t outputs) const {
    require(term.adapter >= 0 && term.rank() > 0, "a term needs an adapter and a rank");
    require(term.down.format == term.up.format && !format_info(term.up.format).quantized,
            "a term's tensors must be floats of one format");
    require(term.down.shape == down_shape, "a term does not fit its matrix's input");
    expect(term.up.name + "'s row count", term.up.rows(), outputs);
    for (const Tensor* tensor : {&term.down, &term.up}) {
      require(tensor->bytes.size() == tensor->size_bytes(), "a term's size does not fit its shape");
    }
  }

  void check_mixer(ActivationId input, ActivationId output) const {
    require(!on_outputs_, "it must precede KeepOutputs");
    require(input != output, "its input and output must differ");
  }

  void check_shared_cache(const AttentionOp& op) const {
    const std::optional<KvShape> own = traits_of(program_.ops[index_]).kv;
    for (const Op& earlier : program_.slice({0, op.cache.shared ? index_ : 0})) {
      const std::optional<KvShape> other = traits_of(earlier).kv;
      require(!other || other->shared != op.cache.shared || other == own,
              "it shares the cache of an op with other heads or another window");
    }
  }

  void check_conv(const ChannelConv& conv, std::int64_t channels) const {
    require(conv.taps >= 2 && conv.taps <= ChannelConv::max_taps, "too few or too many taps");
    expect("the convolution's length", std::ssize(conv.weights), channels * conv.taps);
  }

  /// The latest Route op before this one that writes `id`, or null.
  [[nodiscard]] const RouteOp* last_route(ActivationId id) const {
    for (int index = index_ - 1; index >= 0; --index) {
      const auto* route = std::get_if<RouteOp>(&program_.ops[index]);
      if (route != nullptr && route->output == id) {
        return route;
      }
    }
    return nullptr;
  }

  const Program& program_;
  int index_;
  bool on_outputs_;
};

}  // namespace

std::span<const Op> Program::slice(OpRange range) const {
  KAMERTON_ASSERT(0 <= range.begin && range.begin <= range.end && range.end <= all().end);
  return std::span(ops).subspan(range.begin, range.end - range.begin);
}

const EntryPoint* Program::find(EntryPoint::Yield yield) const {
  const auto found = std::ranges::find(entry_points, yield, &EntryPoint::yield);
  return found != entry_points.end() ? &*found : nullptr;
}

bool Program::runs_on_outputs(int index) const {
  for (const Op& op : std::views::reverse(slice({0, index}))) {
    if (std::holds_alternative<KeepOutputsOp>(op) || std::holds_alternative<SelectOp>(op)) {
      return std::holds_alternative<KeepOutputsOp>(op);
    }
  }
  return false;
}

std::vector<ActivationId> Program::inputs_of(OpRange range) const {
  std::vector<ActivationId> live;
  for (const Op& op : std::views::reverse(slice(range))) {
    const OpTraits traits = traits_of(op);
    for (const ActivationId id : traits.writes) {
      std::erase(live, id);
    }
    for (const ActivationId id : traits.reads) {
      std::erase(live, id);
      live.push_back(id);
    }
  }
  std::ranges::sort(live);
  return live;
}

bool Program::needs_whole_sequences(OpRange range) const {
  return std::ranges::any_of(slice(range),
                             [](const Op& op) { return traits_of(op).whole_sequences; });
}

std::optional<std::int64_t> Program::positions(OpRange range) const {
  for (const Op& op : slice(range)) {
    if (const std::optional<std::int64_t> count = traits_of(op).positions) {
      return count;
    }
  }
  return std::nullopt;
}

int Program::adapters() const {
  int count = 0;
  for (const Op& op : ops) {
    for (const LowRankTerm* term : traits_of(op).terms) {
      count = std::max(count, term->adapter + 1);
    }
  }
  return count;
}

void Program::validate() const {
  for (int index = 0; index < all().end; ++index) {
    OpChecker(*this, index).check();
  }
}

}  // namespace kamerton
