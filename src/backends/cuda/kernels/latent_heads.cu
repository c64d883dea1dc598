// The products on either side of latent attention, which have a matrix for each head.
//
// A block takes some tokens of one head, and a slab of its matrix's rows. The tokens lie in shared
// memory as halves, and each warp streams its own rows of weights straight into fragments. With few
// tokens, a warp holds all its weights before the input exists. A token's sums have one order,
// however many others there are.
//
// Further blocks of the first product store the batch's entries in the cache, a warp for each.

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/head.cuh"
#include "backends/cuda/kernels/latent.h"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;
constexpr int row_pieces = latent_width / 8;

struct Arguments {
  LatentLayer layer;
  DeviceBatch batch;
  std::byte* rows;
  int product_blocks;
  Lookahead lookahead;
};

/// A warp multiplies `Fragments` of 16 tokens by `Groups` of eight rows, and has the weights of
/// `Steps` of 32 columns on their way at once.
template <int Fragments, int Groups, int Steps>
class HeadProduct {
 public:
  static constexpr int tokens = Fragments * 16;
  static constexpr int slab_rows = warps * Groups * 8;
  static_assert(HeadMatrices::slab_rows % slab_rows == 0);

  static int blocks(const HeadMatrices& matrices, int heads, int rows) {
    return divide_up(matrices.rows, slab_rows) * heads * divide_up(rows, tokens);
  }
  static int shared_bytes(const HeadMatrices& matrices) { return tokens * matrices.steps() * 64; }

  __device__ HeadProduct(const HeadMatrices& matrices, int heads, int rows)
      : matrices_(matrices), steps_(matrices.steps()) {
    const int slabs = divide_up(matrices.rows, slab_rows);
    slab = blockIdx.x % slabs;
    head = blockIdx.x / slabs % heads;
    first_token = blockIdx.x / slabs / heads * tokens;
    own_tokens = min(tokens, rows - first_token);
    first_row_ = slab * slab_rows + warp_index() * Groups * 8;
    weights_ = matrices.data + matrices.place(head, first_row_, 0) * 2 + lane_index() * 16;
    request(0);
  }

  /// `load(token, piece)` gives the input as halves, and `store(token, row, first, second)` takes
  /// the results of two rows. Tokens count from the batch's first.
  template <typename Load, typename Store>
  __device__ void run(std::byte* shared, const Load& load, const Store& store) {
    const int pieces = steps_ * 4;
#pragma unroll 4
    for (int index = threadIdx.x; index < own_tokens * pieces; index += threads) {
      const int token = index / pieces;
      const int piece = index % pieces;
      at<uint4>(shared, swizzled_index(token, piece, tokens) * 16) =
          piece * 8 < matrices_.columns ? load(first_token + token, piece) : uint4{};
    }
    __syncthreads();

    float sums[Fragments][Groups][4] = {};
    for (int first = 0; first < steps_; first += Steps) {
#pragma unroll
      for (int step = 0; step < Steps && first + step < steps_; ++step) {
        multiply(sums, shared, first + step, held_[step]);
        request(first + step + Steps, held_[step]);
      }
    }
#pragma unroll
    for (int i = 0; i < Fragments * 2 * Groups; ++i) {
      const int token = i / Groups * 8 + lane_index() / 4;
      const int row = first_row_ + i % Groups * 8 + lane_index() % 4 * 2;
      const float(&own)[4] = sums[i / Groups / 2][i % Groups];
      if (token < own_tokens && row < matrices_.rows) {
        store(first_token + token, row, own[i / Groups % 2 * 2], own[i / Groups % 2 * 2 + 1]);
      }
    }
  }

  int slab;
  int head;
  int first_token;
  int own_tokens;

 private:
  __device__ void request(int step, uint4 (&held)[Groups]) const {
#pragma unroll
    for (int group = 0; group < Groups && step < steps_; ++group) {
      held[group] = __ldg(&at<uint4>(weights_, (group * steps_ + step) * 512));
    }
  }

