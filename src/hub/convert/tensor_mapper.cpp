#include "hub/convert/tensor_mapper.h"

#include <algorithm>
#include <utility>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

/// Where checkpoints keep their text model.
constexpr std::array text_prefixes{"model.",
                                   "model.language_model.",
                                   "language_model.model.",
                                   "model.text_model.",
                                   "backbone.",
                                   "model.backbone.",
                                   "lfm.",
                                   "bert.",
                                   "roberta.",
                                   "nomic_bert.",
                                   ""};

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

Order order_of(const Reorder& reorder, std::int64_t length) {
  return reorder ? reorder(length) : Order();
}

/// The first BERT checkpoints call a norm's weight and bias by their Greek letters.
std::string current_name(std::string name) {
  for (const auto& [old, current] :
       {std::pair<std::string_view, std::string_view>{"gamma", "weight"}, {"beta", "bias"}}) {
    if (name.ends_with(fmt::format("LayerNorm.{}", old))) {
      name.replace(name.size() - old.size(), old.size(), current);
    }
  }
  return name;
}

}  // namespace

TensorMapper::TensorMapper(const std::filesystem::path& folder,
                           std::optional<std::uint64_t> absent_bytes)
    : source_(folder.string()), absent_bytes_(absent_bytes) {
  const TensorSet stored =
      absent_bytes ? list_safetensors(folder) : read_safetensors(folder, &integers_);
  for (Tensor tensor : stored.all()) {
    tensor.name = current_name(std::move(tensor.name));
    stored_.add(std::move(tensor), source_);
  }
}

void TensorMapper::add_token_table(const std::string& from, const Shape& shape) {
  const auto* found = std::ranges::find_if(
      text_prefixes, [&](const char* prefix) { return stored_.find(prefix + from) != nullptr; });
  prefix_ = found == text_prefixes.end() ? text_prefixes.front() : *found;
  add(from, "token_embd.weight", shape);
}

void TensorMapper::add_output(const Shape& shape, bool tied) {
  const std::string name = prefix_.starts_with("language_model.") ? "language_model.lm_head.weight"
                           : prefix_ == "model.backbone."         ? "model.lm_head.weight"
                                                                  : "lm_head.weight";
  for (const char* any : {"lm_head.weight", "language_model.lm_head.weight"}) {
    mappings_[any] = {"output.weight"};
  }
  if (tied) {
    used_.insert(name);
  } else {
    tensors_.push_back({take(name, shape)});
    tensors_.back().tensor.name = "output.weight";
  }
}

