#include "program/program.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/overloaded.h"

namespace kamerton {
namespace {

struct Access {
  std::vector<ActivationId> reads;
  std::vector<ActivationId> writes;
};

Access access_of(const Op& op) {
  return std::visit(Overloaded{
                        [](const EmbedOp& embed) -> Access {
                          return {{}, {embed.output}};
                        },
                        [](const LinearOp& linear) -> Access {
                          if (linear.epilogue == Epilogue::add) {
                            return {{linear.input, linear.output}, {linear.output}};
                          }
                          return {{linear.input}, {linear.output}};
                        },
                        [](const AttentionOp& attention) -> Access {
                          return {{attention.input}, {attention.output}};
                        },
                        [](const KeepOutputsOp& keep) -> Access {
                          return {keep.activations, keep.activations};
                        },
                        [](const SelectOp& select) -> Access {
                          return {{select.logits}, {}};
                        },
                    },
                    op);
}

/// Checks one op against the program around it.
class OpChecker {
 public:
  OpChecker(const Program& program, int index)
      : program_(program), index_(index), on_outputs_(program.runs_on_outputs(index)) {}

  void check() const {
    const Op& op = program_.ops[index_];
    const Access access = access_of(op);
    for (const auto& ids : {access.reads, access.writes}) {
      for (const ActivationId id : ids) {
        require(id >= 0 && std::cmp_less(id, program_.activations.size()), "unknown activation");
        require(on_outputs_ || !program_.activations[id].outputs_only,
                "an activation of output rows is used before KeepOutputs");
      }
    }
    for (const Tensor* tensor : tensors_of(op)) {
      require(tensor->shape.size() == 2 && tensor->elements() > 0, "weights must be a matrix");
      expect(tensor->name + "'s size in bytes", std::ssize(tensor->bytes),
             static_cast<std::int64_t>(packed_bytes(tensor->format, tensor->elements())));
    }
    std::visit(*this, op);
  }

  void operator()(const EmbedOp& op) const {
    require(!on_outputs_, "it must precede KeepOutputs");
    expect(op.table.name + "'s row length", op.table.columns(), width(op.output));
  }

  void operator()(const LinearOp& op) const {
    const auto count = std::ssize(op.projections);
    require(count >= 1 && count <= LinearOp::max_projections, "too few or too many projections");
    require(op.input != op.output, "its input and output must differ");
    check_norm(op.norm, width(op.input));
    std::int64_t rows = 0;
    for (const auto& [weights, bias] : op.projections) {
      expect(weights.name + "'s row length", weights.columns(), width(op.input));
      if (!bias.empty()) {
        expect(weights.name + "'s bias length", std::ssize(bias), weights.rows());
      }
      if (op.epilogue != Epilogue::store) {
        expect(weights.name + "'s row count", weights.rows(), width(op.output));
      }
      rows += weights.rows();
    }
    if (op.epilogue == Epilogue::store) {
      expect("the projections' row count", rows, width(op.output));
    } else {
      expect("the projection count", count, op.epilogue == Epilogue::gate ? 2 : 1);
    }
  }

  void operator()(const AttentionOp& op) const {
    require(!on_outputs_, "it must precede KeepOutputs");
    require(op.input != op.output, "its input and output must differ");
    require(op.heads > 0 && op.kv_heads > 0 && op.heads % op.kv_heads == 0,
            "the KV head count must divide the head count");
    require(2 * std::ssize(op.rope.frequencies) <= op.head_width, "RoPE is wider than a head");
    const std::int64_t head_width = op.head_width;
    expect("the input width", width(op.input), (op.heads + 2 * op.kv_heads) * head_width);
    expect("the output width", width(op.output), op.heads * head_width);
    check_norm(op.query_norm, op.head_width);
    check_norm(op.key_norm, op.head_width);
  }

  void operator()(const KeepOutputsOp& op) const {
    require(!on_outputs_, "a program has at most one");
    for (const ActivationId id : op.activations) {
      require(std::ranges::count(op.activations, id) == 1, "an activation is listed twice");
    }
    for (const ActivationId id : program_.live_at(index_ + 1)) {
      require(std::ranges::count(op.activations, id) == 1, "a live activation is not listed");
    }
  }

  void operator()(const SelectOp& /*op*/) const {
    require(on_outputs_ && index_ + 1 == program_.all().end,
            "it must be the last op, and follow KeepOutputs");
  }

 private:
  [[nodiscard]] int width(ActivationId id) const { return program_.activations[id].width; }

  void require(bool condition, std::string_view problem) const {
    if (!condition) {
      throw ArgumentError("op {} ({}): {}", index_, op_name(program_.ops[index_]), problem);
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

  const Program& program_;
  int index_;
  bool on_outputs_;
};

}  // namespace

std::span<const Op> Program::slice(OpRange range) const {
  KAMERTON_ASSERT(0 <= range.begin && range.begin <= range.end && range.end <= all().end);
  return std::span(ops).subspan(range.begin, range.end - range.begin);
}

bool Program::runs_on_outputs(int index) const {
  return std::ranges::any_of(
      slice({0, index}), [](const Op& op) { return std::holds_alternative<KeepOutputsOp>(op); });
}

std::vector<ActivationId> Program::live_at(int index) const {
  std::vector<ActivationId> live;
  for (int later = all().end - 1; later >= index; --later) {
    const Access access = access_of(ops[later]);
    for (const ActivationId id : access.writes) {
      std::erase(live, id);
    }
    for (const ActivationId id : access.reads) {
      std::erase(live, id);
      live.push_back(id);
    }
  }
  std::ranges::sort(live);
  return live;
}

void Program::validate() const {
  for (int index = 0; index < all().end; ++index) {
    OpChecker(*this, index).check();
  }
}

std::string_view op_name(const Op& op) {
  return std::visit([]<typename Kind>(const Kind&) { return Kind::name; }, op);
}

std::vector<const Tensor*> tensors_of(const Op& op) {
  std::vector<const Tensor*> tensors;
  if (const auto* embed = std::get_if<EmbedOp>(&op)) {
    tensors.push_back(&embed->table);
  } else if (const auto* linear = std::get_if<LinearOp>(&op)) {
    for (const Projection& projection : linear->projections) {
      tensors.push_back(&projection.weights);
    }
  }
  return tensors;
}

}  // namespace kamerton
