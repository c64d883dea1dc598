// With H the orthonormal Walsh-Hadamard transform of each block and S a sign for each column, such
// a file stores W S H for a matrix W, so the product needs H S x. It stores H S e for a row e of
// its token table, so a lookup needs S H z, and a tied output matrix is rotated like any other.

#include "models/hadamard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

constexpr std::string_view hadamard_prefix = "prism.hadamard.";

/// A plain matrix beside rotated ones is rotated at load, and is then held as floats.
constexpr std::int64_t most_rows_to_rotate = 256;

void transform_block(std::span<float> block) {
  for (std::size_t half = 1; half < block.size(); half *= 2) {
    for (std::size_t first = 0; first < block.size(); first += 2 * half) {
      for (std::size_t low = first; low < first + half; ++low) {
        const float high = block[low + half];
        block[low + half] = block[low] - high;
        block[low] += high;
      }
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(block.size()));
  for (float& value : block) {
    value *= scale;
  }
}

/// The op is orthogonal, so doing to each row what it does to the input keeps their products.
Tensor rotate_rows(const Tensor& matrix, const HadamardOp& op) {
  std::vector<float> values = matrix.to_floats();
  for (std::size_t index = 0; index < values.size() && !op.before.empty(); ++index) {
    values[index] *= op.before[index % op.before.size()];
  }
  for (std::span rest(values); !rest.empty(); rest = rest.subspan(op.block)) {
    transform_block(rest.first(op.block));
  }
  const bool exact = matrix.format == WeightFormat::f32;
  Tensor rotated{matrix.name, exact ? WeightFormat::f32 : WeightFormat::f16, matrix.shape};
  std::vector<std::byte> bytes;
  append_encoded(rotated.format, values, bytes);
  adopt_bytes(rotated, std::move(bytes));
  return rotated;
}

/// For each of the op's outputs, with the value heads of one key head together, its column.
std::vector<int> grouped_columns(const DeltaNetOp& op) {
  std::vector<int> columns;
  for (int key_head = 0; key_head < op.key_heads; ++key_head) {
    for (int column = 0; column < op.value_heads * op.value_width; ++column) {
      if (op.key_head_of(column / op.value_width) == key_head) {
        columns.push_back(column);
      }
    }
  }
  return columns;
}

/// The file's keys, and which of its tensors they rotate.
class Rotation {
 public:
  Rotation(const Metadata& metadata, std::span<const Tensor> tensors)
      : keys_(metadata, {}, hadamard_prefix.substr(0, hadamard_prefix.size() - 1), {}) {
    check_form();
    block_ = keys_.count("block_size");
    keys_.require(std::has_single_bit(static_cast<unsigned>(block_)), "block_size",
                  "a power of two");
    read_signs();
    for (const std::string_view name : {"weight_names", "inverse_weight_names"}) {
      read_names(name, tensors);
    }
  }

  [[nodiscard]] bool groups_heads() const { return keys_.flag("gdn_v_grouped", false); }
  [[nodiscard]] int block() const { return block_; }

  /// Empty if there are none.
  [[nodiscard]] std::vector<float> signs_for(const Tensor& tensor) const {
    keys_.require(tensor.columns() % block_ == 0, "block_size",
                  fmt::format("a divisor of {}'s {} columns", tensor.name, tensor.columns()));
    const auto found = signs_.find(tensor.columns());
    keys_.require(signs_.empty() || found != signs_.end(), "sign_widths",
                  fmt::format("a list that has {}, for {}", tensor.columns(), tensor.name));
    return signs_.empty() ? std::vector<float>() : found->second;
  }

  /// Whether these are rows of a rotated tensor. They then count as served.
  bool claim(const Tensor& rows) {
    const auto after = listed_.upper_bound(rows.bytes.data());
    if (after == listed_.begin()) {
      return false;
    }
    Listed& listed = std::prev(after)->second;
    if (!std::less()(rows.bytes.data(), std::to_address(listed.tensor->bytes.end()))) {
      return false;
    }
    listed.served[rows.bytes.data()] = rows.bytes.size();
    return true;
  }

  void require_served(const ModelReader& reader) const {
    for (const auto& [start, listed] : listed_) {
      std::size_t bytes = 0;
      for (const auto& part : listed.served) {
        bytes += part.second;
      }
      if (reader.has_tensor(listed.tensor->name) && bytes < listed.tensor->bytes.size()) {
        refuse(listed.tensor->name, "is rotated");
      }
    }
  }

  [[noreturn]] void refuse(std::string_view tensor, std::string_view finding) const {
    throw UnsupportedError("{}: by {}, {} {}, which Kamerton cannot run; choose another model",
                           keys_.metadata().source(), keys_.key("weight_names"), quote(tensor),
                           finding);
  }

 private:
  struct Listed {
    const Tensor* tensor = nullptr;
    std::map<const std::byte*, std::size_t> served;  ///< The size of each part, by its start.
  };

  [[nodiscard]] std::string_view text(std::string_view name) const {
    return keys_.metadata().get<std::string_view>(keys_.key(name), "");
  }

  void check_form() const {
    constexpr auto known = std::to_array<std::string_view>(
        {"axis", "block_size", "gdn_v_grouped", "inverse_weight_names", "sign_mode", "sign_values",
         "sign_widths", "tied_output", "transform", "version", "weight_names"});
    for (const MetadataEntry& entry : keys_.metadata().entries()) {
      if (entry.key.starts_with(hadamard_prefix)) {
        const std::string_view name = std::string_view(entry.key).substr(hadamard_prefix.size());
        keys_.require_supported(std::ranges::count(known, name) > 0, name);
      }
    }
    keys_.require_supported(keys_.count("version") <= 2, "version");
    keys_.require_supported(text("transform") == "normalized-sylvester-walsh-hadamard",
                            "transform");
    keys_.require_supported(text("axis") == "input-last-dimension", "axis");
    keys_.require_supported(text("sign_mode") == "identity" || text("sign_mode") == "explicit",
                            "sign_mode");
  }

  /// One vector for each width, end to end.
  void read_signs() {
    if (text("sign_mode") == "identity") {
      return;
    }
    const Metadata& metadata = keys_.metadata();
    const std::vector<float> values = metadata.get_array<float>(keys_.key("sign_values"));
    keys_.require(std::ranges::all_of(values, [](float sign) { return std::abs(sign) == 1; }),
                  "sign_values", "a list of 1 and -1");
    std::span rest(values);
    for (const std::int64_t width : metadata.get_array<std::int64_t>(keys_.key("sign_widths"))) {
      keys_.require(width > 0 && width <= std::ssize(rest) && !signs_.contains(width),
                    "sign_widths", "a list of distinct widths that add up to the number of signs");
      signs_[width].assign(rest.begin(), rest.begin() + width);
      rest = rest.subspan(width);
    }
    keys_.require(rest.empty() && !signs_.empty(), "sign_values",
                  "as long as the widths add up to");
  }

  void read_names(std::string_view key, std::span<const Tensor> tensors) {
    if (key != "weight_names" && !keys_.metadata().contains(keys_.key(key))) {
      return;
    }
    for (const auto name : keys_.metadata().get_array<std::string_view>(keys_.key(key))) {
      const auto tensor = std::ranges::find(tensors, name, &Tensor::name);
      keys_.require(tensor != tensors.end(), key,
                    fmt::format("a list of the file's tensors, which lack {}", quote(name)));
      listed_[tensor->bytes.data()].tensor = &*tensor;
    }
  }

  ModelReader keys_;
  int block_ = 0;
  std::map<std::int64_t, std::vector<float>> signs_;  ///< By width.
  std::map<const std::byte*, Listed> listed_;         ///< By where each starts.
};

/// Copies a program's ops, with a Hadamard op beside each that has rotated weights.
class Rotator {
 public:
  Rotator(Rotation& rotation, Program& program) : rotation_(rotation), program_(program) {}

  void run() {
    std::vector<int> new_index;
    for (Op& op : std::exchange(program_.ops, {})) {
      new_index.push_back(program_.all().end);
      if (auto* linear = std::get_if<LinearOp>(&op)) {
        add_linear(std::move(*linear));
      } else if (auto* embed = std::get_if<EmbedOp>(&op)) {
        add_embed(std::move(*embed));
      } else {
        program_.ops.push_back(std::move(op));
      }
    }
    new_index.push_back(program_.all().end);
    const auto move = [&](OpRange& range) {
      range = {new_index[range.begin], new_index[range.end]};
    };
    std::ranges::for_each(program_.layers, move);
    std::ranges::for_each(program_.entry_points, move, &EntryPoint::ops);
  }

 private:
  ActivationId rotated_rows(std::int64_t width) {
    const auto [found, is_new] =
        activations_.try_emplace(width, static_cast<ActivationId>(program_.activations.size()));
    if (is_new) {
      program_.activations.push_back({"rotated", static_cast<int>(width)});
    }
    return found->second;
  }

  void add_embed(EmbedOp op) {
    if (!rotation_.claim(op.table)) {
      program_.ops.emplace_back(std::move(op));
      return;
    }
    if (op.positions || !op.bias.empty() || op.accumulates) {
      rotation_.refuse(op.table.name, "is rotated and has other rows added to it");
    }
    HadamardOp inverse{.input = rotated_rows(op.table.columns()),
                       .block = rotation_.block(),
                       .after = rotation_.signs_for(op.table),
                       .output = op.output};
    op.output = inverse.input;
    program_.ops.emplace_back(std::move(op));
    program_.ops.emplace_back(std::move(inverse));
  }

  void add_linear(LinearOp op) {
    std::vector<Tensor*> plain;
    for (Projection& projection : op.projections) {
      if (!rotation_.claim(projection.weights)) {
        plain.push_back(&projection.weights);
      }
    }
    if (plain.size() < op.projections.size()) {
      const Tensor& first = op.projections.front().weights;
      HadamardOp forward{.input = op.input,
                         .norm = std::exchange(op.norm, std::nullopt),
                         .sources = sources_of(op),
                         .before = rotation_.signs_for(first),
                         .block = rotation_.block(),
                         .output = rotated_rows(first.columns())};
      for (Tensor* matrix : plain) {
        if (matrix->rows() > most_rows_to_rotate) {
          rotation_.refuse(matrix->name, "is not rotated and shares its input with some that are");
        }
        *matrix = rotate_rows(*matrix, forward);
      }
      op.input = forward.output;
      program_.ops.emplace_back(std::move(forward));
    }
    program_.ops.emplace_back(std::move(op));
  }

  /// Columns cannot be reordered once they are rotated, so the matrix after a delta rule may have
  /// kept the checkpoint's order of heads.
  [[nodiscard]] std::vector<int> sources_of(const LinearOp& op) const {
    if (!rotation_.groups_heads() || !op.projections[0].weights.name.ends_with(".ssm_out.weight")) {
      return {};
    }
    const auto mixer = std::ranges::find_if(
        program_.ops.rbegin(), program_.ops.rend(),
        [](const Op& earlier) { return std::holds_alternative<DeltaNetOp>(earlier); });
    return mixer != program_.ops.rend() ? grouped_columns(std::get<DeltaNetOp>(*mixer))
                                        : std::vector<int>();
  }

  Rotation& rotation_;
  Program& program_;
  std::map<std::int64_t, ActivationId> activations_;  ///< By width.
};

}  // namespace

void apply_hadamard_keys(const ModelReader& reader, std::span<const Tensor> tensors,
                         Program& program) {
  const Metadata& metadata = reader.metadata();
  if (std::ranges::none_of(metadata.entries(), [](const MetadataEntry& entry) {
        return entry.key.starts_with(hadamard_prefix);
      })) {
    return;
  }
  Rotation rotation(metadata, tensors);
  Rotator(rotation, program).run();
  rotation.require_served(reader);
}

}  // namespace kamerton
