#pragma once

#include <array>
#include <span>

#include "backends/cuda/kernels/exact_math.h"
#include "backends/cuda/kernels/matrix.h"
#include "backends/cuda/kernels/matvec_plan.h"
#include "program/ops.h"

/// The kernels behind Linear.
namespace kamerton::cuda {

/// Rows of floats, with the norm to apply to them.
struct Input {
  float* rows = nullptr;
  int width = 0;
  const float* norm_weight = nullptr;  ///< Null for no norm.
  float epsilon = 0;
  /// If not null, each token's row, or -1 for a token to skip.
  const int* sources = nullptr;
};

struct Part {
  Matrix matrix;
  const float* bias = nullptr;
  int first_output = 0;           ///< The output column of the matrix's first row.
  std::size_t expert_bytes = 0;   ///< From one expert's matrix to the next.
  std::size_t expert_biases = 0;  ///< The same for its biases, in floats.
};

/// A stage's account of its requests to the CPU, in the device's memory. Each holds a request's
/// number.
struct RequestCounts {
  std::uint32_t asked = 0;
  /// Reads of one word of the host's memory queue up. So one thread watches for the answer, and
  /// tells the others.
  std::uint32_t watched = 0;
  std::uint32_t answered = 0;
};

/// Where the CPU leaves its share of the experts' results: see host/mailbox.h.
struct HostResults {
  const float* results = nullptr;
  const std::uint32_t* answered = nullptr;
  RequestCounts* counts = nullptr;
};

/// The rows of a Route op's output.
struct ExpertChoice {
  /// What `multiply_vector` takes in place of an expert: one that the CPU runs, or one to leave
  /// out.
  static constexpr int on_host = -1;
  static constexpr int left_out = -2;

  const float* route = nullptr;
  int used = 0;
  const float* shared = nullptr;  ///< The shared expert's results, if there is one.
  HostResults host;

  [[nodiscard]] constexpr const float* row(int token) const {
    return route + static_cast<std::ptrdiff_t>(token) * (2 * used + 1);
  }
  [[nodiscard]] constexpr int expert(int token, int rank) const {
    return static_cast<int>(row(token)[rank]);
  }
  /// Rank `used` is the shared expert.
  [[nodiscard]] constexpr float weight(int token, int rank) const {
    return row(token)[used + rank];
  }
};

/// Matrices that one launch applies to one input. They are all of coded formats, all of other
/// quantised ones, or all of one float format; the two parts of a gate share their format. Only
/// `finish_products` and `cross_bridge` have every epilogue: see `has_common_epilogue`.
struct Product {
  std::array<Part, LinearOp::max_projections> parts;
  int part_count = 0;
  Epilogue epilogue = Epilogue::store;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  Gating gating;  ///< For silu and gelu.
  float* output = nullptr;
  int output_width = 0;
  /// Null, or [token][the parts' rows side by side], which join the sums before the norm's RMS
  /// factor. Only `multiply_few_rows` takes them, and `multiply_vector` for coded formats.
  const float* addends = nullptr;
  /// Null, or for a batch each token's expert, with -1 for a token to skip.
  const int* experts = nullptr;
  /// Null, or rows that multiply the results of the activate epilogue.
  const float* factors = nullptr;
  int factor_pitch = 0;

  constexpr void set_nonlinearity(Nonlinearity kind) {
    nonlinearity = kind;
    gating = kind == Nonlinearity::silu ? Gating{} : Gating::gelu();
  }

  [[nodiscard]] constexpr bool gated() const { return epilogue == Epilogue::gate; }
  [[nodiscard]] constexpr bool activates() const { return epilogue == Epilogue::activate; }
  /// Whether it makes the hidden rows of a feed-forward block.
  [[nodiscard]] constexpr bool nonlinear() const { return gated() || activates(); }
  [[nodiscard]] constexpr bool coded() const { return parts[0].matrix.coded; }

  /// Whether the products' own kernels have its epilogue.
  [[nodiscard]] constexpr bool has_common_epilogue() const {
    const bool squares = nonlinearity == Nonlinearity::squared_relu;
    return activates() ? squares && factors == nullptr
                       : !gated() || (!squares && nonlinearity != Nonlinearity::gelu_erf);
  }

  [[nodiscard]] constexpr int rows() const {
    int count = 0;
    for (int part = 0; part < part_count; ++part) {
      count += parts[part].matrix.rows;
    }
    return count;
  }

  [[nodiscard]] constexpr int largest_tile_bytes() const {
    int bytes = 0;
    for (int part = 0; part < part_count; ++part) {
      bytes = parts[part].matrix.tile_bytes > bytes ? parts[part].matrix.tile_bytes : bytes;
    }
    return bytes;
  }