  __device__ void request(int first) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      request(first + step, held_[step]);
    }
  }

  __device__ static void multiply(float (&sums)[Fragments][Groups][4], const std::byte* shared,
                                  int step, const uint4 (&weights)[Groups]) {
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      const uint4 rows =
          load_matrices(matrix_row<tokens, true>(shared, i / 2 * 16, step * 4 + i % 2 * 2));
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        multiply_halves(sums[i / 2][group], rows, word_of(weights[group], i % 2 * 2),
                        word_of(weights[group], i % 2 * 2 + 1));
      }
    }
  }

  const HeadMatrices& matrices_;
  int steps_;
  int first_row_;
  const std::byte* weights_;
  uint4 held_[Steps][Groups];
};

/// A piece of a rotated query or key, from its element `first` on. Past its end lie zeros.
__device__ Piece rotate(const LatentLayer& layer, const float* values, int first,
                        uint32_t position) {
  if (first >= layer.rope_width) {
    return {};
  }
  const int pairs = layer.rope_width / 2;
  const bool adjacent = layer.pairing == RopePairing::adjacent;
  Piece piece;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int element = first + i;
    const bool second = adjacent ? i % 2 != 0 : element >= pairs;
    const int partner = element + (second ? -1 : 1) * (adjacent ? 1 : pairs);
    const int pair = adjacent ? element / 2 : min(element, partner);
    const float angle = angle_at(layer.turns[pair], position);
    piece.values[i] = layer.magnitude * fmaf(values[element], __cosf(angle),
                                             values[partner] * __sinf(second ? angle : -angle));
  }
  return piece;
}

/// A warp stores a row's entry. Tasks past the rows clear the rest of each prompt's last page, so
/// that attention can multiply whole pages.
__device__ void store_entry(const LatentLayer& layer, const DeviceBatch& batch, int task) {
  constexpr int turns = divide_up(row_pieces, warp_size);
  const bool clears = task >= batch.rows;
  int position = 0;
  PageId page = 0;
  if (!clears) {
    position = batch.positions[task];
    page = batch.words[reinterpret_cast<const PackedHeader*>(batch.words)->row_pages + task];
  } else if (const int prompt = (task - batch.rows) / page_tokens; prompt < batch.prompts.count) {
    const PackedSegment& segment = batch.prompts.segments[prompt];
    const int last = segment.position + segment.rows - 1;
    position = (task - batch.rows) % page_tokens;
    position = position > last % page_tokens ? position : -1;
    page = batch.words[segment.pages + last / page_tokens];
  } else {
    position = -1;
  }
  await_inputs();
  if (position < 0) {
    return;
  }

  Piece pieces[turns] = {};
  if (!clears) {
    const float* input = layer.latents + std::size_t{1} * task * (layer.rank + layer.rope_width);
    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      pieces[turn] = Piece::load_aligned(input, (turn * warp_size + lane_index()) * 8, layer.rank);
      squares += pieces[turn].sum_of_squares();
    }
    const float factor = rsqrtf(lanes_sum(squares) / layer.rank + layer.epsilon);
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int column = (turn * warp_size + lane_index()) * 8;
      if (column < layer.rank) {
        pieces[turn].multiply(Piece::load_aligned(layer.norm_weight, column, layer.rank));
        pieces[turn].scale(factor);
      } else {
        pieces[turn] = rotate(layer, input + layer.rank, column - layer.rank, position);
      }
    }
  }
  const Sheet<latent_width, true> sheet(layer.cache, page, 0);
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const StoredPiece stored = encode<true>(pieces[turn], layer.cache.format);
    if (const int piece = turn * warp_size + lane_index(); piece < row_pieces) {
      sheet.store(position % page_tokens, piece, stored);
    }
  }
}

__device__ std::byte* find_row(const Arguments& arguments, std::size_t token, int head) {
  return arguments.rows + (token * arguments.layer.heads + head) * latent_row_bytes;
}

