#include "models/model_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/quant/encode.h"

namespace kamerton {
namespace {

/// Ignores dimensions of one, which some writers keep and others drop.
bool same_shape(std::vector<std::int64_t> left, std::vector<std::int64_t> right) {
  std::erase(left, 1);
  std::erase(right, 1);
  return left == right;
}

/// Half `index` of each matrix in a stack. It stays in the file unless its shape allows no gaps.
Tensor half_of(const Tensor& merged, int index) {
  Tensor half = merged;
  const std::int64_t rows = half.shape[1] /= 2;
  half.gap = packed_bytes(half.format, half.columns()) * rows;
  half.bytes = merged.bytes.subspan(index * half.gap, merged.bytes.size() - half.gap);
  if (rows % Tensor::rows_between_gaps == 0) {
    return half;
  }
  std::vector<std::byte> bytes;
  bytes.reserve(half.size_bytes());
  for (std::int64_t row = 0; row < half.rows(); row += rows) {
    const auto matrix = half.row_range(row, rows);
    bytes.insert(bytes.end(), matrix.begin(), matrix.end());
  }
  adopt_bytes(half, std::move(bytes));
  return half;
}

}  // namespace

Projection rows_of(const Projection& whole, std::int64_t first, std::int64_t count) {
  Projection part{whole.weights.slice(first, count)};
  if (!whole.bias.empty()) {
    part.bias.assign(whole.bias.begin() + first, whole.bias.begin() + first + count);
  }
  return part;
}

Tensor gather_runs(const Tensor& matrix, std::span<const std::int64_t> lengths) {
  const std::int64_t group = std::reduce(lengths.begin(), lengths.end());
  std::vector<std::byte> bytes;
  bytes.reserve(matrix.size_bytes());
  for (std::int64_t offset = 0; const std::int64_t length : lengths) {
    for (std::int64_t first = offset; first < matrix.rows(); first += group) {
      const std::span<const std::byte> run = matrix.row_range(first, length);
      bytes.insert(bytes.end(), run.begin(), run.end());
    }
    offset += length;
  }
  Tensor gathered = matrix;
  adopt_bytes(gathered, std::move(bytes));
  return gathered;
}

void adopt_bytes(Tensor& tensor, std::vector<std::byte> bytes) {
  tensor.storage = Storage::adopt(std::move(bytes));
  tensor.bytes = tensor.storage->bytes();
  tensor.gap = 0;
}

Tensor in_floats(Tensor tensor) {
  if (tensor.format != WeightFormat::f32) {
    const std::vector<float> values = tensor.to_floats();
    const auto bytes = std::as_bytes(std::span(values));
    tensor.format = WeightFormat::f32;
    tensor.scales.clear();
    adopt_bytes(tensor, {bytes.begin(), bytes.end()});
  }
  return tensor;
}

void append_encoded(WeightFormat format, std::span<const float> weights,
                    std::vector<std::byte>& bytes) {
  const std::size_t size = packed_bytes(format, weights.size());
  bytes.resize(bytes.size() + size);
  encode_weights(format, weights, std::span(bytes).last(size));
}

ModelReader::ModelReader(const Metadata& metadata, std::span<const Tensor> tensors,
                         std::string_view family, const RopeOverrides& rope)
    : metadata_(metadata), family_(family), rope_(rope) {
  for (const Tensor& tensor : tensors) {
    tensors_.emplace(tensor.name, &tensor);
    unused_.insert(tensor.name);
  }
}

std::string ModelReader::key(std::string_view name) const {
  return fmt::format("{}.{}", family_, name);
}

int ModelReader::count(std::string_view name, std::optional<int> fallback) const {
  if (fallback && !metadata_.contains(key(name))) {
    return *fallback;
  }
  const auto value = metadata_.get<std::int64_t>(key(name));
  require(value >= 1 && value <= max_count, name, fmt::format("from 1 to {}", max_count));
  return static_cast<int>(value);
}

int ModelReader::count_or_zero(std::string_view name) const {
  return metadata_.get<std::int64_t>(key(name), 0) == 0 ? 0 : count(name);
}

bool ModelReader::flag(std::string_view name, bool fallback) const {
  return metadata_.get<bool>(key(name), fallback);
}

bool ModelReader::is_list(std::string_view name) const {
  const MetadataEntry* entry = metadata_.entry(key(name));
  return entry != nullptr && entry->is_array;
}

int ModelReader::in_layer(std::string_view name, int layer) const {
  const MetadataEntry* entry = metadata_.entry(key(name));
  require(is_list(name) && std::cmp_less(layer, entry->count), name,
          "a list with an entry for each layer");
  if (entry->type == ValueType::boolean) {
    return metadata_.get_array<bool>(key(name))[layer] ? 1 : 0;
  }
  const std::int64_t value = metadata_.get_array<std::int64_t>(key(name))[layer];
  require(value >= 0 && value <= max_count, name,
          fmt::format("a list of numbers from 0 to {}", max_count));
  return static_cast<int>(value);
}

int ModelReader::count_in(std::string_view name, int layer) const {
  const int value = is_list(name) ? in_layer(name, layer) : count(name);
  require(value > 0, name, "positive for every layer");
  return value;
}

std::optional<Pooling> ModelReader::pooling(std::string_view name) const {
  constexpr std::array kinds{Pooling::mean, Pooling::cls, Pooling::last};
  const int number = count_or_zero(name);
  if (number > std::ssize(kinds)) {
    throw UnsupportedError(
        "{}: {} is {}, as in a reranker, but it lacks cls.output.weight; use a whole reranker, or "
        "a model that pools by mean, first or last token",
        metadata_.source(), key(name), number);
  }
  return number == 0 ? std::nullopt : std::optional(kinds[number - 1]);
}

float ModelReader::number(std::string_view name, std::optional<float> fallback) const {
  if (fallback && !metadata_.contains(key(name))) {
    return *fallback;
  }
  const auto value = metadata_.get<float>(key(name));
  require(std::isfinite(value) && value > 0, name, "a positive number");
  return value;
}

float ModelReader::number_or_zero(std::string_view name) const {
  return metadata_.get<float>(key(name), 0) == 0 ? 0 : number(name);
}

void ModelReader::require(bool condition, std::string_view name, std::string_view must_be) const {
  if (!condition) {
    const MetadataEntry* entry = metadata_.entry(key(name));
    throw_inconsistent(metadata_.source(), "{} is {}, but must be {}", key(name),
                       entry != nullptr ? entry->summary() : "absent", must_be);
  }
}

void ModelReader::require_supported(bool condition, std::string_view name) const {
  if (!condition) {
    const MetadataEntry* entry = metadata_.entry(key(name));
    throw UnsupportedError(
        "{}: {} is {}, which Kamerton does not run in a {} model; choose another model",
        metadata_.source(), key(name), entry != nullptr ? entry->summary() : "absent", family_);
  }
}

bool ModelReader::has_tensors(std::string_view prefix) const {
  const auto first = tensors_.lower_bound(prefix);
  return first != tensors_.end() && first->first.starts_with(prefix);
}

bool ModelReader::has_tensor_ending(std::string_view suffix) const {
  return std::ranges::any_of(tensors_,
                             [&](const auto& entry) { return entry.first.ends_with(suffix); });
}

void ModelReader::leave_out(std::string_view prefix) {
  while (has_tensors(prefix)) {
    const auto first = tensors_.lower_bound(prefix);
    unused_.erase(first->first);
    tensors_.erase(first);
  }
}

int ModelReader::declared_draft_blocks() const {
  constexpr std::string_view name = "nextn_predict_layers";
  require(count_or_zero(name) < std::min(count("block_count"), 64), name,
          "less than 64 and the block count");
  return count_or_zero(name);
}

void ModelReader::leave_out_last_blocks(int count) {
  for (int block = 0; block < count; ++block) {
    ++blocks_left_out_;
    const std::string prefix = fmt::format("blk.{}.", layers());
    const bool is_head = block + 1 == count && has_tensors(prefix + "nextn.");
    const std::size_t before = tensors_.size();
    if (!is_head || !wants_head_) {
      leave_out(prefix);
    }
    head_tensors_ = is_head ? before - tensors_.size() : 0;
  }
}

bool ModelReader::has_draft_head() const {
  return wants_head_ && has_tensors(fmt::format("blk.{}.nextn.", layers()));
}

std::vector<Tensor> ModelReader::column_parts(std::string_view name, std::int64_t rows,
                                              std::int64_t width, std::int64_t count) {
  Tensor whole = matrix(name, rows, count * width);
  if (width % format_info(whole.format).block_weights != 0) {
    std::vector<std::byte> halves;
    append_encoded(WeightFormat::f16, whole.to_floats(), halves);
    whole.format = WeightFormat::f16;
    whole.scales.clear();
    adopt_bytes(whole, std::move(halves));
  }
  const std::size_t row_bytes = packed_bytes(whole.format, width);
  std::vector<Tensor> parts;
  for (std::size_t first_byte = 0; std::ssize(parts) < count; first_byte += row_bytes) {
    std::vector<std::byte> bytes;
    bytes.reserve(rows * row_bytes);
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::span<const std::byte> own = whole.row(row).subspan(first_byte, row_bytes);
      bytes.insert(bytes.end(), own.begin(), own.end());
    }
    Tensor& part = parts.emplace_back(whole);
    part.shape = {width, rows};
    adopt_bytes(part, std::move(bytes));
  }
  return parts;
}

