// The KV cache, in the device-neutral layout: [page][KV head][slot], then a head in GGUF blocks.
// KEY_BITS and VALUE_BITS are 16, 8 or 4, for F16, Q8_0 and Q4_0. CROSS is 1 for cross attention,
// and STORES is 1 if the input has keys and values. A value is the first VALUE_WIDTH elements of a
// cached head, which is a key if the cache has no others. SPAN_TOKENS is 0 unless spans are
// indexed.

#define HEAD_QUADS (HEAD_WIDTH / 4)
#define VALUE_QUADS (VALUE_WIDTH / 4)
#define BLOCK_BYTES(bits) (2 + 4 * (bits))
#define HEAD_BYTES(bits) ((bits) == 16 ? 2 * HEAD_WIDTH : HEAD_WIDTH / 32 * BLOCK_BYTES(bits))

INLINE int head_number(int kv_heads, int page, int kv_head, int slot) {
  return (page * kv_heads + kv_head) * page_slots + slot;
}

INLINE size_t head_offset(int bits, int kv_heads, int page, int kv_head, int slot) {
  return (size_t)head_number(kv_heads, page, kv_head, slot) * HEAD_BYTES(bits);
}

INLINE int page_of(global const int* batch, struct PackedSegment segment,
                   struct AttentionShape shape, int index) {
  return batch[(shape.window > 0 ? segment.window_pages : segment.pages) + index];
}

// Where a row's key and value go, and where it lies for a RoPE with axes.
typedef struct {
  int position;
  int page;
  int3 axes;
} RowPlace;

INLINE RowPlace place_of(global const int* batch, struct AttentionShape shape, int row) {
  const PackedHeader header = batch_header(batch);
  const int pages = shape.window > 0 ? header.row_window_pages : header.row_pages;
  RowPlace place = {row_position(batch, row), batch[pages + row], (int3)(0)};
  if (ROPE_AXES) {
    const int rows = header.positions - header.tokens;
    global const int* own = batch + header.places + row;
    place.axes = (int3)(own[0], own[rows], own[2 * rows]);
  }
  return place;
}

INLINE float4 load_cached(int bits, global const uchar* head, int quad) {
  if (bits == 16) {
    return vloada_half4(quad, (global const half*)head);
  }
  global const uchar* block = head + quad / 8 * BLOCK_BYTES(bits);
  const uchar4 bytes = vload4(quad % bits, block + 2);
  const float4 levels =
      bits == 8 ? convert_float4(as_char4(bytes))
                : convert_float4((quad % 8 < 4 ? bytes : bytes >> (uchar)4) & (uchar)15) - 8;
  return levels * vload_half(0, (global const half*)block);
}

// Rounds as formats/quant/encode.cpp does. A value that is not finite makes the scale NaN.
INLINE void store_block(int bits, global uchar* block, local const float* values) {
  float extreme = 0;
  float poison = 0;
  ROLLED for (int i = 0; i < 32; ++i) {
    extreme = fabs(values[i]) > fabs(extreme) ? values[i] : extreme;
    poison += values[i] * 0;
  }
  const float scale = bits == 8 ? fabs(extreme) / 127 : extreme / -8;
  const float inverse = fabs(scale) > 0x1p-126f ? 1 / scale : 0;
  vstore_half(scale + poison, 0, (global half*)block);
  ROLLED for (int i = 0; i < 4 * bits; ++i) {
    if (bits == 8) {
      block[2 + i] = convert_char_sat(round(values[i] * inverse));
    } else {
      const uint2 levels = convert_uint2_sat((float2)(values[i], values[i + 16]) * inverse + 8.5f);
      block[2 + i] = min(levels.x, 15u) | min(levels.y, 15u) << 4;
    }
  }
}

INLINE void store_cached(int bits, global uchar* head, local const float* values) {
  for (int i = get_local_id(0); i < (bits == 16 ? HEAD_WIDTH : HEAD_WIDTH / 32); i += group_lanes) {
    if (bits == 16) {
      vstore_half(values[i], i, (global half*)head);
    } else {
      store_block(bits, head + i * BLOCK_BYTES(bits), values + 32 * i);
    }
  }
}

// Where a head starts in the op's input. Heads count queries, then keys, then values.
INLINE size_t input_offset(struct AttentionShape shape, size_t row, int head) {
  const int gates = shape.gated ? shape.heads : 0;
  return row * shape.input_width + (head + min(head, gates)) * HEAD_WIDTH;
}

// `sinks` may be null.
#define ATTENTION_ARGUMENTS                                                                   \
  global const float *input, global uchar *keys, global uchar *values, global float4 *output, \
      global const int *batch, const struct AttentionShape shape, int first_segment,          \
      global const float *sinks

// A head's sink adds this to a softmax's total, whose largest score was `top`.
INLINE float sink_weight(global const float* sinks, int head, float top) {
  return sinks ? exp(sinks[head] - top) : 0;
}

INLINE void store_output(struct AttentionShape shape, global const float* input,
                         global float4* output, size_t row, int head, int quad, float4 result) {
  if (shape.gated) {
    result /= 1 + exp(-vload4(HEAD_QUADS + quad, input + input_offset(shape, row, head)));
  } else if (shape.head_gates) {
    result *= sigmoid(input[(row + 1) * shape.input_width - shape.heads + head]);
  }
  output[(row * shape.heads + head) * VALUE_QUADS + quad] = result;
}