void TensorMapper::add(const std::string& from, std::string to, const Shape& shape,
                       const TensorEdits& edits) {
  Tensor tensor = take(prefix_ + from, shape);
  mappings_.try_emplace(from, Mapping{to, edits});
  if (absent_bytes_) {
    return;
  }
  if (shape.size() > 1 && !edits.value) {
    if (edits.skipped_rows > 0) {
      tensor = tensor.slice(edits.skipped_rows, tensor.rows() - edits.skipped_rows);
    }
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
  add_values(std::move(to), values, shape);
}

void TensorMapper::add_linear(const std::string& from, const std::string& to, const Shape& shape,
                              bool has_bias, const TensorEdits& edits) {
  add(from + ".weight", to + ".weight", shape, edits);
  if (has_bias) {
    add(from + ".bias", to + ".bias", {shape.back()}, edits);
  }
}

void TensorMapper::add_head(const std::string& from, const std::string& to, const Shape& shape,
                            bool has_bias) {
  std::string text_prefix = std::exchange(prefix_, "");
  add_linear(from, to, shape, has_bias);
  prefix_ = std::move(text_prefix);
}

void TensorMapper::add_values(std::string to, std::span<const float> values, Shape shape) {
  const auto bytes = std::as_bytes(values);
  const auto storage = Storage::adopt({bytes.begin(), bytes.end()});
  tensors_.push_back(
      {{std::move(to), WeightFormat::f32,
        shape.empty() ? Shape{std::ssize(values)} : std::move(shape), storage->bytes(), storage}});
}

void TensorMapper::add_rows(const std::string& from, std::string to, const Shape& shape,
                            const Reorder& pick) {
  const Tensor whole = take(prefix_ + from, shape);
  if (!absent_bytes_) {
    const Order order = pick(whole.rows());
    tensors_.push_back(
        {.tensor = {std::move(to), whole.format, {whole.columns(), std::ssize(order)}},
         .parts = {whole},
         .row_order = order});
  }
}

void TensorMapper::add_slices(const std::string& from, std::string to, const Shape& shape,
                              const Slices& slices) {
  const Tensor whole = take_stack(prefix_ + from, shape);
  if (absent_bytes_) {
    return;
  }
  SourceTensor stack{.tensor = {std::move(to), whole.format, shape},
                     .transposed = slices.transposed};
  stack.tensor.shape[1] = slices.rows;
  if (slices.transposed) {
    std::swap(stack.tensor.shape[0], stack.tensor.shape[1]);
  }
  for (std::int64_t row = slices.first_row; row < whole.rows(); row += shape[1]) {
    stack.parts.push_back(whole.slice(row, slices.rows));
  }
  tensors_.push_back(std::move(stack));
}

void TensorMapper::add_side_by_side(const std::string& left, const std::string& right,
                                    std::string to, const Shape& shape) {
  const std::array halves{take(prefix_ + left, shape), take(prefix_ + right, shape)};
  if (absent_bytes_) {
    return;
  }
  std::vector<float> values(2 * halves.front().elements());
  for (std::int64_t part = 0; part < 2 * shape[1]; ++part) {
    halves.at(part % 2).decode_row(part / 2, std::span(values).subspan(part * shape[0], shape[0]));
  }
  add_values(std::move(to), values, {2 * shape[0], shape[1]});
}

void TensorMapper::add_matrix_of_vector(const std::string& from, std::string to,
                                        const Shape& shape) {
  const Tensor vector = take(prefix_ + from, {shape[0] * shape[1]});
  if (!absent_bytes_) {
    add_values(std::move(to), vector.to_floats(), shape);
  }
}

void TensorMapper::add_shards(const std::string& from, std::string to, std::int64_t columns) {
  const std::string stem = prefix_ + from;
  SourceTensor table;
  std::int64_t rows = 0;
  const auto add_shard = [&](const std::string& name) {
    const Tensor* stored = stored_.find(name);
    const std::int64_t count = stored == nullptr || absent_bytes_ ? 1 : stored->rows();
    // Only the last may be shorter than the first.
    const std::int64_t most = table.parts.empty() ? count : table.parts.front().rows();
    if (rows % most != 0 || count > most) {
      throw_inconsistent(source_, "the shards of {} differ in length", quote(stem));
    }
    table.parts.push_back(take(name, {columns, count}));
    rows += count;
  };
  const auto next_name = [&] {
    return fmt::format("{}.shard_{}.weight", stem, table.parts.size());
  };
  while (stored_.find(next_name()) != nullptr) {
    add_shard(next_name());
  }
  if (table.parts.empty()) {
    add_shard(stem + ".weight");
  }
  table.tensor = {std::move(to), table.parts.front().format, {columns, rows}};
  tensors_.push_back(std::move(table));
}

std::vector<float> TensorMapper::take_floats(const std::string& from, const Shape& shape) {
  return take(prefix_ + from, shape).to_floats();
}

std::vector<std::uint64_t> TensorMapper::take_integers(const std::string& from, std::size_t count) {
  const std::string name = prefix_ + from;
  if (absent_bytes_) {
    used_.insert(name);
    return std::vector<std::uint64_t>(count);
  }
  const auto list = integers_.extract(name);
  if (list.empty() || list.mapped().size() != count) {
    throw FileError(
        "{} lacks {} integers named {}, which config.json implies; use the weights' own "
        "config.json",
        source_, count, name);
  }
  return {list.mapped().begin(), list.mapped().end()};
}

void TensorMapper::add_experts(const std::string& from, const std::string& block,
                               const Shape& shape, const std::array<std::string_view, 3>& names) {
  constexpr std::array targets{"ffn_gate_exps.weight", "ffn_up_exps.weight",
                               "ffn_down_exps.weight"};
  const std::int64_t width = shape[0];
  const std::int64_t hidden = shape[1];
  const std::int64_t experts = shape[2];
  const std::string stem = prefix_ + from;
  const int inputs = names[0].empty() ? 1 : 2;
  const std::string input_stack = stem + (inputs == 1 ? "up_proj" : "gate_up_proj");
  const Tensor* stored = stored_.find(input_stack);
  const bool stacked = stored != nullptr;
  if (stacked && width != 2 * hidden && stored->shape == Shape{2 * hidden, width, experts}) {
    add_transposed_experts(stem, block, shape);
    return;
  }
  for (int index = 2 - inputs; index < std::ssize(targets); ++index) {
    const bool down = index == 2;
    const Shape matrix = down ? Shape{hidden, width} : Shape{width, hidden};
    const auto part = [&](std::int64_t expert) {
      if (!stacked) {
        return take(fmt::format("{}{}.{}.weight", stem, expert, names[index]), matrix);
      }
      const Tensor whole = down ? take(stem + "down_proj", {hidden, width, experts})
                                : take(input_stack, {width, inputs * hidden, experts});
      const std::int64_t place = down || inputs == 1 ? expert : 2 * expert + index;
      return absent_bytes_ ? whole : whole.slice(place * matrix[1], matrix[1]);
    };
    SourceTensor& stack = tensors_.emplace_back();
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      stack.parts.push_back(part(expert));
    }
    stack.tensor = {
        block + targets[index], stack.parts.front().format, {matrix[0], matrix[1], experts}};
  }
}

