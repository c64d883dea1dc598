// Attention for sequences with one new token, bound by reading the cache.
//
// A block takes one KV head of one sequence, a range of its keys and up to eight of the query heads
// that share them, so the cache is read once. Each warp takes chunks of 16 keys straight from
// global memory into tensor-core fragments; the order of elements within a dot product is free, so
// every load is a whole piece. The first chunk is requested before the previous kernel has ended.
//
// Scores are queries times keys. The output is computed transposed, values times probabilities,
// which lets the scores be the second operand as they lie. The new token never makes the trip
// through the cache: it joins the merge as one more partial result. If several blocks share a
// sequence, the last to finish merges theirs, in a fixed order.
//
// Each row of a tentative segment is such a sequence. A block whose keys include the segment's
// earlier rows first stores those itself, as their own blocks do at the same time.
//
// Two warps share each chunk of a wide head. Each takes half the columns of its keys and values,
// and they add their scores. Another kernel has stored such a head's new keys, as with a borrowed
// cache.
//
// Under an IndexedMask, a row's keys are numbered as if its spans lay end to end, and a block first
// looks up where its own spans are. A row may not see its own key, so another kernel stores that.

#include <algorithm>
#include <cfloat>

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/head.cuh"

namespace kamerton::cuda {
namespace {

/// A block takes half of a multiprocessor's registers, so the products on either side overlap it.
template <int Width>
constexpr int warps = Width <= 128 ? 8 : 4;
template <int Width>
constexpr int threads = warps<Width>* warp_size;
static_assert(warps<max_head_width> <= paired_warps);
constexpr int block_heads = SplitScratch::block_heads;
constexpr int chunk_keys = 16;
constexpr int max_splits = 32;

struct Arguments {
  AttentionLayer layer;
  const PackedSegment* segments;
  const std::int32_t* words;
  const std::int32_t* places;
  int batch_rows;
  SplitScratch scratch;
  int teams;
  int splits;  ///< The most for each team.
  int least_keys;
  bool holds_places;  ///< See `take_half_of_each`.
  Lookahead lookahead;
  int tokens = 1;  ///< The most rows of a segment. Only an IndexedMask has more than one.
};

template <int Width>
struct Shared {
  /// Odd in units of 64 bytes, which spreads a fragment's rows over the banks.
  static constexpr int pitch = Width / 8 + 4;
  /// A crew is the warps that share a chunk.
  static constexpr int crews = warps<Width> / warps_per_head(Width);

  /// The queries, then the new key and value as the cache rounds them.
  uint4 heads[block_heads + 2][pitch];
  /// Each crew's normalised output, and the base-2 logarithm of its weight.
  uint4 partials[crews][block_heads][Width / 8 + 1];
  float logs[crews][block_heads];
};

/// A softmax-weighted mean of pieces.
struct Mean {
  Piece sum{};
  float weight = 0;
  float top = -FLT_MAX;

  template <int Count>
  __device__ void add(const Piece (&pieces)[Count], const float (&logs)[Count]) {
    const float previous = top;
#pragma unroll
    for (const float log : logs) {
      top = fmaxf(top, log);
    }
    const float decay = fast_exp2(previous - top);
    weight *= decay;
    sum.scale(decay);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const float share = fast_exp2(logs[index] - top);
      weight += share;
      sum.add(pieces[index], share);
    }
  }

  __device__ Piece value() const {
    Piece piece = sum;
    piece.scale(__fdividef(1, weight));
    return piece;
  }
};

/// Where a sequence's keys lie. A chunk has one page, which can be looked up ahead of it.
struct PagedKeys {
  static constexpr bool whole_pages = true;

  __device__ PageId page_of(int key) const { return pages[key / page_tokens]; }
  /// The key's page and its token there.
  __device__ int2 locate(PageId chunk_page, int key) const {
    return {chunk_page, key % page_tokens};
  }

  const PageId* pages;
};

/// The same for the keys that a row has chosen.
struct ChosenKeys {
  static constexpr bool whole_pages = false;