Tensor ModelReader::tensor(std::string_view name, std::vector<std::int64_t> shape) {
  Tensor result = take(name, shape);
  result.shape = std::move(shape);
  if (format_info(result.format).scaled) {
    result.scales = take_scales(result);
  }
  return result;
}

Tensor ModelReader::table(std::string_view name, int width) {
  return matrix(name, std::max<std::int64_t>(find(name).rows(), 1), width);
}

Tensor ModelReader::token_table(std::string_view name, int width) {
  const MetadataEntry* tokens = metadata_.entry("tokenizer.ggml.tokens");
  const std::int64_t rows =
      tokens != nullptr ? static_cast<std::int64_t>(tokens->count) : find(name).rows();
  if (rows < 1 || rows > max_count) {
    throw_inconsistent(metadata_.source(), "its vocabulary has {} tokens", rows);
  }
  return matrix(name, rows, width);
}

Tensor ModelReader::matrix(std::string_view name, std::int64_t rows, std::int64_t columns) {
  return tensor(name, {columns, rows});
}

Tensor ModelReader::float_matrix(std::string_view name, std::int64_t rows, std::int64_t columns) {
  return in_floats(matrix(name, rows, columns));
}

ChannelConv ModelReader::conv(std::string_view name, std::string_view taps_key,
                              std::int64_t channels) {
  const int taps = count(taps_key);
  const Tensor& weights = take(name, {taps, channels});
  require_supported(taps >= 2 && taps <= ChannelConv::max_taps, taps_key);
  return {taps, weights.to_floats()};
}

