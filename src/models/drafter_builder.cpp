#include "models/drafter_builder.h"

#include <algorithm>
#include <utility>

namespace kamerton {

DrafterBuilder::DrafterBuilder(ModelReader& reader, const Model& model)
    : ProgramBuilder(reader), source_(model.program), output_op_(model.text().ops.end - 2) {
  program().activations = source_.activations;
}

const EmbedOp& DrafterBuilder::embedding() const {
  return std::get<EmbedOp>(*std::ranges::find_if(
      source_.ops, [](const Op& op) { return std::holds_alternative<EmbedOp>(op); }));
}

const LinearOp& DrafterBuilder::output_matrix() const {
  return std::get<LinearOp>(source_.ops[output_op_]);
}

const RmsNorm& DrafterBuilder::output_norm() const {
  const HadamardOp* rotation = rotation_at(output_op_ - 1);
  return (rotation != nullptr ? rotation->norm : output_matrix().norm).value();
}

const HadamardOp* DrafterBuilder::rotation_at(int index) const {
  return std::get_if<HadamardOp>(&source_.ops[index]);
}

void DrafterBuilder::add_model_embedding(float scale, ActivationId output) {
  EmbedOp op = embedding();
  op.scale = scale;
  if (op.output == residual) {
    op.output = output;
    add(std::move(op));
    return;
  }
  HadamardOp inverse = *rotation_at(1);
  inverse.output = output;
  add(std::move(op));
  add(std::move(inverse));
}

void DrafterBuilder::add_model_output(const RmsNorm& norm) {
  LinearOp op = output_matrix();
  op.projections = {{op.projections.front().weights}};
  if (const HadamardOp* rotation = rotation_at(output_op_ - 1)) {
    HadamardOp forward = *rotation;
    forward.norm = norm;
    add(std::move(forward));
  } else {
    op.norm = norm;
  }
  add(std::move(op));
}

RmsNorm DrafterBuilder::norm(const std::string& stem, int length) {
  return {reader().vector(stem + ".weight", length),
          reader().number("attention.layer_norm_rms_epsilon")};
}

void DrafterBuilder::copy_layers(const std::function<void(int)>& before_layer) {
  const auto interject = [&] {
    if (before_layer) {
      before_layer(static_cast<int>(program().layers.size()));
    }
  };
  // What is added lies between the layers, which stay as tuning knows them.
  for (const OpRange ops : source_.layers) {
    copy_ops(ops.begin);
    interject();
    const int begin = op_count();
    copy_ops(ops.end);
    program().layers.push_back({begin, op_count()});
  }
  interject();
  copy_ops(output_op_);
}

void DrafterBuilder::copy_rest() {
  add(KeepOutputsOp{.activations = {output_matrix().input}});
  const int shift = op_count() - next_op_;
  copy_ops(source_.all().end);
  for (EntryPoint entry : source_.entry_points) {
    entry.ops = {entry.ops.begin > 0 ? entry.ops.begin + shift : 0, entry.ops.end + shift};
    program().entry_points.push_back(std::move(entry));
  }
}

Program DrafterBuilder::finish(int first_draft_op) {
  // What no earlier op writes never holds a prompt's rows.
  for (Activation& each : program().activations) {
    each.decode_only = true;
  }
  for (const Op& op : program().slice({0, first_draft_op})) {
    for (const ActivationId id : traits_of(op).writes) {
      program().activations[id].decode_only = false;
    }
  }
  return std::move(program());
}

void DrafterBuilder::copy_ops(int end) {
  for (; next_op_ < end; ++next_op_) {
    const Op& op = source_.ops[next_op_];
    if (next_op_ > output_op_ || !std::holds_alternative<KeepOutputsOp>(op)) {
      add(op);
    }
  }
}

}  // namespace kamerton