  __device__ PageId page_of(int /*key*/) const { return 0; }
  __device__ int2 locate(PageId /*chunk_page*/, int key) const {
    const uint32_t place = places[key >> span_bits] + (key & ((1 << span_bits) - 1));
    return make_int2(place / page_tokens, place % page_tokens);
  }

  const uint32_t* places;  ///< Of each span's first token, among those of all pages.
  int span_bits;
};

/// One warp's pass over its chunks. Lane 4g + t scores head g against keys 2t, 2t + 1, 2t + 8 and
/// 2t + 9, and sums pieces g, g + 8, ... of the output for heads 2t and 2t + 1.
template <int Width, bool Quantized, typename Keys>
class WarpAttention {
 public:
  __device__ WarpAttention(const AttentionLayer& layer, const Keys& where, int kv_head, int begin,
                           int end)
      : layer_(layer),
        where_(where),
        kv_head_(kv_head),
        first_key_(begin + crew() * chunk_keys),
        end_(end) {
    request_first_chunk();
    prefetch(first_key_ + turn_keys);
  }

  /// Reads the first chunk again if it has keys from `position` on, which have just been stored.
  __device__ void refresh(int position) {
    if (first_key_ + chunk_keys > position) {
      request_first_chunk();
    }
  }

  __device__ void run(Shared<Width>& shared, int oldest) {
    float sums[own_width / 16][4] = {};
    float top = -FLT_MAX;
    float weight = 0;
    for (; first_key_ < end_; first_key_ += turn_keys) {
      const int next = first_key_ + turn_keys;
      const PageId next_page = where_.page_of(min(next, end_ - 1));
      prefetch(next + turn_keys);
      float scores[4];
      score(shared, oldest, scores);
      if (next < end_) {
        request_keys(next_page, next);
      }

      const float previous = top;
      top =
          lanes_max<4>(fmaxf(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), top));
      const float decay = fast_exp2(previous - top);
      weight *= decay;
#pragma unroll
      for (float& value : scores) {
        value = fast_exp2(value - top);
        weight += value;
      }
      scale_heads(sums, decay);
      accumulate(sums, pack_halves(scores[0], scores[1]), pack_halves(scores[2], scores[3]));
      if (next < end_) {
        request_values(next_page, next);
      }
    }

    weight = lanes_sum<4>(weight);
    scale_heads(sums, weight > 0 ? __fdividef(1, weight) : 0);
    shared.logs[crew()][group()] = top + __log2f(weight);
#pragma unroll
    for (int i = 0; i < 2 * value_pieces; ++i) {
      const auto pair = [&](int word) {
        return pack_halves(sums[i / 2 * 4 + word][i % 2], sums[i / 2 * 4 + word][2 + i % 2]);
      };
      shared.partials[crew()][2 * member() + i % 2][first_piece() + i / 2 * 8 + group()] = {
          pair(0), pair(1), pair(2), pair(3)};
    }
  }

 private:
  static constexpr int parts = warps_per_head(Width);
  static constexpr int own_width = Width / parts;
  static constexpr int turn_keys = Shared<Width>::crews * chunk_keys;
  static constexpr int key_pieces = own_width / 32;
  static constexpr int value_pieces = own_width / 64;

  __device__ static int crew() {
    return warp_index() / parts;
  }
  __device__ static int first_piece() {
    return warp_index() % parts * (own_width / 8);
  }
  __device__ static int group() {
    return lane_index() / 4;
  }
  __device__ static int member() {
    return lane_index() % 4;
  }
  __device__ static int own_key(int index) {
    return index / 2 * 8 + 2 * member() + index % 2;
  }

  /// Slots past the end may hold NaN, so their lanes read the last real token instead.
  __device__ StoredPiece load(const Cache& cache, PageId chunk_page, int key, int piece) const {
    const auto [page, token] = where_.locate(chunk_page, min(key, end_ - 1));
    return Sheet<Width, Quantized>(cache, page, kv_head_).load(token, first_piece() + piece);
  }

