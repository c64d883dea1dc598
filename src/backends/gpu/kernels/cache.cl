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
  return size_t(head_number(kv_heads, page, kv_head, slot)) * HEAD_BYTES(bits);
}

INLINE int page_of(IN(int) batch, PackedSegment segment, AttentionShape shape, int index) {
  return AT(batch, (shape.window > 0 ? segment.window_pages : segment.pages) + index);
}

// Where a row's key and value go, and where it lies for a RoPE with axes.
STRUCT(RowPlace) {
  int position;
  int page;
  int3 axes;
};

// A row's entries in a table of the batch that is [3][rows].
INLINE int3 axes_of(IN(int) batch, int table, int row) {
  const int rows = batch_header(batch).positions - batch_header(batch).tokens;
  IN(int) own = batch + (table + row);
  return int3(AT(own, 0), AT(own, rows), AT(own, 2 * rows));
}

INLINE RowPlace place_of(IN(int) batch, AttentionShape shape, int row) {
  const PackedHeader header = batch_header(batch);
  const int pages = shape.window > 0 ? header.row_window_pages : header.row_pages;
  const RowPlace place = {row_position(batch, row), AT(batch, pages + row),
                          ROPE_AXES != 0 ? axes_of(batch, header.places, row) : int3(0, 0, 0)};
  return place;
}

// The levels of four bytes of a block. `high` chooses the upper nibbles of Q4_0.
INLINE float4 levels_of(int bits, uint word, bool high) {
  const uint4 bytes = uint4(word, word >> 8, word >> 16, word >> 24);
  return bits == 8 ? convert_float4((bytes ^ 128u) & 255u) - 128.0f
                   : convert_float4((high ? bytes >> 4 : bytes) & 15u) - 8.0f;
}

INLINE float4 load_cached(int bits, IN(uchar) head, int quad) {
  if (bits == 16) {
    return vloada_half4(quad, AS_IN(half, head));
  }
  IN(ushort) block = AS_IN(ushort, head + quad / 8 * BLOCK_BYTES(bits));
  const int at = 1 + 2 * (quad % bits);
  const uint word = uint(AT(block, at)) | uint(AT(block, at + 1)) << 16;
  return levels_of(bits, word, quad % 8 >= 4) * vload_half(0, AS_IN(half, block));
}

INLINE bool is_finite(float value) {
  return (as_uint(value) & 0x7F800000u) != 0x7F800000u;
}

// `extreme` is the block's first value of the largest magnitude.
INLINE float block_scale(int bits, float extreme) {
  return bits == 8 ? fabs(extreme) / 127 : extreme / -8;
}

// The byte or the nibble that stands for a value.
INLINE uint level_of(int bits, float scale, float value) {
  const float scaled = value * (fabs(scale) > 1.17549435e-38f ? 1 / scale : 0);
  return bits == 8 ? uint(clamp(convert_int_sat(round(scaled)), -128, 127)) & 255u
                   : uint(clamp(convert_int_sat(scaled + 8.5f), 0, 15));
}

// Where a head starts in the op's input. Heads count queries, then keys, then values.
INLINE size_t input_offset(AttentionShape shape, int row, int head) {
  const int gates = shape.gated != 0 ? shape.heads : 0;
  return size_t(row) * shape.input_width + (head + min(head, gates)) * HEAD_WIDTH;
}

// A head's sink adds this to a softmax's total, whose largest score was `top`. `sinks` may be null.
INLINE float sink_weight(IN(float) sinks, int head, float top) {
  return GIVEN(sinks) ? exp(AT(sinks, head) - top) : 0;
}

// The logits of the gates on a quad of a head's result, if it has any.
INLINE float4 load_gates(AttentionShape shape, IN(float) input, int row, int head, int quad) {
  if (shape.gated != 0) {
    return vload4(HEAD_QUADS + quad, input + input_offset(shape, row, head));
  }
  return splat4(shape.head_gates != 0
                    ? AT(input, size_t(row + 1) * shape.input_width - shape.heads + head)
                    : 0.0f);
}

INLINE void store_gated(AttentionShape shape, OUT(float4) output, int row, int head, int quad,
                        float4 result, float4 gates) {
  AT(output, (size_t(row) * shape.heads + head) * VALUE_QUADS + quad) =
      shape.gated + shape.head_gates != 0 ? result / (1.0f + exp(-gates)) : result;
}

INLINE void store_output(AttentionShape shape, IN(float) input, OUT(float4) output, int row,
                         int head, int quad, float4 result) {
  store_gated(shape, output, row, head, quad, result, load_gates(shape, input, row, head, quad));
}
