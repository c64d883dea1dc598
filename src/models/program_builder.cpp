#include "models/program_builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"

namespace kamerton {

ProgramBuilder::ProgramBuilder(ModelReader& reader)
    : reader_(reader), width_(reader.count("embedding_length")) {
  activation("residual", width_);
}

ActivationId ProgramBuilder::activation(std::string_view name, std::int64_t width) {
  if (width > ModelReader::max_count) {
    throw_inconsistent(reader_.metadata().source(), "a layer has {} outputs", width);
  }
  std::vector<Activation>& activations = program_.activations;
  const auto id =
      std::ranges::find_if(activations,
                           [&](const Activation& activation) {
                             return activation.name == name && activation.width == width;
                           }) -
      activations.begin();
  if (id == std::ssize(activations)) {
    activations.push_back({std::string(name), static_cast<int>(width)});
  }
  return static_cast<ActivationId>(id);
}

void ProgramBuilder::add(Op op) {
  program_.ops.push_back(std::move(op));
}

ActivationId ProgramBuilder::add(LinearOp op, std::string_view output_name) {
  std::int64_t rows = 0;
  for (const Projection& projection : op.projections) {
    rows = (op.epilogue == Epilogue::store ? rows : 0) + projection.weights.rows();
  }
  const ActivationId output = op.output = activation(output_name, rows);
  add(std::move(op));
  return output;
}

void ProgramBuilder::add_to_residual(ActivationId input, const std::string& stem,
                                     std::optional<RmsNorm> norm) {
  add(LinearOp{.input = input,
               .norm = std::move(norm),
               .projections = {contraction(input, stem)},
               .epilogue = Epilogue::add,
               .output = residual});
}

Projection ProgramBuilder::contraction(ActivationId input, const std::string& stem) {
  return reader_.projection(stem, width_, program_.activations[input].width);
}

void ProgramBuilder::add_layers(int count, const std::function<void(int)>& add_layer) {
  for (int layer = 0; layer < count; ++layer) {
    const int begin = program_.all().end;
    add_layer(layer);
    program_.layers.push_back({begin, program_.all().end});
  }
}

void ProgramBuilder::add_entry_point(EntryPoint entry) {
  std::vector<EntryPoint>& entries = program_.entry_points;
  entry.ops = {entries.empty() ? 0 : entries.front().ops.end, program_.all().end};
  entries.insert(entries.begin(), std::move(entry));  // The one for text is made last.
}

void ProgramBuilder::end_encoder(ActivationId input) {
  add_entry_point({.name = "encode", .inputs = {input}, .yield = EntryPoint::Yield::memory});
}

Op ProgramBuilder::take_last() {
  Op last = std::move(program_.ops.back());
  program_.ops.pop_back();
  return last;
}

void ProgramBuilder::end_prediction(ActivationId logits, float soft_cap) {
  program_.activations[logits].outputs_only = true;
  add(SelectOp{.logits = logits, .soft_cap = soft_cap});
  add_entry_point({.name = "predict", .yield = EntryPoint::Yield::predictions});
}

Program ProgramBuilder::finish_with_logits(ActivationId logits, float soft_cap) {
  end_prediction(logits, soft_cap);
  return std::move(program_);
}

void ProgramBuilder::end_drafts(int later_begin, ActivationId logits) {
  add(SelectOp{.logits = logits});
  std::vector<EntryPoint>& entries = program_.entry_points;
  const int begin = entries.front().ops.end;
  entries.push_back({"draft", {begin, op_count()}, {}, EntryPoint::Yield::first_drafts});
  entries.push_back({"draft on", {later_begin, op_count()}, {}, EntryPoint::Yield::later_drafts});
}

Program ProgramBuilder::finish_with_rows(ActivationId output) {
  add_entry_point({.name = "embed", .yield = EntryPoint::Yield::rows, .output = output});
  return std::move(program_);
}

std::string in_block(int layer, std::string_view name) {
  return fmt::format("blk.{}.{}", layer, name);
}

}  // namespace kamerton