void TensorMapper::add_transposed_experts(const std::string& stem, const std::string& block,
                                          const Shape& shape) {
  const std::int64_t hidden = shape[1];
  const Tensor inputs = take(stem + "gate_up_proj", {2 * hidden, shape[0], shape[2]});
  add_transposed_stack(inputs, block + "ffn_gate_exps.weight", hidden, 0, 1);
  add_transposed_stack(inputs, block + "ffn_up_exps.weight", hidden, hidden, 1);
  add_transposed_stack(take(stem + "down_proj", shape), block + "ffn_down_exps.weight", shape[0], 0,
                       1);
}

const Order& TensorMapper::add_transposed_stack(const Tensor& whole, std::string to,
                                                std::int64_t outputs, std::int64_t first,
                                                std::int64_t step) {
  const std::int64_t inputs = whole.shape[1];
  const std::int64_t experts = whole.shape[2];
  SourceTensor& stack = tensors_.emplace_back();
  stack.tensor = {std::move(to), whole.format, {inputs, outputs, experts}};
  stack.transposed = true;
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    stack.parts.push_back(whole.slice(expert * inputs, inputs));
    for (std::int64_t row = 0; row < outputs; ++row) {
      stack.row_order.push_back(expert * whole.columns() + first + row * step);
    }
  }
  return stack.row_order;
}

void TensorMapper::add_interleaved_experts(const std::string& from, const std::string& block,
                                           const Shape& shape) {
  const std::int64_t experts = shape[2];
  // Each stack is every `count`th output of a stored one.
  const auto add_stacks = [&](const std::string& name, std::int64_t inputs, std::int64_t outputs,
                              std::initializer_list<std::string_view> targets) {
    const auto count = std::ssize(targets);
    const Tensor whole = take(prefix_ + from + name, {count * outputs, inputs, experts});
    const Tensor biases = take(prefix_ + from + name + "_bias", {count * outputs, experts});
    for (std::int64_t first = 0; first < count && !absent_bytes_; ++first) {
      const std::string stem = block + std::string(std::data(targets)[first]);
      const Order& order = add_transposed_stack(whole, stem + ".weight", outputs, first, count);
      add_values(stem + ".bias", reordered(biases.to_floats(), order), {outputs, experts});
    }
  };
  add_stacks("gate_up_proj", shape[0], shape[1], {"ffn_gate_exps", "ffn_up_exps"});
  add_stacks("down_proj", shape[1], shape[0], {"ffn_down_exps"});
}

