#include "models/model.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "models/families.h"

namespace kamerton {
namespace {

struct Family {
  std::string_view name;
  Program (*build)(ModelReader&);
};

constexpr std::array families{
    Family{"llama", build_llama},
    Family{"qwen2", build_qwen2},
    Family{"qwen3", build_qwen3},
};

const Family& find_family(const Metadata& metadata) {
  const auto name = metadata.get<std::string_view>("general.architecture");
  const auto* found = std::ranges::find(families, name, &Family::name);
  if (found != families.end()) {
    return *found;
  }
  std::string known;
  for (const Family& family : families) {
    known.append(known.empty() ? "" : ", ").append(family.name);
  }
  throw UnsupportedError(
      "{}: general.architecture is {}, a family that Kamerton does not run; use a model of one "
      "of: {}",
      metadata.source(), quote(name), known);
}

}  // namespace

Model build_model(const Metadata& metadata, std::span<const Tensor> tensors,
                  const RopeOverrides& rope) {
  const Family& family = find_family(metadata);
  if (tensors.empty()) {
    throw FileError("{} holds no weights, so it can only tokenize; use a full model",
                    metadata.source());
  }
  ModelReader reader(metadata, tensors, family.name, rope);
  Model model{.family = std::string(family.name), .program = family.build(reader)};
  reader.check_all_used();
  model.program.validate();

  const ActivationId logits = std::get<SelectOp>(model.program.ops.back()).logits;
  model.vocabulary = model.program.activations[logits].width;
  const int context = reader.count("context_length");
  // Attention has no window, so it is the model's own only for contexts that fit in one.
  const bool windowed = metadata.get<std::int64_t>(reader.key("attention.sliding_window"), 0) != 0;
  model.trained_context =
      windowed ? std::min(context, reader.count("attention.sliding_window")) : context;
  for (const Tensor& tensor : tensors) {
    model.parameters += tensor.elements();
    model.weight_bytes += tensor.bytes.size();
  }
  return model;
}

}  // namespace kamerton
