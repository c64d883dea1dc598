#pragma once

#include <array>
#include <cmath>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/safetensors.h"
#include "hub/convert/source_model.h"

namespace kamerton::hub {

/// Fastest dimension first.
using Shape = std::vector<std::int64_t>;

/// Makes an Order for a dimension of the given length, once a tensor has vouched for that length.
using Reorder = std::function<Order(std::int64_t length)>;

struct TensorEdits {
  Reorder rows;  ///< Of a vector, its elements.
  Reorder columns;
  /// For a vector, or a small matrix that keeps its order: applied to each element.
  std::function<float(float)> value;
  std::int64_t skipped_rows = 0;  ///< Of a matrix: the first so many are left out.
};

/// Checkpoints store the logarithm of how fast a recurrent state fades.
inline float decay_rate_of(float logarithm) {
  return -std::exp(logarithm);
}

/// The same rows of a matrix, or of each matrix in a stack.
struct Slices {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  bool transposed = false;
};

/// Gives each tensor that config.json calls for its GGUF name, and accounts for all the others.
/// A checkpoint's names are given without the prefix of its text model, such as "model.".
class TensorMapper {
 public:
  /// What has become of one of the checkpoint's tensors.
  struct Mapping {
    std::string to;
    TensorEdits edits;
  };

  /// For no checkpoint: it only takes note of the mappings.
  TensorMapper() : absent_bytes_(std::numeric_limits<std::uint64_t>::max()) {}
  /// With `absent_bytes`, the weights are not in the folder yet, and their files have that size.
  /// Only that size and the names in an index are then checked, and the tensors come out empty.
  TensorMapper(const std::filesystem::path& folder, std::optional<std::uint64_t> absent_bytes);

  /// Adds the token table, and learns the text model's prefix from where it is.
  void add_token_table(const std::string& from, const Shape& shape);
  /// A tied matrix is not added, although some checkpoints store it twice.
  void add_output(const Shape& shape, bool tied);

  /// The tensor may have further dimensions of one, which it loses.
  void add(const std::string& from, std::string to, const Shape& shape,
           const TensorEdits& edits = {});
  /// The weight, and the bias if there should be one.
  void add_linear(const std::string& from, const std::string& to, const Shape& shape,
                  bool has_bias = false, const TensorEdits& edits = {});
  /// The same for a part of a head, which lies outside the text model and lacks its prefix.
  void add_head(const std::string& from, const std::string& to, const Shape& shape, bool has_bias);
  /// Without a shape, they are a vector.
  void add_values(std::string to, std::span<const float> values, Shape shape = {});
  /// Adds those of a matrix's rows that `pick` lists. An adapter cannot change such a matrix.
  void add_rows(const std::string& from, std::string to, const Shape& shape, const Reorder& pick);
  /// The same for slices. A stack may be stored as one matrix.
  void add_slices(const std::string& from, std::string to, const Shape& shape,
                  const Slices& slices);
  /// Adds two matrices of that shape as one that takes both their inputs.
  void add_side_by_side(const std::string& left, const std::string& right, std::string to,
                        const Shape& shape);
  /// Adds a vector as a matrix of that shape.
  void add_matrix_of_vector(const std::string& from, std::string to, const Shape& shape);
  /// Adds a table with as many rows as it has, which may be stored as `from`.shard_N.weight. No
  /// part of it is read before it is written.
  void add_shards(const std::string& from, std::string to, std::int64_t columns);
  /// For a small tensor that the caller rearranges. The weights must not be absent.
  std::vector<float> take_floats(const std::string& from, const Shape& shape);
  /// Zeros, where the weights are absent.
  std::vector<std::uint64_t> take_integers(const std::string& from, std::size_t count);
  /// Stacks the experts' matrices, whether they are stored one by one under the three `names` (of
  /// gate, up and down) or already stacked. `shape` is the up stack's. With no name for
  /// a gate, there is none.
  void add_experts(const std::string& from, const std::string& block, const Shape& shape,
                   const std::array<std::string_view, 3>& names);

  /// The same for gpt-oss, whose stacked matrices are transposed and have biases, and whose gate
  /// and up take turns in one of them.
  void add_interleaved_experts(const std::string& from, const std::string& block,
                               const Shape& shape);

  [[nodiscard]] const std::string& text_prefix() const { return prefix_; }
  /// Whether any whole name starts so.
  [[nodiscard]] bool has_any(std::string_view start) const;
  /// Maps a part that the model can do without. `prefix` stands in for the text model's during
  /// `add_tensors`. For a part that is incomplete or misshapen, it throws FileError and has added
  /// nothing.
  void add_part(std::string prefix, const std::function<void()>& add_tensors);

  /// Marks the tensors whose names start with `prefix` as no part of the model.
  void leave_out(std::string_view prefix);
  /// The same, within the text model.
  void leave_out_own(std::string_view prefix) { leave_out(prefix_ + std::string(prefix)); }
  /// The same, with no note, for every tensor that has none of these prefixes.
  void leave_out_all_but(std::span<const std::string> prefixes);
  /// Moves the tensors into `model`. Throws UnsupportedError for one that is left over. If the text
  /// model is `one_part` of the checkpoint, the other parts are left out.
  void finish(std::string_view model_type, bool one_part, SourceModel& model);

  /// By a whole name, with any of the usual prefixes. Null for an expert's, or an unknown one.
  [[nodiscard]] const Mapping* find_mapping(std::string_view name) const;

 private:
  Tensor take(const std::string& name, const Shape& shape);
  /// As `take`, for a stack that may be stored as one matrix.
  Tensor take_stack(const std::string& name, const Shape& shape);
  /// Qwen3-VL's published stacks have an output in each column.
  void add_transposed_experts(const std::string& stem, const std::string& block,
                              const Shape& shape);
  /// Adds every `step`th column of each matrix, from `first`, as its rows. Returns their order.
  const Order& add_transposed_stack(const Tensor& whole, std::string to, std::int64_t outputs,
                                    std::int64_t first, std::int64_t step);
  void count_absent(const Shape& shape);

  std::string source_;
  std::optional<std::uint64_t> absent_bytes_;  ///< Less what the tensors so far need at least.
  TensorSet stored_;
  IntegerLists integers_;  ///< Those that have not been taken.
  std::string prefix_;
  std::set<std::string> used_;
  std::size_t left_out_ = 0;
  std::vector<SourceTensor> tensors_;
  std::map<std::string, Mapping, std::less<>> mappings_;  ///< By name, without its prefix.
};

}  // namespace kamerton::hub
