#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/backend.h"
#include "backends/cpu/kernels/conformer_tasks.h"
#include "backends/cpu/kernels/mixer_tasks.h"
#include "backends/cpu/layout.h"

/// The table of kernels that each instruction set fills in. Only plain data crosses it, and each
/// set's code lives in its own namespace, so no function built for one CPU can run on another.
namespace kamerton::cpu {

/// Rows of input in the form that one ProductKernel reads, as [span][token][span_bytes].
struct PreparedInput {
  std::byte* bytes = nullptr;
  std::size_t span_stride = 0;
};

/// Prepared inputs and sums have room for a whole number of these, which AMX works in.
inline constexpr int token_padding = 32;
inline constexpr std::size_t product_scratch_bytes = std::size_t{64} << 10;

struct ProductTask {
  Band band;            ///< Any whole spans of one, and the part span that ends it.
  PreparedInput input;  ///< From its first token: see Kernels::token_multiple.
  int tokens = 0;
  float* sums = nullptr;         ///< [tokens][band_rows]
  bool accumulate = false;       ///< Add to the sums, instead of overwriting them.
  std::byte* scratch = nullptr;  ///< product_scratch_bytes.
  int prefetch_bytes = 0;        ///< How far ahead of each stream to ask for weights.
  /// Input that a later task will need, which a kernel may fetch meanwhile.
  const std::byte* upcoming = nullptr;
  int upcoming_bytes = 0;
};

struct ProductKernel {
  std::size_t span_bytes = 0;
  /// Converts one row into `input`, which starts at that row's token.
  void (*prepare)(const float* row, int columns, PreparedInput input) = nullptr;
  void (*multiply)(const ProductTask& task) = nullptr;
};

/// How many rows of an adapter's `down` one ReduceTask takes at most.
inline constexpr int reduce_rows = 4;

/// outputs[token][row] = weights[row] . inputs[token], for rows that lie as a file holds them.
struct ReduceTask {
  const std::byte* weights = nullptr;  ///< [rows][columns]
  int rows = 0;
  int columns = 0;
  const float* inputs = nullptr;  ///< [tokens][columns]
  int tokens = 0;
  float* outputs = nullptr;
  std::size_t output_stride = 0;
};

/// sums += band * inputs, for a band of an adapter's `up`.
struct ExpandTask {
  Band band;
  const float* inputs = nullptr;
  std::size_t input_stride = 0;
  int tokens = 0;
  float* sums = nullptr;  ///< [tokens][band_rows]
  int prefetch_bytes = 0;
};

/// The two products of a LowRankTerm. Neither's bits depend on the number of tokens.
struct LowRankKernels {
  void (*reduce)(const ReduceTask& task) = nullptr;
  void (*expand)(const ExpandTask& task) = nullptr;
};

struct FormatKernels {
  ProductKernel product;
  /// Decodes one row of a band, exactly.
  void (*read_row)(const Band& band, int row, float* weights) = nullptr;
  LowRankKernels low_rank;  ///< Only for floats.
};

/// A band's sums on their way to the output of a Linear op.
struct EpilogueTask {
  Epilogue epilogue = Epilogue::store;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  int tokens = 0;
  int rows = 0;                        ///< At most band_rows.
  std::array<const float*, 2> sums{};  ///< [tokens][band_rows]; a gate has two.
  std::array<const float*, 2> bias{};  ///< [rows], or null.
  float* output = nullptr;
  std::size_t output_stride = 0;
  const ClampedSwiglu* clamped = nullptr;  ///< Null, or a gate's function instead.
};

/// One KV head of one op, across all pages. See KvCache for the layout.
struct CacheView {
  /// In page 0. Null in a cache of one kind of row, which lies as values do and serves as both.
  const std::byte* keys = nullptr;
  const std::byte* values = nullptr;
  std::size_t page_stride = 0;
  CacheFormats formats;
  int head_width = 0;
  int padded_width = 0;       ///< The head width, rounded up to whole panels.
  std::size_t row_bytes = 0;  ///< From one token's values to the next's.
};

/// Attention before the softmax's division, so that results over different pages can be merged.
struct PartialAttention {
  float* values = nullptr;  ///< [queries][value_width]: sum(exp(score - peak) * value).
  float* peaks = nullptr;   ///< [queries]
  float* totals = nullptr;  ///< [queries]: sum(exp(score - peak)).
};

/// Queries that share a KV head, against a range of their sequence's pages.
struct AttentionTask {
  CacheView cache;
  const PageId* pages = nullptr;
  int first_page = 0;
  int end_page = 0;
  const float* queries = nullptr;  ///< [query_count][head_width], already scaled.
  int query_count = 0;
  /// Query q is at position `first_position + q / queries_per_position`.
  int first_position = 0;
  int queries_per_position = 0;
  int lookback = 0;      ///< See AttentionOp.
  int ahead = 0;         ///< How many keys after its own a query may see.
  int length = 0;        ///< Where the keys end.
  int value_width = 0;   ///< How much of each row of values counts: whole panels.
  bool resumes = false;  ///< It adds to the result of an earlier task.
  PartialAttention result;
  float* scores = nullptr;      ///< Scratch: [query_count][page_tokens].
  float* expanded = nullptr;    ///< Scratch: [page_tokens * padded_width].
  float* transposed = nullptr;  ///< Scratch for Kernels::attend_whole: see `transposed_floats`.
};

/// Each query and each of a page's tokens takes at most twice its head, in groups of up to 64.
constexpr std::size_t transposed_floats(std::size_t queries, std::size_t padded_width) {
  constexpr std::size_t group = 64;
  return (queries + group + page_tokens) * 2 * padded_width + 2 * group * page_tokens;
}

/// How many spans a SpanTask scores at a time.
inline constexpr int span_block = page_tokens;

/// The scores of some rows of an Index op, for a range of their sequence's spans.
struct SpanTask {
  CacheView cache;
  const PageId* pages = nullptr;
  int span_tokens = 0;
  int first_span = 0;  ///< A multiple of `span_block`.
  int end_span = 0;
  const float* queries = nullptr;  ///< [rows][heads][head_width]
  int rows = 0;
  int heads = 0;
  float* scores = nullptr;  ///< From span 0 of the first row. Whole blocks are written.
  std::size_t score_stride = 0;
  float* products = nullptr;  ///< Scratch: [rows * heads][span_block].
  float* expanded = nullptr;  ///< Scratch: [padded_width][span_block].
};

struct Kernels {
  FormatKernels (*for_format)(WeightFormat format) = nullptr;
  /// Null, or a faster product for large batches. Its `multiply` is null for a format it lacks.
  ProductKernel (*large_product)(WeightFormat format) = nullptr;
  /// Null, or faster for many queries that see every key of an f16 cache, and no more exact than
  /// that cache. Its task does not resume.
  void (*attend_whole)(const AttentionTask& task) = nullptr;
  int token_multiple = 1;  ///< What a large product's first token must be a multiple of.
  void (*finish)(const EpilogueTask& task) = nullptr;
  /// RMS norm. `output` may be `input`.
  void (*normalize)(const float* input, const float* weight, float epsilon, int width,
                    float* output) = nullptr;
  /// Sets `output` to `input` times `factor`, or adds that to it.
  void (*scale)(const float* input, float factor, int count, float* output, bool adds) = nullptr;
  /// Splits whole runs into what survives a product's rounding to bytes, and the rest.
  void (*split_at_rounding)(const float* values, int count, float* rounded, float* rest) = nullptr;
  void (*round_to_halves)(const float* values, int count, std::byte* halves) = nullptr;
  /// Writes as many of these keys as it can do a square at a time to a page's `columns`, as f16,
  /// and returns how many.
  int (*transpose_to_halves)(const float* keys, std::size_t stride, int tokens, int width,
                             std::byte* columns) = nullptr;
  void (*attend)(const AttentionTask& task) = nullptr;
  void (*score_spans)(const SpanTask& task) = nullptr;
  void (*scale_by_sigmoids)(const float* gates, int count, float* values) = nullptr;
  float (*log_sum_exp)(const float* values, int count) = nullptr;
  /// The index of the first value above `threshold`, or `count`.
  int (*find_above)(const float* values, int count, float threshold) = nullptr;
  /// Reads the start of each panel of a band, as decoding would, and returns a checksum.
  std::uint32_t (*read_probe)(const Band& band, std::size_t bytes) = nullptr;
  /// Runs the multiplier flat out on registers, and returns how many operations that was.
  std::int64_t (*multiply_probe)(int rounds) = nullptr;
  MixerKernels mixers;
  ConformerKernels conformer;
  RowKernels rows;
};

/// Each is defined only where the build targets its architecture. Call one only on a CPU that has
/// its instructions.
// clang-format off
namespace portable { Kernels kernels(); }
namespace avx2 { Kernels kernels(); }
namespace avx_vnni { Kernels kernels(); }
namespace avx512 { Kernels kernels(); }
namespace amx { Kernels kernels(); }
namespace neon { Kernels kernels(); }
namespace neon_dotprod { Kernels kernels(); }
namespace neon_i8mm { Kernels kernels(); }
// clang-format on

}  // namespace kamerton::cpu