  /// How many bands of `tiles` row tiles cover the matrices. A gate's band is half from each.
  [[nodiscard]] constexpr int bands(int tiles) const {
    if (gated()) {
      return divide_up(parts[0].matrix.row_tiles(), tiles / 2);
    }
    int count = 0;
    for (int part = 0; part < part_count; ++part) {
      count += divide_up(parts[part].matrix.row_tiles(), tiles);
    }
    return count;
  }
};

// One token.

struct Rider;

/// See tile_stream.cuh. Bulk copies need sm_90.
enum class MatvecLoads { direct, staged, bulk };

struct MatvecTuning {
  int warps = 0;  ///< 0 to choose by the size of the product.
  MatvecLoads loads = MatvecLoads::direct;
  /// Leave room for the next kernel to start beside this one.
  bool share_multiprocessor = false;
};

/// With a choice of experts, a nonlinear product stores each expert's row, times its weight,
/// `output_width` after the last. Any other product takes those rows as its input, and sums the
/// experts' results and their weighted biases. The input must pass `matvec_holds`. Each token reads
/// its weights for itself.
void multiply_vector(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
                     const Input& input, const Product& product, Lookahead lookahead,
                     const Rider& rider, const ExpertChoice& choice = {}, int tokens = 1);

/// How `multiply_vector` shares a product out, which is all that its bits depend on.
struct MatvecShares {
  int threads = 0;
  SumOrder order;
};
MatvecShares find_shares(const Hardware& hardware, const MatvecTuning& tuning, const Input& input,
                         const Product& product, const ExpertChoice& choice);

/// Float matrices, for a few tokens, or for any number without cuBLAS. A token's results do not
/// depend on the others.
void multiply_floats(Stream& stream, const Input& input, int tokens, const Product& product);

// Several tokens: the input is first normalised and converted into an operand, once.

enum class OperandLayout {
  int8,      ///< Scaled, then as bytes with a scale per 32, for `multiply_int8`.
  swizzled,  ///< Scaled halves, for `multiply_wgmma`.
  plain,     ///< Scaled halves in rows of `padded_width`, for cuBLAS.
};

/// The tokens that one block multiplies, and by which expert.
struct TokenBlock {
  int first;
  int end;  ///< May lie beyond the block.
  int expert;
};

/// A list that an earlier kernel made.
struct TokenBlocks {
  const TokenBlock* blocks = nullptr;
  const int* count = nullptr;
  int most = 0;
};

struct Operand {
  std::byte* data = nullptr;
  float* token_scales = nullptr;  ///< What each token's products must be multiplied by.
  int tokens = 0;
  TokenBlocks listed;  ///< Without a list, blocks take the tokens in order.
  /// Halves are scaled so that a row's largest is the inverse of this: an outlier cannot overflow,
  /// and values a hundred million times smaller are still normal numbers.
  float scale_per_largest = 1.0F / 16384;

  [[nodiscard]] constexpr int most_blocks(int block_tokens) const {
    return listed.blocks != nullptr ? listed.most : divide_up(tokens, block_tokens);
  }

  /// Room for any layout, and for a last tile that overhangs the tokens.
  static constexpr std::size_t bytes(int tokens, int width) {
    const auto row_bytes = static_cast<std::size_t>(round_up(width, tile_columns)) * 2;
    return round_up(tokens, 8) * row_bytes + (std::size_t{64} << 10);
  }
};

/// What `multiply_few_rows` may need as `partials`.
std::size_t few_rows_partial_floats(const Hardware& hardware, const MatvecTuning& tuning,
                                    const Input& input, const Product& product);
/// Gives each of up to `max_decode_rows` tokens the bits that `multiply_vector` would, in one pass
/// over the weights. It fills the operand itself.
void multiply_few_rows(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
                       const Input& input, const Operand& operand, float* partials,
                       const Product& product, Lookahead lookahead, const Rider& rider);

/// The outputs that one block computes.
struct BlockShape {
  int rows = 0;
  int tokens = 0;

  bool operator==(const BlockShape&) const = default;
};

/// Shapes with this many rows have a kernel of their own.
inline constexpr int large_int8_rows = 256;

std::span<const BlockShape> int8_shapes();
/// Whether the card has a kernel of that shape for such tiles, and the shared memory for it. Coded
/// formats have only some of the shapes, since each multiplies their many decoders.
bool int8_suits(const Hardware& hardware, BlockShape shape, int tile_bytes, bool coded);
void multiply_int8(Stream& stream, const Hardware& hardware, BlockShape shape,
                   const Operand& operand, const Product& product);

/// Empty unless the module holds code for sm_90a.
std::span<const BlockShape> wgmma_shapes(bool coded = false);
/// With several `splits` of the columns, each stores its products after those of the one before.
void multiply_wgmma(Stream& stream, const Hardware& hardware, BlockShape shape, int splits,
                    const Operand& operand, const Product& product);

/// [split][token][the parts' rows side by side]. A product is the sum over the splits.
struct RawProducts {
  float* values = nullptr;
  int stride = 0;
  int splits = 1;
};

/// The same matrices, with no biases and no epilogue.
constexpr Product unfinished(const Product& product, RawProducts raw) {
  Product bare{.output = raw.values, .output_width = raw.stride, .experts = product.experts};
  for (int index = 0; index < product.part_count; ++index) {
    bare.parts[index] = {product.parts[index].matrix, nullptr, bare.rows(),
                         product.parts[index].expert_bytes};
    ++bare.part_count;
  }
  return bare;
}

/// First adds `addends` to the input, in place, unless they are null. That finishes the product
/// before, if it only adds to this input.
void prepare_operand(Stream& stream, const Input& input, RawProducts addends, OperandLayout layout,
                     const Operand& operand);

/// Applies the token scales (unless null), the biases and the epilogue.
void finish_products(Stream& stream, RawProducts raw, const float* token_scales, int tokens,
                     const Product& product);

}  // namespace kamerton::cuda