  /// The crew with a page's first chunk asks L2 for its keys, and the next for its values.
  __device__ void prefetch(int first) const {
    const int chunk = first % page_tokens / chunk_keys;
    if (Keys::whole_pages && first < end_ && chunk < 2 && first_piece() == 0) {
      const Cache& cache = chunk == 0 ? layer_.keys : layer_.values;
      prefetch_to_l2(cache.sheet(where_.page_of(first), kv_head_), cache.sheet_bytes);
    }
  }

  __device__ void request_first_chunk() {
    if (first_key_ < end_) {
      const PageId page = where_.page_of(first_key_);
      request_keys(page, first_key_);
      request_values(page, first_key_);
    }
  }

  __device__ void request_keys(PageId page, int first) {
#pragma unroll
    for (int i = 0; i < 2 * key_pieces; ++i) {
      keys_[i % 2][i / 2] =
          load(layer_.keys, page, first + i % 2 * 8 + group(), i / 2 * 4 + member());
    }
  }

  __device__ void request_values(PageId page, int first) {
#pragma unroll
    for (int i = 0; i < 4 * value_pieces; ++i) {
      values_[i % 4][i / 4] =
          load(layer_.values, page, first + own_key(i % 4), i / 4 * 8 + group());
    }
  }

  __device__ void score(const Shared<Width>& shared, int oldest, float (&scores)[4]) const {
    float sums[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < key_pieces; ++piece) {
      const uint4 query = shared.heads[group()][first_piece() + piece * 4 + member()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 key = decode<Quantized>(keys_[half][piece], layer_.keys.format);
        multiply_halves(sums[half], {query.x, 0, query.y, 0}, key.x, key.y);
        multiply_halves(sums[half], {query.z, 0, query.w, 0}, key.z, key.w);
      }
    }
    float4 whole = {sums[0][0], sums[0][1], sums[1][0], sums[1][1]};
    if constexpr (parts > 1) {
      whole = sum_over_pair(whole);
    }
    const float dots[] = {whole.x, whole.y, whole.z, whole.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = first_key_ + own_key(i);
      scores[i] = key >= oldest && key < end_ ? dots[i] : -INFINITY;
    }
  }

  __device__ void accumulate(float (&sums)[own_width / 16][4], uint32_t early,
                             uint32_t late) const {
#pragma unroll
    for (int piece = 0; piece < value_pieces; ++piece) {
      uint4 values[4];
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        values[key] = decode<Quantized>(values_[key][piece], layer_.values.format);
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto transpose = [&](int key, uint32_t selector) {
          return __byte_perm(word_of(values[key], word), word_of(values[key + 1], word), selector);
        };
        const uint4 fragment = {transpose(0, 0x5410), transpose(0, 0x7632), transpose(2, 0x5410),
                                transpose(2, 0x7632)};
        multiply_halves(sums[piece * 4 + word], fragment, early, late);
      }
    }
  }

  /// Multiplies each head's sums by the factor that the lanes which score that head hold.
  __device__ static void scale_heads(float (&sums)[own_width / 16][4], float factor) {
    const float factors[2] = {__shfl_sync(all_lanes, factor, 8 * member()),
                              __shfl_sync(all_lanes, factor, 8 * member() + 4)};
#pragma unroll
    for (int i = 0; i < own_width / 4; ++i) {
      sums[i / 4][i % 4] *= factors[i % 2];
    }
  }

  const AttentionLayer& layer_;
  Keys where_;
  int kv_head_;
  int first_key_;
  int end_;
  StoredPiece keys_[2][key_pieces];
  StoredPiece values_[4][value_pieces];
};