std::vector<float> ModelReader::vector(std::string_view name, std::int64_t length) {
  return take(name, {length}).to_floats();
}

std::vector<float> ModelReader::floats(std::string_view name, std::int64_t rows,
                                       std::int64_t columns) {
  return matrix(name, rows, columns).to_floats();
}

std::vector<float> ModelReader::decay_rates(std::string_view name,
                                            const std::vector<std::int64_t>& shape) {
  std::vector<float> rates = take(name, shape).to_floats();
  if (!std::ranges::all_of(rates, [](float rate) { return rate <= 0; })) {
    throw_inconsistent(metadata_.source(), "{} holds a value that is not negative", name);
  }
  return rates;
}

Projection ModelReader::projection(const std::string& stem, std::int64_t rows,
                                   std::int64_t columns) {
  Projection result{.weights = matrix(stem + ".weight", rows, columns)};
  if (has_tensor(stem + ".bias")) {
    result.bias = vector(stem + ".bias", rows);
  }
  return result;
}

std::array<Projection, 2> ModelReader::projections(const std::string& merged, const Part& first,
                                                   const Part& second, std::int64_t columns) {
  if (!has_tensor(merged + ".weight")) {
    Projection front = projection(first.stem, first.rows, columns);
    Projection back = projection(second.stem, second.rows, columns);
    return {std::move(front), std::move(back)};
  }
  const Projection whole = projection(merged, first.rows + second.rows, columns);
  std::array parts{rows_of(whole, 0, first.rows), rows_of(whole, first.rows, second.rows)};
  // Adapters know them by these names.
  parts[0].weights.name = first.stem + ".weight";
  parts[1].weights.name = second.stem + ".weight";
  return parts;
}

std::array<Tensor, 2> ModelReader::stacks(const std::string& merged, const std::string& first,
                                          const std::string& second,
                                          const std::vector<std::int64_t>& shape) {
  if (!has_tensor(merged + ".weight")) {
    Tensor front = tensor(first + ".weight", shape);
    Tensor back = tensor(second + ".weight", shape);
    return {std::move(front), std::move(back)};
  }
  const Tensor whole = tensor(merged + ".weight", {shape[0], 2 * shape[1], shape[2]});
  return {half_of(whole, 0), half_of(whole, 1)};
}

void ModelReader::check_all_used() const {
  if (!unused_.empty()) {
    throw UnsupportedError(
        "{} has {} tensor(s) that are no part of a {} model as Kamerton runs it, such as {}; use "
        "a plain text model of this family",
        metadata_.source(), unused_.size(), family_, quote(*unused_.begin()));
  }
}

const Tensor& ModelReader::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw_inconsistent(metadata_.source(), "it lacks the tensor {}, which a {} model needs", name,
                       family_);
  }
  return *found->second;
}

std::vector<float> ModelReader::take_scales(const Tensor& weights) {
  const std::string stem = weights.name.substr(0, weights.name.rfind('.'));
  if (unused_.erase(stem + ".input_scale") > 0 && !std::exchange(has_input_scales_, true)) {
    log::info("the input_scale tensors play no part: they are for rounding inputs to 4 bits");
  }
  if (!has_tensor(stem + ".scale")) {
    return {};
  }
  std::vector<float> scales =
      vector(stem + ".scale", weights.shape.size() > 2 ? weights.shape[2] : 1);
  if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
    throw_inconsistent(metadata_.source(), "the tensor {}.scale is not finite", stem);
  }
  return scales;
}

const Tensor& ModelReader::take(std::string_view name, const std::vector<std::int64_t>& shape) {
  const Tensor& tensor = find(name);
  if (!same_shape(tensor.shape, shape)) {
    throw_inconsistent(metadata_.source(),
                       "the tensor {} has the shape {}, but the metadata implies {}", name,
                       format_shape(tensor.shape), format_shape(shape));
  }
  unused_.erase(name);
  return tensor;
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t length : shape) {
    text.append(text.empty() ? "" : " x ").append(std::to_string(length));
  }
  return text;
}

}  // namespace kamerton
