// What the host and the kernels must agree on. It is both C++ and the dialect of dialect.cl.
#ifndef KAMERTON_GPU_SHARED_H
#define KAMERTON_GPU_SHARED_H

#ifdef __cplusplus
#define STRUCT(Name) struct Name
#define BEGIN_ENUM(Name) enum Name {
#define END_ENUM }
namespace kamerton::gpu {
#endif

// clang-format off
BEGIN_ENUM(Size)
  group_lanes = 128,  ///< The size of a work-group, in all kernels but the product of a vector.
  run_weights = 32,   ///< A row of a matrix decodes this many weights at a time.
  tile_rows = 128,    ///< Of the matrix, in one work-group of `matmul`.
  tile_tokens = 64,
  few_tokens = 4,  ///< The most that a product of vectors takes at once.
  most_vector_lanes = 1024,  ///< In one work-group of a product of vectors.
  rounded_gap = 64,  ///< The halves after each row that `round_rows` writes. They hold its factor.
  page_slots = 64,
  split_slots = 2 * page_slots,  ///< Fewer are not worth the launch that merges attention's splits.
  most_candidates = 128,
  probe_loads = 16,
  low_rank_tokens = 4,  ///< In one work-group of low_rank.cl, which holds them in a float4.
  convolved_rows = 32,  ///< In one work-group of `silu_conv`.
  widest_state = 256,   ///< Of a Scan op, whose b and c pass through local memory.
  longest_hadamard = 8192,
  most_subsampled_channels = 512,
  relative_queries = 8,  ///< In one work-group of `attend_by_distance`.
  widest_relative_head = 64
END_ENUM;

/// What a product does with each result.
BEGIN_ENUM(Finish)
  finish_store = 0,
  finish_add = 1,
  finish_activate = 2,
  finish_multiply = 3,
  finish_gate = 4  ///< Rows come in pairs: the first is activated, and multiplies the second.
END_ENUM;

BEGIN_ENUM(Curve)
  curve_silu = 0, curve_gelu = 1, curve_gelu_erf = 2, curve_squared_relu = 3, curve_clamped = 4
END_ENUM;

BEGIN_ENUM(ShareKind)
  shares_equal = 0, shares_learned = 1, shares_matched = 2
END_ENUM;
// clang-format on

/// Consecutive columns of the rows in a buffer.
STRUCT(Strip) {
  int first;
  int stride;
};

STRUCT(ProductShape) {
  int width;
  int padding;    ///< The zeros that end a row, which a norm does not count.
  int first_row;  ///< The piece's, in its matrix.
  int rows;       ///< The piece's.
  int first_column;
  int output_width;
  int tokens;
  int tokens_per_input;  ///< Consecutive tokens that share an input row.
  int routed_from;  ///< If not 0, the tiles are a route among this many experts: see `tile_at`.
  int routed_to;    ///< The experts in a row of that route.
  int input_gap;    ///< The floats after each input row that are no part of it.
  int heads;        ///< If not 0, each token has this many rows, one for each matrix of the stack.
  int bias_stride;  ///< Not 0 if each token has its own biases, which is how adapters come in.
  int expert_bias_stride;
  int finish;
  int curve;
  float limit;  ///< Of curve_clamped, which is a ClampedSwiglu.
  float slope;
  float epsilon;
  int zero;  ///< A 0 that the compiler cannot see: see Row in weights.cl.
};

/// One adapter's part of an op.
STRUCT(LowRankShape) {
  int adapter;
  int inputs;           ///< The input's width, or a table's rows.
  int rank;             ///< The components for each of the op's matrices.
  int first_component;  ///< Among those of all adapters,
  int stride;           ///< of which there are this many.
  int tokens;
  int on_outputs;
  float epsilon;
};

/// The tokens of one work-group: entries of a list, all for one expert.
STRUCT(Tile) {
  int expert;
  int first;
  int count;
  int stride;
  int slot;  ///< Where the expert lies in its buffer, which in a cache is not its own index.
};

/// An expert and its place on the device: see hosted.glsl.
STRUCT(Fetch) {
  int expert;
  int place;
};

/// A piece of a matrix in the host's memory. A quad is 16 bytes.
STRUCT(FetchShape) {
  int codebook_quads;
  int expert_quads;
  int experts;
  int slots;
};

STRUCT(AttentionShape) {
  int heads;
  int kv_heads;
  int gated;
  int head_gates;
  int input_width;
  int window;
  int bidirectional;
  int reach;
  int budget;  ///< The spans that an Index op lists for a row.
  int rope_pairs;
  int rope_adjacent;
  float rope_magnitude;
  int rope_offset;
  float query_epsilon;
  float key_epsilon;
  int normalizes_values;
  float value_epsilon;
  float scale;
  float growth_rate;
  int growth_period;
};

/// The rows of a batch whose spans are being chosen, and how many ranks each has room for.
STRUCT(IndexRound) {
  int first_row;
  int end_row;
  int stride;
};

STRUCT(RouteShape) {
  int experts;
  int used;
  int used_groups;
  int summed;  ///< As in RouteGroups.
  int softmax;
  int has_shared;  ///< The shared expert's logit follows the others.
  int normalizes;
  float sum_epsilon;
  float scale;
};

STRUCT(SpreadShape) {
  int width;  ///< Of a stream.
  int shares;
  float least_match;
  int accumulates;
};

STRUCT(PointwiseShape) {
  int width;  ///< Of the output.
  int gated;
  int curve;
  Strip input;
  Strip output;
};

STRUCT(ScanShape) {
  int head_width;
  int groups;
  int group_columns;  ///< The values of all the heads in one group.
  Strip values;
  Strip gates;
  Strip steps;
  Strip selections;
};

#ifdef __cplusplus
}  // namespace kamerton::gpu
#undef STRUCT
#undef BEGIN_ENUM
#undef END_ENUM
#endif

#endif