/// A block's share of the work.
struct Assignment {
  __device__ Assignment(const Arguments& arguments, bool indexed)
      : team(blockIdx.x % arguments.teams), split(blockIdx.x / arguments.teams) {
    const int group = arguments.layer.group();
    const int head_bundles = divide_up(group, block_heads);
    const int bundles = arguments.layer.kv_heads * head_bundles;
    const int skipped_heads = team % head_bundles * block_heads;
    const int tokens = indexed ? arguments.tokens : 1;
    const int token = team / bundles % tokens;
    segment = arguments.segments[team / bundles / tokens];
    segment.first_row += token;
    segment.position += token;
    pages = arguments.words + arguments.layer.page_table(segment);
    kv_head = team % bundles / head_bundles;
    first_head = kv_head * group + skipped_heads;
    heads = min(block_heads, group - skipped_heads);
    writes_cache = skipped_heads == 0 && split == 0;

    oldest = max(0, segment.position - arguments.layer.window + 1);
    const int start = oldest / page_tokens * page_tokens;
    const int own_keys = arguments.layer.block           ? 1 + segment.later
                         : arguments.layer.awaits_keys() ? 1
                                                         : 0;
    const int unchosen = indexed ? arguments.layer.unchosen(segment.position + 1) : 0;
    const int cached = segment.position + own_keys - unchosen;
    const int even_share = round_up(divide_up(cached - start, arguments.splits), page_tokens);
    const int share = max(even_share, arguments.least_keys);
    splits = indexed && token >= segment.rows ? 0 : max(1, divide_up(cached - start, share));
    begin = start + split * share;
    end = min(begin + share, cached);
    fresh_rows =
        arguments.layer.has_new_token() && end > cached - segment.earlier ? segment.earlier : 0;
  }

  int team;  ///< The blocks of a team differ only in their keys.
  int split;
  PackedSegment segment;
  const PageId* pages;
  int kv_head;
  int first_head;
  int heads;
  bool writes_cache;
  int splits;
  int oldest;  ///< The first key in the window.
  int begin;   ///< Of the cached keys.
  int end;
  int fresh_rows;  ///< The rows before its own that it must store.
};

/// The whole block must call it, once it has its inputs.
template <bool Indexed>
__device__ auto find_keys(const AttentionLayer& layer, const Assignment& work) {
  if constexpr (Indexed) {
    extern __shared__ uint32_t places[];
    for (int index = work.begin / layer.span_tokens + threadIdx.x;
         index * layer.span_tokens < work.end; index += blockDim.x) {
      const int position = find_span(layer, work.segment.first_row, work.segment.position, index);
      places[index] = work.pages[position / page_tokens] * page_tokens + position % page_tokens;
    }
    __syncthreads();
    return ChosenKeys{places, __ffs(layer.span_tokens) - 1};
  } else {
    return PagedKeys{work.pages};
  }
}

/// Awaits the input, and fills Shared::heads and the new tokens' places in the cache. The slots
/// after those of Shared::heads are the keys and values of earlier rows, latest first.
template <int Width, bool Quantized>
__device__ void prepare_heads(const Arguments& arguments, const Assignment& work,
                              Shared<Width>& shared) {
  const AttentionLayer& layer = arguments.layer;
  constexpr int pieces = Width / 8;
  const int slots = block_heads + 2 * (1 + work.fresh_rows);
  const int piece = threadIdx.x % pieces;
#pragma unroll 1
  for (int first = 0; first + warp_index() * warp_size / pieces < slots;
       first += threads<Width> / pieces) {
    const int slot = min(first + static_cast<int>(threadIdx.x) / pieces, slots - 1);
    // With no new token, queries fill its slots, and count for nothing.
    const int role =
        slot < block_heads || !layer.has_new_token() ? query_role : key_role + slot % 2;
    const int back = max(slot - block_heads, 0) / 2;
    const int position = work.segment.position - back;
    const PageId page = layer.cross ? 0 : work.pages[position / page_tokens];
    const int head =
        role == query_role ? work.first_head + min(slot, work.heads - 1) : work.kv_head;
    const PieceTransform<Width> transform(
        layer, role, piece, position,
        {arguments.places + work.segment.first_row - back, arguments.batch_rows});
    const Cache& cache = role == key_role ? layer.keys : layer.values;
    const WeightFormat format = role == query_role ? WeightFormat::f16 : cache.format;
    const float* input = find_head(layer, work.segment.first_row - back, role, head);
    await_inputs();
    const StoredPiece stored = encode<Quantized>(transform.apply(input), format);
    if (back == 0) {
      shared.heads[slot][piece] = decode<Quantized>(stored, format);
    }
    if (role != query_role && (back > 0 || work.writes_cache)) {
      Sheet<Width, Quantized>(cache, page, head).store(position % page_tokens, piece, stored);
    }
  }
}