bool TensorMapper::has_any(std::string_view start) const {
  return std::ranges::any_of(stored_.all(),
                             [&](const Tensor& tensor) { return tensor.name.starts_with(start); });
}

void TensorMapper::add_part(std::string prefix, const std::function<void()>& add_tensors) {
  const std::set<std::string> used = used_;
  const std::size_t count = tensors_.size();
  prefix_.swap(prefix);
  try {
    add_tensors();
  } catch (const FileError&) {
    prefix_.swap(prefix);
    used_ = used;
    tensors_.resize(count);
    throw;
  }
  prefix_.swap(prefix);
}

void TensorMapper::leave_out(std::string_view prefix) {
  for (const Tensor& tensor : stored_.all()) {
    if (tensor.name.starts_with(prefix) && used_.insert(tensor.name).second) {
      ++left_out_;
    }
  }
}

void TensorMapper::leave_out_all_but(std::span<const std::string> prefixes) {
  const auto is_other = [&](const std::string& name) {
    return std::ranges::none_of(prefixes,
                                [&](const auto& start) { return name.starts_with(start); });
  };
  for (const Tensor& tensor : stored_.all()) {
    if (is_other(tensor.name)) {
      used_.insert(tensor.name);
    }
  }
  std::erase_if(integers_, [&](const auto& list) { return is_other(list.first); });
}

void TensorMapper::finish(std::string_view model_type, bool one_part, SourceModel& model) {
  const auto account_for = [&](const std::string& name) {
    // Old checkpoints store the RoPE frequencies, which follow from config.json.
    if (used_.contains(name) || name.ends_with(".rotary_emb.inv_freq")) {
      return;
    }
    if (!one_part || name.starts_with(prefix_)) {
      throw UnsupportedError(
          "{}: tensor {} is no part of the {} model that config.json describes; choose another "
          "model",
          source_, quote(name), model_type);
    }
    ++left_out_;
  };
  for (const Tensor& tensor : stored_.all()) {
    account_for(tensor.name);
  }
  for (const auto& list : integers_) {
    account_for(list.first);
  }
  if (left_out_ > 0) {
    model.notes.push_back(
        fmt::format("{} tensors play no part in the text model, and are left out", left_out_));
  }
  model.tensors = std::move(tensors_);
}

const TensorMapper::Mapping* TensorMapper::find_mapping(std::string_view name) const {
  for (const std::string_view prefix : text_prefixes) {
    const auto found =
        name.starts_with(prefix) ? mappings_.find(name.substr(prefix.size())) : mappings_.end();
    if (found != mappings_.end()) {
      return &found->second;
    }
  }
  return nullptr;
}

Tensor TensorMapper::take(const std::string& name, const Shape& shape) {
  const Tensor* found = stored_.find(name);
  if (const bool names_known = !absent_bytes_ || !stored_.all().empty();
      found == nullptr && names_known) {
    throw FileError(
        "{} lacks the tensor {}, which config.json implies; use the weights' own config.json",
        source_, name);
  }
  if (absent_bytes_) {
    if (used_.insert(name).second) {
      count_absent(shape);
    }
    return {name, WeightFormat::f16, shape};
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

Tensor TensorMapper::take_stack(const std::string& name, const Shape& shape) {
  const Tensor* found = stored_.find(name);
  const bool flat = shape.size() == 3 && found != nullptr && found->shape.size() == 2;
  return take(name, flat ? Shape{shape[0], shape[1] * shape[2]} : shape);
}

void TensorMapper::count_absent(const Shape& shape) {
  std::uint64_t bytes = packed_bytes(WeightFormat::f16, 1);
  for (const std::int64_t length : shape) {
    if (std::cmp_greater(length, *absent_bytes_ / bytes)) {
      throw_inconsistent(source_, "config.json describes a larger model than its weights hold");
    }
    bytes *= length;
  }
  *absent_bytes_ -= bytes;
}

}  // namespace kamerton::hub
