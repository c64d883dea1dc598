// Program::validate: what each op requires of its fields and of the program around it.

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "program/batch.h"
#include "program/program.h"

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
        require(on_outputs_ || std::holds_alternative<FoldOp>(op) ||
                    !program_.activations[id].outputs_only,
                "an activation of output rows is used before KeepOutputs");
      }
    }
    const bool stacks =
        traits.tensor_use == TensorUse::experts || traits.tensor_use == TensorUse::heads;
    const int dimensions = stacks ? 3 : 2;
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

  void operator()(const NgramOp& op) const {
    require(!on_outputs_, "it must precede KeepOutputs");
    require(op.multipliers.size() >= 2, "an n-gram needs at least two tokens");
    expect("the output width", width(op.output), std::ssize(op.heads) * op.table.columns());
    for (const auto& [n, first_row, rows] : op.heads) {
      require(n >= 1 && n <= std::ssize(op.multipliers), "a head's n-gram lacks a multiplier");
      require(first_row >= 0 && rows > 0 && rows <= op.table.rows() - first_row,
              "a head's rows lie outside the table");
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
      require(op.epilogue == Epilogue::activate && op.factors->activation != op.output,
              "factors need a nonlinearity, and an activation of their own");
      check_columns("factors", *op.factors, rows);
    }
  }

  void operator()(const AttentionOp& op) const {
    const Heads& heads = op.heads;
    check_shared_cache();
    require(heads.kv > 0 && heads.queries >= 0 && heads.queries % heads.kv == 0,
            "the KV head count must divide the head count");
    require(op.window() >= 0 && op.reach() >= 0, "the window must not be negative");
    require(2 * std::ssize(heads.rope.frequencies) <= heads.width, "RoPE is wider than a head");
    check_axes(heads.rope);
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
    require(heads.rope.offset >= 0, "RoPE's offset must not be negative");
    if (const IndexedMask* mask = op.indexed()) {
      check_span(mask->span_tokens);
      check_mixer(mask->spans, op.output);
    }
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

  void operator()(const LatentAttentionOp& op) const {
    check_shared_cache();
    require(op.rank() > 0 && op.rope_width() > 0, "it needs a latent and a rotated key");
    check_plain(op.rope);
    expect("the latents' width", width(op.latents), op.rank() + op.rope_width());
    if (op.stores_only) {
      require(!on_outputs_, "it must precede KeepOutputs");
      require(op.shared_cache.has_value(), "it needs a shared cache");
      return;
    }
    check_mixer(op.queries, op.output);
    check_mixer(op.latents, op.output);
    require(op.queries != op.latents, "its activations must differ");
    require(op.growth.period > 0, "the queries' growth needs a period");
    expect(op.key_up.name + "'s row count", op.key_up.shape[1], op.rank());
    expect(op.value_up.name + "'s row length", op.value_up.columns(), op.rank());
    expect(op.value_up.name + "'s head count", op.value_up.shape[2], op.heads());
    const std::int64_t heads = op.heads();
    expect("the queries' width", width(op.queries), heads * (op.plain_width() + op.rope_width()));
    expect("the output width", width(op.output), heads * op.value_width());
  }

  void operator()(const IndexOp& op) const {
    check_mixer(op.input, op.output);
    check_span(op.span_tokens);
    require(op.heads > 0 && op.width() > 0 && op.budget > 0, "it needs heads and a budget");
    require(2 * std::ssize(op.rope.frequencies) <= op.width(), "RoPE is wider than a head");
    require(op.rope.offset == 0, "its RoPE takes no offset");
    check_axes(op.rope);
    check_norm(op.query_norm, op.width());
    expect("the input width", width(op.input), (std::int64_t{op.heads} + 1) * op.width());
    expect("the output width", width(op.output), op.budget);
  }

  void operator()(const NormOp& op) const {
    require(!op.accumulates || op.input != op.output, "its input and output must differ");
    expect("the output width", width(op.output), width(op.input));
    require(op.stretches > 0 && width(op.input) % op.stretches == 0,
            "its stretches must divide the input");
    check_norm(op.norm, width(op.input));
    check_optional("the bias length", op.bias, width(op.input));
  }

  void operator()(const HadamardOp& op) const {
    const int length = width(op.input);
    require(op.input != op.output, "its input and output must differ");
    expect("the output width", width(op.output), length);
    require(op.block > 0 && std::has_single_bit(static_cast<unsigned>(op.block)) &&
                length % op.block == 0,
            "its block must be a power of two that divides the width");
    check_norm(op.norm, length);
    check_optional("the number of factors before it", op.before, length);
    check_optional("the number of factors after it", op.after, length);
    require(op.sources.empty() || std::ssize(op.sources) == length,
            "it needs a source for each element");
    require(
        std::ranges::all_of(op.sources, [&](int column) { return column >= 0 && column < length; }),
        "a source lies outside the input");
  }

  void operator()(const MixOp& op) const {
    require(op.output != op.input && op.output != op.gates, "its inputs and output must differ");
    expect("the input width", width(op.input), std::int64_t{op.streams} * width(op.output));
    expect("the gates' width", width(op.gates), width(op.input));
  }

  void operator()(const SpreadOp& op) const {
    expect("the output width", width(op.output), std::int64_t{op.streams} * width(op.input));
    const auto check_streams = [&](ActivationId id) {
      require(id != op.output, "its inputs and output must differ");
      expect("the width that its shares come from", width(id), width(op.output));
    };
    require(op.input != op.output, "its inputs and output must differ");
    if (const auto* learned = std::get_if<LearnedShares>(&op.shares)) {
      check_streams(learned->source);
      expect("the number of weights", std::ssize(learned->weights),
             std::int64_t{op.streams} * width(op.output));
    } else if (const auto* matched = std::get_if<MatchedShares>(&op.shares)) {
      check_streams(matched->keys);
      check_streams(matched->queries);
    }
  }

  void operator()(const RouteOp& op) const {
    require(op.input != op.output, "its input and output must differ");
    require(op.router.format == WeightFormat::f32, "the router must be F32");
    require(op.used >= 1 && op.used <= op.router.rows(),
            "it must use from one to all of the experts");
    check_groups(op);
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
    const std::int64_t hidden = op.up.shape[1];
    const std::int64_t experts = op.up.shape[2];
    for (const Tensor* tensor : traits_of(program_.ops[index_]).tensors) {
      const bool down = tensor == &op.down;
      expect(tensor->name + "'s row length", tensor->shape[0], down ? hidden : width(op.residual));
      expect(tensor->name + "'s row count", tensor->shape[1], down ? width(op.residual) : hidden);
      expect(tensor->name + "'s expert count", tensor->shape[2], experts);
    }
    check_optional("the gate's bias length", op.gate_bias, op.gated() ? op.up.rows() : 0);
    require(!op.clamped || op.gated(), "a clamped SwiGLU needs a gate");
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

  void operator()(const SiluConvOp& op) const {
    check_mixer(op.input.activation, op.output);
    check_columns("inputs", op.input, width(op.output));
    check_conv(op.conv, width(op.output));
    require(op.dilation >= 1 && op.dilation <= SiluConvOp::max_history / (op.conv.taps - 1),
            "its taps reach too far back");
    check_optional("the bias length", op.bias, width(op.output));
  }

  void operator()(const ScanOp& op) const {
    require(op.groups > 0 && op.heads > 0 && op.heads % op.groups == 0,
            "the group count must divide the head count");
    require(op.head_width > 0 && op.state_width > 0, "heads must not be empty");
    for (const ActivationId input : traits_of(program_.ops[index_]).reads) {
      check_mixer(input, op.output);
    }
    expect("the output width", width(op.output), std::int64_t{op.heads} * op.head_width);
    check_columns("values", op.values, width(op.output));
    check_columns("gates", op.gates, width(op.output));
    check_columns("steps", op.steps, op.heads);
    check_columns("selections", op.selections, std::int64_t{2} * op.groups * op.state_width);
    if (!op.decays_by_head()) {
      expect("the decay rates' length", std::ssize(op.decay_rate),
             std::int64_t{op.heads} * op.state_width);
    }
    require(std::ranges::all_of(op.decay_rate, [](float rate) { return rate <= 0; }),
            "decay rates must be negative");
    expect("the time bias's length", std::ssize(op.time_bias), op.heads);
    expect("the number of skip weights", std::ssize(op.skip), op.heads);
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

  void operator()(const SpliceOp& op) const {
    check_mixer(op.source.activation, op.output);
    check_columns("sources", op.source, width(op.output));
  }

  void operator()(const GatherOp& op) const {
    check_mixer(op.taps, op.output);
    require(width(op.taps) % 2 == 0, "each tap needs an index and a weight");
    require(op.table.format == WeightFormat::f32, "the table must be F32");
    expect(op.table.name + "'s row length", op.table.columns(), width(op.output));
  }

  void operator()(const FoldOp& op) const {
    check_mixer(op.input, op.output);
    require(op.rows > 0, "it needs rows");
    require(program_.activations[op.output].outputs_only &&
                !program_.activations[op.input].outputs_only,
            "it must take a batch's rows to its outputs' rows");
    expect("the output width", width(op.output),
           std::int64_t{width(op.input)} * (op.averages ? 1 : op.rows));
  }

  void operator()(const PointwiseOp& op) const {
    require(op.width > 0 && (!op.gate || op.width % 2 == 0), "its width cannot be used");
    check_columns("inputs", op.input, op.width);
    check_columns("outputs", op.output, op.output_width());
    require(op.input.activation != op.output.activation ||
                (op.input.first == op.output.first && !op.gate),
            "its input and output must differ, or be the same columns");
    check_optional("the number of scales", op.scales, op.width);
    check_optional("the bias length", op.bias, op.width);
    check_optional("the number of lower bounds", op.low, op.width);
    expect("the number of upper bounds", std::ssize(op.high), std::ssize(op.low));
  }

  void operator()(const SubsampleOp& op) const {
    const std::int64_t channels = op.channels();
    const std::int64_t bins = op.bins;
    require(op.input != op.output, "its input and output must differ");
    require(channels > 0 && bins > 0 && bins % SubsampleOp::factor == 0,
            "it needs channels, and bins that halve three times");
    expect("the input width", width(op.input), SubsampleOp::frames * bins + SubsampleOp::flags);
    expect("the output width", width(op.output), channels * bins / SubsampleOp::factor);
    for (const auto& [weights, bias] : op.filters) {
      expect("a filter's length", std::ssize(weights), SubsampleOp::taps * channels);
      expect("the bias length", std::ssize(bias), channels);
    }
    for (const auto& [weights, bias] : op.mixers) {
      expect("a mixer's length", std::ssize(weights), channels * channels);
      expect("the bias length", std::ssize(bias), channels);
    }
  }

  void operator()(const RelativeAttentionOp& op) const {
    const std::int64_t all = std::int64_t{op.heads} * op.width;
    require(op.heads > 0 && op.width > 0, "heads must not be empty");
    for (const ActivationId input : {op.input, op.behind, op.ahead}) {
      check_mixer(input, op.output);
      expect("an input's width", width(input), input == op.input ? 3 * all : all);
    }
    require(op.input != op.behind && op.input != op.ahead, "its activations must differ");
    expect("the output width", width(op.output), all);
    expect("the content bias's length", std::ssize(op.content_bias), all);
    expect("the distance bias's length", std::ssize(op.distance_bias), all);
  }

  void operator()(const GluConvOp& op) const {
    const std::int64_t channels = width(op.output);
    check_mixer(op.input, op.output);
    expect("the input width", width(op.input), 2 * channels);
    require(op.taps > 0 && op.taps % 2 == 1, "an even number of taps has no centre");
    expect("the convolution's length", std::ssize(op.weights), channels * op.taps);
    expect("the bias length", std::ssize(op.bias), channels);
  }

  void operator()(const KeepOutputsOp& op) const {
    require(!on_outputs_, "an entry point has at most one");
    for (const ActivationId id : op.activations) {
      require(std::ranges::count(op.activations, id) == 1, "an activation is listed twice");
    }
    for (const ActivationId id : program_.live_at(index_ + 1)) {
      require(program_.activations[id].outputs_only || std::ranges::count(op.activations, id) == 1,
              "a live activation is not listed");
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

  void check_columns(std::string_view what, Columns columns, std::int64_t count) const {
    if (columns.first < 0 || columns.first + count > width(columns.activation)) {
      require(false, fmt::format("its {} lie outside their activation", what));
    }
  }

  void check_axes(const Rope& rope) const {
    require(rope.axes.empty() || rope.axes.size() == rope.frequencies.size(),
            "RoPE needs an axis for each pair");
    require(std::ranges::all_of(rope.axes, [](int axis) { return axis < place_axes; }),
            "RoPE has an unknown axis");
  }

  void check_plain(const Rope& rope) const {
    require(rope.offset == 0 && rope.axes.empty(), "its RoPE takes no offset and no axes");
  }

  void check_span(int tokens) const {
    require(tokens > 0 && page_tokens % tokens == 0, "its spans must divide a page");
  }

  void check_groups(const RouteOp& op) const {
    const auto [count, used, summed] = op.groups;
    require(count > 0 && op.router.rows() % count == 0, "its groups must divide the experts");
    const std::int64_t size = op.router.rows() / count;
    require(used >= 1 && used <= count && used * size >= op.used,
            "the groups that it uses must hold the experts that it uses");
    require((summed == 1 || summed == 2) && (count == 1 || summed <= size),
            "a group's score must sum one or two of its experts");
  }

  void check_shared_cache() const {
    const KvShape own = traits_of(program_.ops[index_]).kv.value_or(KvShape());
    for (const Op& earlier : program_.slice({0, own.shared ? index_ : 0})) {
      const std::optional<KvShape> other = traits_of(earlier).kv;
      require(!other || other->shared != own.shared || other == own,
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

void Program::validate() const {
  for (int index = 0; index < all().end; ++index) {
    OpChecker(*this, index).check();
  }
}

}  // namespace kamerton
