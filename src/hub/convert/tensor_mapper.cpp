#include "hub/convert/tensor_mapper.h"

#include <algorithm>

#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/safetensors.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

/// In PyTorch's order, slowest dimension first.
std::string show(const Shape& shape) {
  std::vector<std::string> lengths(shape.size());
  std::ranges::transform(shape, lengths.rbegin(),
                         [](std::int64_t length) { return std::to_string(length); });
  return fmt::format("[{}]", join(lengths));
}

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Order order_of(const TensorMapper::Reorder& reorder, std::int64_t length) {
  return reorder ? reorder(length) : Order();
}

Tensor rows_of(Tensor tensor, std::int64_t first, std::int64_t count) {
  const std::size_t row_bytes = packed_bytes(tensor.format, tensor.columns());
  tensor.bytes = tensor.bytes.subspan(first * row_bytes, count * row_bytes);
  tensor.shape = {tensor.columns(), count};
  return tensor;
}

}  // namespace

TensorMapper::TensorMapper(const std::filesystem::path& folder)
    : source_(folder.string()), stored_(read_safetensors(folder)) {}

void TensorMapper::add_token_table(const std::string& from, const Shape& shape) {
  constexpr std::array prefixes{
      "model.", "model.language_model.", "language_model.model.", "lfm.", "bert.", ""};
  const auto* found = std::ranges::find_if(
      prefixes, [&](const char* prefix) { return stored_.find(prefix + from) != nullptr; });
  prefix_ = found == prefixes.end() ? prefixes.front() : *found;
  add(from, "token_embd.weight", shape);
}

void TensorMapper::add_output(const Shape& shape, bool tied) {
  const std::string name =
      prefix_.starts_with("language_model.") ? "language_model.lm_head.weight" : "lm_head.weight";
  if (tied) {
    used_.insert(name);
  } else {
    tensors_.push_back({take(name, shape)});
    tensors_.back().tensor.name = "output.weight";
  }
}

void TensorMapper::add(const std::string& from, std::string to, const Shape& shape,
                       const Edits& edits) {
  Tensor tensor = take(prefix_ + from, shape);
  if (shape.size() > 1) {
    tensor.name = std::move(to);
    tensors_.push_back({.tensor = tensor,
                        .row_order = order_of(edits.rows, tensor.rows()),
                        .column_order = order_of(edits.columns, tensor.columns())});
    return;
  }
  std::vector<float> values = reordered(tensor.to_floats(), order_of(edits.rows, shape.front()));
  if (edits.value) {
    std::ranges::transform(values, values.begin(), edits.value);
  }
  add_values(std::move(to), values);
}

void TensorMapper::add_linear(const std::string& from, const std::string& to, const Shape& shape,
                              bool has_bias, const Edits& edits) {
  add(from + ".weight", to + ".weight", shape, edits);
  if (has_bias) {
    add(from + ".bias", to + ".bias", {shape.back()}, edits);
  }
}

void TensorMapper::add_values(std::string to, std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  const auto storage = Storage::adopt({bytes.begin(), bytes.end()});
  tensors_.push_back(
      {{std::move(to), WeightFormat::f32, {std::ssize(values)}, storage->bytes(), storage}});
}

void TensorMapper::add_experts(const std::string& from, const std::string& block,
                               const Shape& shape, const std::array<std::string_view, 3>& names) {
  constexpr std::array targets{"ffn_gate_exps.weight", "ffn_up_exps.weight",
                               "ffn_down_exps.weight"};
  const std::int64_t width = shape[0];
  const std::int64_t hidden = shape[1];
  const std::int64_t experts = shape[2];
  const std::string stem = prefix_ + from;
  const bool stacked = stored_.find(stem + "gate_up_proj") != nullptr;
  for (int index = 0; index < std::ssize(targets); ++index) {
    const bool down = index == 2;
    const Shape matrix = down ? Shape{hidden, width} : Shape{width, hidden};
    const auto part = [&](std::int64_t expert) {
      if (!stacked) {
        return take(fmt::format("{}{}.{}.weight", stem, expert, names[index]), matrix);
      }
      if (down) {
        return rows_of(take(stem + "down_proj", {hidden, width, experts}), expert * width, width);
      }
      return rows_of(take(stem + "gate_up_proj", {width, 2 * hidden, experts}),
                     (2 * expert + index) * hidden, hidden);
    };
    SourceTensor& stack = tensors_.emplace_back();
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      stack.parts.push_back(part(expert));
    }
    stack.tensor = {
        block + targets[index], stack.parts.front().format, {matrix[0], matrix[1], experts}};
  }
}

void TensorMapper::leave_out(std::string_view prefix) {
  for (const Tensor& tensor : stored_.all()) {
    if (tensor.name.starts_with(prefix) && used_.insert(tensor.name).second) {
      ++left_out_;
    }
  }
}

std::vector<SourceTensor> TensorMapper::finish(std::string_view model_type, bool one_part) {
  for (const Tensor& tensor : stored_.all()) {
    // Old checkpoints store the RoPE frequencies, which follow from config.json.
    if (used_.contains(tensor.name) || tensor.name.ends_with(".rotary_emb.inv_freq")) {
      continue;
    }
    if (!one_part || tensor.name.starts_with(prefix_)) {
      throw UnsupportedError(
          "{}: tensor {} is no part of the {} model that config.json describes; use a GGUF of "
          "the model",
          source_, quote(tensor.name), model_type);
    }
    ++left_out_;
  }
  if (left_out_ > 0) {
    log::info("{} tensors play no part in the text model, and are left out", left_out_);
  }
  return std::move(tensors_);
}

Tensor TensorMapper::take(const std::string& name, const Shape& shape) {
  const Tensor* found = stored_.find(name);
  if (found == nullptr) {
    throw FileError("{} lacks the tensor {}; download the whole model again", source_, name);
  }
  if (without_ones(found->shape) != without_ones(shape)) {
    throw FileError(
        "{}: tensor {} is {}, but config.json implies {}; use the weights' own config.json",
        source_, name, show(found->shape), show(shape));
  }
  used_.insert(name);
  Tensor tensor = *found;
  tensor.shape = shape;
  return tensor;
}

}  // namespace kamerton::hub