/// Merges the crews' results, and if asked the new token too.
template <int Width>
__device__ Mean merge_crews(const Shared<Width>& shared, bool with_new_token, int head, int piece) {
  constexpr int crews = Shared<Width>::crews;
  constexpr bool narrow = warps_per_head(Width) == 1;
  Piece pieces[crews + (narrow ? 1 : 0)];
  float logs[crews + (narrow ? 1 : 0)];
#pragma unroll
  for (int crew = 0; crew < crews; ++crew) {
    pieces[crew] = Piece::from_halves(shared.partials[crew][head][piece]);
    logs[crew] = shared.logs[crew][head];
  }
  if constexpr (narrow) {
    const auto load = [&](int slot) { return Piece::from_halves(shared.heads[slot][piece]); };
    const float score = lanes_sum<Width / 8>(load(head).dot(load(block_heads)));
    pieces[crews] = load(block_heads + 1);
    logs[crews] = with_new_token ? score : -INFINITY;
  }
  Mean mean;
  mean.add(pieces, logs);
  return mean;
}

/// `partials` is one head's [Width floats, then the logarithm of their weight] in the first block.
template <int Width>
__device__ Mean merge_blocks(const float* partials, int splits, int piece) {
  constexpr int batch = 8;
  Mean mean;
  for (int first = 0; first < splits; first += batch) {
    Piece pieces[batch];
    float logs[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float* partial = partials + min(first + i, splits - 1) * SplitScratch::block_floats;
      pieces[i] = Piece::load_aligned(partial, piece * 8, Width);
      logs[i] = first + i < splits ? partial[Width] : -INFINITY;
    }
    mean.add(pieces, logs);
  }
  return mean;
}

/// Merges the block's results, and if it is the last of its team, the team's. A thread takes one
/// piece of a head, or of several if they are wide.
template <int Width>
__device__ void write_output(const Arguments& arguments, const Assignment& work,
                             const Shared<Width>& shared) {
  constexpr int turns = divide_up(block_heads * Width / 8, threads<Width>);
  const AttentionLayer& layer = arguments.layer;
  const std::size_t row = work.segment.first_row;
  const int piece = threadIdx.x % (Width / 8);
  const auto head_in = [](int turn) {
    return static_cast<int>(turn * threads<Width> + threadIdx.x) / (Width / 8);
  };
  const auto partials_of = [&](int head) {
    return arguments.scratch.partials + work.team * arguments.splits * SplitScratch::block_floats +
           head * (Width + 4);
  };
  Piece gates[turns];
  Mean means[turns];
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int head = head_in(turn);
    if (layer.gated && head < work.heads) {
      gates[turn] =
          Piece::load(find_gates(layer, row, work.first_head + head), piece * 8, layer.head_width);
    }
    if (head < block_heads) {
      means[turn] = merge_crews(shared, work.split == 0 && layer.has_new_token(), head, piece);
    }
    if (work.splits > 1 && head < work.heads) {
      float* own = partials_of(head) + work.split * SplitScratch::block_floats;
      means[turn].value().store(own, piece * 8, Width);
      own[Width] = means[turn].top + __log2f(means[turn].weight);
    }
  }
  if (work.splits > 1 && !arrived_last(arguments.scratch.arrivals[work.team], work.splits)) {
    return;
  }
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    if (head_in(turn) >= work.heads) {
      return;
    }
    const int head = work.first_head + head_in(turn);
    const Mean mean = work.splits > 1
                          ? merge_blocks<Width>(partials_of(head_in(turn)), work.splits, piece)
                          : means[turn];
    Piece result = mean.sum;
    result.scale(output_factor(layer, row, head, mean.weight, mean.top));
#pragma unroll
    for (int i = 0; layer.gated && i < 8; ++i) {
      result.values[i] *= fast_sigmoid(gates[turn].values[i]);
    }
    result.store(layer.output + (row * layer.heads + head) * layer.head_width, piece * 8,
                 layer.head_width);
  }
}

