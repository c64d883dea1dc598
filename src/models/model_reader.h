#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/metadata.h"
#include "models/model.h"
#include "program/ops.h"

namespace kamerton {

/// A tensor's shape for people to read, fastest dimension first: "576 x 49152".
std::string format_shape(std::span<const std::int64_t> shape);

/// Consecutive outputs of a projection.
Projection rows_of(const Projection& whole, std::int64_t first, std::int64_t count);

/// For a matrix whose rows are equal groups, each with a run of each of these lengths in turn: a
/// copy that has every group's first run, then every group's second, and so on.
Tensor gather_runs(const Tensor& matrix, std::span<const std::int64_t> lengths);

/// Gives a tensor bytes of its own.
void adopt_bytes(Tensor& tensor, std::vector<std::byte> bytes);

/// The same weights in F32.
Tensor in_floats(Tensor tensor);

/// Appends whole blocks of a format that has an encoder.
void append_encoded(WeightFormat format, std::span<const float> weights,
                    std::vector<std::byte>& bytes);

/// A family's view of a model file. Keys are given without the family's prefix, and every value and
/// shape is checked as it is read: a fault throws FileError, naming the key or the tensor.
class ModelReader {
 public:
  /// Keeps sums of a few widths, and contexts rounded up to pages, within an int.
  static constexpr int max_count = std::numeric_limits<int>::max() / 8;

  ModelReader(const Metadata& metadata, std::span<const Tensor> tensors, std::string_view family,
              const RopeOverrides& rope);

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] const RopeOverrides& rope_overrides() const { return rope_; }
  /// "block_count" becomes "llama.block_count".
  [[nodiscard]] std::string key(std::string_view name) const;

  /// A positive whole number. Without a fallback, the key is required.
  [[nodiscard]] int count(std::string_view name, std::optional<int> fallback = {}) const;
  /// 0 if the key is absent.
  [[nodiscard]] int count_or_zero(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name, bool fallback) const;
  [[nodiscard]] bool is_list(std::string_view name) const;
  /// One layer's entry in a list of whole numbers from 0 up, or of flags.
  [[nodiscard]] int in_layer(std::string_view name, int layer) const;
  /// A positive number for one layer, from such a list or from one number for all.
  [[nodiscard]] int count_in(std::string_view name, int layer) const;
  /// `block_count`, less the blocks that are left out.
  [[nodiscard]] int layers() const { return count("block_count") - blocks_left_out_; }
  /// Set if the file says that the model is for embeddings.
  [[nodiscard]] std::optional<Pooling> pooling(std::string_view name = "pooling_type") const;
  /// Whether the file has a reranker's head, whatever its keys say.
  [[nodiscard]] bool ranks() const { return has_tensor("cls.output.weight"); }
  /// A positive finite number.
  [[nodiscard]] float number(std::string_view name, std::optional<float> fallback = {}) const;
  /// 0 if the key is absent, which some files also write to mean that it is unset.
  [[nodiscard]] float number_or_zero(std::string_view name) const;
  /// Throws FileError, saying what the key's value must be, unless `condition` holds.
  void require(bool condition, std::string_view name, std::string_view must_be) const;
  /// Throws UnsupportedError, naming the key and its value, unless `condition` holds.
  void require_supported(bool condition, std::string_view name) const;

  [[nodiscard]] bool has_tensor(std::string_view name) const { return tensors_.contains(name); }
  [[nodiscard]] bool has_tensors(std::string_view prefix) const;
  [[nodiscard]] bool has_tensor_ending(std::string_view suffix) const;
  [[nodiscard]] std::size_t tensor_count() const { return tensors_.size(); }
  [[nodiscard]] const std::vector<std::int64_t>& shape_of(std::string_view name) const {
    return find(name).shape;
  }
  void require_tensor(std::string_view name) const { (void)find(name); }
  /// Forgets the tensors whose names start with `prefix`, since they are no part of the text model.
  void leave_out(std::string_view prefix);
  /// `nextn_predict_layers`: how many of the last blocks are for multi-token prediction.
  [[nodiscard]] int declared_draft_blocks() const;
  /// The first of those is kept, but is no layer, if it is a draft head that is wanted.
  void leave_out_last_blocks(int count);
  void want_draft_head() { wants_head_ = true; }
  /// Whether block `layers()` is a draft head that is wanted.
  [[nodiscard]] bool has_draft_head() const;
  /// Of a draft head that has been left out.
  [[nodiscard]] std::size_t head_tensor_count() const { return head_tensors_; }

  /// `shape` has the fastest dimension first. In a scaled format, it comes with its scales.
  Tensor tensor(std::string_view name, std::vector<std::int64_t> shape);
  /// A matrix with as many rows as the file gives it.
  Tensor table(std::string_view name, int width);
  /// A table with a row for each token, which settles the size of the vocabulary.
  Tensor token_table(std::string_view name, int width);
  Tensor matrix(std::string_view name, std::int64_t rows, std::int64_t columns);
  /// In F32, whatever its format in the file.
  Tensor float_matrix(std::string_view name, std::int64_t rows, std::int64_t columns);
  ChannelConv conv(std::string_view name, std::string_view taps_key, std::int64_t channels);
  std::vector<float> vector(std::string_view name, std::int64_t length);
  /// A small matrix, row by row.
  std::vector<float> floats(std::string_view name, std::int64_t rows, std::int64_t columns);
  /// The rates at which a recurrent state fades, none of which may be positive.
  std::vector<float> decay_rates(std::string_view name, const std::vector<std::int64_t>& shape);
  /// `stem`.weight, and `stem`.bias if the file has it.
  Projection projection(const std::string& stem, std::int64_t rows, std::int64_t columns);

  /// One of two matrices that a file may merge.
  struct Part {
    std::string stem;
    std::int64_t rows;
  };
  /// The two parts' projections. If the file has `merged`, they are its rows, in that order.
  std::array<Projection, 2> projections(const std::string& merged, const Part& first,
                                        const Part& second, std::int64_t columns);
  /// The same for two stacks of `shape`, whose merged form has both parts within each matrix.
  std::array<Tensor, 2> stacks(const std::string& merged, const std::string& first,
                               const std::string& second, const std::vector<std::int64_t>& shape);
  /// A matrix for `count` inputs of one width side by side, as a copy of its columns for each.
  /// They are in F16 if a block of the file's format spans two inputs.
  std::vector<Tensor> column_parts(std::string_view name, std::int64_t rows, std::int64_t width,
                                   std::int64_t count);

  /// Throws UnsupportedError if a tensor was never read: the program would not be the file's model.
  void check_all_used() const;

 private:
  [[nodiscard]] const Tensor& find(std::string_view name) const;
  std::vector<float> take_scales(const Tensor& weights);
  const Tensor& take(std::string_view name, const std::vector<std::int64_t>& shape);

  const Metadata& metadata_;
  std::string_view family_;
  RopeOverrides rope_;
  int blocks_left_out_ = 0;
  bool wants_head_ = false;
  bool has_input_scales_ = false;
  std::size_t head_tensors_ = 0;
  std::map<std::string_view, const Tensor*> tensors_;
  std::set<std::string_view> unused_;
};

}  // namespace kamerton