template <typename Product>
__global__ void __launch_bounds__(threads, 2)
    absorb_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  const LatentLayer& layer = arguments.layer;
  const DeviceBatch& batch = arguments.batch;
  start_next_kernel();
  if (blockIdx.x >= arguments.product_blocks) {
    store_entry(layer, batch, (blockIdx.x - arguments.product_blocks) * warps + warp_index());
    return;
  }
  Product product(layer.key_up, layer.heads, batch.rows);
  const int plain_width = layer.key_up.columns;
  const auto query = [&](std::size_t token) {
    return layer.queries + (token * layer.heads + product.head) * (plain_width + layer.rope_width);
  };
  const auto scale = [&](int token) {
    return layer.scale * growth_at(layer.growth, batch.positions[token]);
  };
  await_inputs();
  // The last threads rotate, since the first may be all that load.
  const int rotated_pieces = row_pieces - layer.rank / 8;
  for (int index = threads - 1 - threadIdx.x;
       product.slab == 0 && index < product.own_tokens * rotated_pieces; index += threads) {
    const int token = product.first_token + index / rotated_pieces;
    const int first = index % rotated_pieces * 8;
    at<uint4>(find_row(arguments, token, product.head), (layer.rank + first) * 2) =
        rotate(layer, query(token) + plain_width, first, batch.positions[token])
            .to_halves(scale(token));
  }
  product.run(
      shared,
      [&](int token, int piece) {
        return Piece::load_aligned(query(token), piece * 8, plain_width).to_halves(scale(token));
      },
      [&](int token, int row, float first, float second) {
        at<uint32_t>(find_row(arguments, token, product.head), row * 2) =
            pack_halves(first, second);
      });
}

template <typename Product>
__global__ void __launch_bounds__(threads, 2)
    expand_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  const LatentLayer& layer = arguments.layer;
  start_next_kernel();
  if (blockIdx.x >= arguments.product_blocks) {
    await_inputs();
    return;
  }
  Product product(layer.value_up, layer.heads, arguments.batch.rows);
  await_inputs();
  product.run(
      shared,
      [&](int token, int piece) {
        return at<uint4>(find_row(arguments, token, product.head), piece * 16);
      },
      [&](std::size_t token, int row, float first, float second) {
        float* output = layer.output + (token * layer.heads + product.head) * layer.value_up.rows;
        *reinterpret_cast<float2*>(output + row) = {first, second};
      });
  prefetch_share(arguments.lookahead, blockIdx.x * warps + warp_index(),
                 arguments.product_blocks * warps);
}

using ManyTokens = HeadProduct<4, 4, 2>;
constexpr int few_tokens = 32;

template <typename Product>
void absorb(Stream& stream, Arguments arguments, const ChainLink& link) {
  const LatentLayer& layer = arguments.layer;
  const DeviceBatch& batch = arguments.batch;
  arguments.product_blocks = Product::blocks(layer.key_up, layer.heads, batch.rows);
  const int storing_blocks = divide_up(batch.rows + batch.prompts.count * page_tokens, warps);
  stream.launch(absorb_kernel<Product>,
                link.pad({dim3(arguments.product_blocks + storing_blocks), threads,
                          Product::shared_bytes(layer.key_up)}),
                arguments);
}

template <typename Product>
void expand(Stream& stream, Arguments arguments, const ChainLink& link) {
  const LatentLayer& layer = arguments.layer;
  arguments.product_blocks = Product::blocks(layer.value_up, layer.heads, arguments.batch.rows);
  stream.launch(
      expand_kernel<Product>,
      link.pad({dim3(arguments.product_blocks), threads, Product::shared_bytes(layer.value_up)}),
      arguments);
}

}  // namespace

void absorb_queries(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                    std::byte* rows, const ChainLink& link) {
  const auto launch = batch.rows > few_tokens ? absorb<ManyTokens> : absorb<HeadProduct<1, 2, 8>>;
  launch(stream, {layer, batch, rows}, link);
}

void expand_values(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                   std::byte* rows, const ChainLink& link) {
  const auto launch = batch.rows > few_tokens ? expand<ManyTokens> : expand<HeadProduct<1, 1, 16>>;
  launch(stream, {layer, batch, rows, 0, link.lookahead}, link);
}

}  // namespace kamerton::cuda