template <int Width, bool Quantized, bool Indexed>
__global__ void __launch_bounds__(threads<Width>, 2)
    attend_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Shared<Width> shared;
  const AttentionLayer& layer = arguments.layer;
  start_next_kernel();
  const auto look_ahead = [&] {
    prefetch_share(arguments.lookahead, blockIdx.x * warps<Width> + warp_index(),
                   gridDim.x * warps<Width>);
  };
  const Assignment work(arguments, Indexed);
  if (work.split >= work.splits) {
    look_ahead();
    if (arguments.holds_places) {
      await_inputs();
    }
    return;
  }
  if (layer.awaits_keys()) {
    await_inputs();
  }
  auto keys = find_keys<Indexed>(layer, work);
  WarpAttention<Width, Quantized, decltype(keys)> attention(layer, keys, work.kv_head, work.begin,
                                                            work.end);
  prepare_heads<Width, Quantized>(arguments, work, shared);
  __syncthreads();
  if (work.fresh_rows > 0) {
    attention.refresh(work.segment.position - work.fresh_rows);
  }
  attention.run(shared, work.oldest);
  look_ahead();
  __syncthreads();
  write_output<Width>(arguments, work, shared);
}

template <int Width, bool Quantized, bool Indexed>
void launch(Stream& stream, const Hardware& hardware, const Arguments& arguments) {
  const int places = Indexed ? arguments.layer.budget + 1 : 0;
  LaunchShape shape{dim3(arguments.teams * arguments.splits), threads<Width>,
                    static_cast<int>(places * sizeof(uint32_t))};
  static_assert(!Indexed || sizeof(Shared<Width>) + (max_budget + 1) * sizeof(uint32_t) <=
                                least_block_shared_bytes);
  if (arguments.holds_places) {
    take_half_of_each(
        hardware, shape,
        sizeof(Shared<Width>) + (warps_per_head(Width) > 1 ? pair_exchange_bytes : 0));
  }
  stream.launch(attend_kernel<Width, Quantized, Indexed>, shape, arguments);
}

void launch(Stream& stream, const Hardware& hardware, const Arguments& arguments) {
  if (arguments.layer.indexed()) {
    with_narrow_sheet_kind(arguments.layer, [&]<int Width, bool Quantized>() {
      launch<Width, Quantized, true>(stream, hardware, arguments);
    });
  } else {
    with_sheet_kind(arguments.layer, [&]<int Width, bool Quantized>() {
      launch<Width, Quantized, false>(stream, hardware, arguments);
    });
  }
}

int teams_of_a_row(const AttentionLayer& layer) {
  return layer.kv_heads * divide_up(layer.group(), block_heads);
}

}  // namespace

void attend_single_rows(Stream& stream, const Hardware& hardware, const SplitTuning& tuning,
                        const AttentionLayer& layer, const DeviceBatch& batch,
                        const SplitScratch& scratch, Lookahead lookahead) {
  const int row_teams = teams_of_a_row(layer);
  const int teams = batch.single_rows.count * row_teams;
  const int splits = std::clamp(tuning.blocks / (batch.decodes ? row_teams : teams), 1, max_splits);
  const bool holds_places = tuning.share_multiprocessor && batch.rows == 1;
  // Chosen keys cannot be requested early, and wide ones have half the warps for twice the bytes,
  // so both are worth more blocks.
  const int least_keys =
      layer.indexed() || layer.head_width > 128 ? tuning.least_keys / 4 : tuning.least_keys;
  launch(stream, hardware,
         {.layer = layer,
          .segments = batch.single_rows.segments,
          .words = batch.words,
          .places = batch.places,
          .batch_rows = batch.rows,
          .scratch = scratch,
          .teams = teams,
          .splits = splits,
          .least_keys = round_up(least_keys, page_tokens),
          .holds_places = holds_places,
          .lookahead = lookahead});
}

void attend_indexed_prompts(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch) {
  const SegmentList& list = batch.prompts;
  launch(stream, {},
         {.layer = layer,
          .segments = list.segments,
          .words = batch.words,
          .places = batch.places,
          .batch_rows = batch.rows,
          .teams = list.count * list.most_rows * teams_of_a_row(layer),
          .splits = 1,
          .tokens = list.most_rows});
}

}  // namespace kamerton::cuda
