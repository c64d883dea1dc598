// The KV cache, in the device-neutral layout: [page][KV head][slot], then a head in GGUF blocks.
// KEY_BITS and VALUE_BITS are 16, 8 or 4, for F16, Q8_0 and Q4_0. CROSS is 1 for cross attention,
// and STORES is 1 if the input has keys and values. A value is the first VALUE_WIDTH elements of a
// cached head, which is a key if the cache has no others. SPAN_TOKENS is 0 unless spans are
// indexed. ALIGNED_ROWS is 1 if the input's rows are whole quads.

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

// The positions that a row sees, from `begin` up to `end`, without the rest of its block.
STRUCT(Extent) {
  int begin;
  int end;
};

INLINE Extent causal_extent(AttentionShape shape, int position) {
  const Extent extent = {shape.window > 0 ? max(0, position + 1 - shape.window) : 0, position + 1};
  return extent;
}

// All that a row of a segment sees. It is counted from the segment's first.
INLINE Extent prompt_extent(IN(int) batch, AttentionShape shape, PackedSegment segment, int row) {
  const int position = segment.position + row;
  Extent extent = causal_extent(shape, position);
  if (SEES_MEDIA != 0) {
    extent.end = AT(batch, batch_header(batch).last_seen + segment.first_row + row) + 1;
  } else if (shape.reach > 0) {
    extent.begin = max(0, position - shape.reach);
    extent.end += shape.reach;
  } else if (shape.bidirectional != 0) {
    extent.end += segment.rows;
  }
  extent.end = min(extent.end, segment.position + (CROSS != 0 ? 0 : segment.rows));
  return extent;
}

// Where a row's key and value go, and where it lies for a RoPE with axes.
STRUCT(RowPlace) {
  int position;
  int page;
  int3 axes;
};

// A row's entries in a table of the batch that is [3][rows].
INLINE int3 axes_of(IN(int) batch, PackedHeader header, int table, int row) {
  const int rows = header.positions - header.tokens;
  IN(int) own = batch + (table + row);
  return int3(AT(own, 0), AT(own, rows), AT(own, 2 * rows));
}

INLINE RowPlace place_in(IN(int) batch, PackedHeader header, AttentionShape shape, int row,
                         int position) {
  const int pages = shape.window > 0 ? header.row_window_pages : header.row_pages;
  const RowPlace place = {
      position, AT(batch, pages + row),
      ROPE_AXES != 0 ? axes_of(batch, header, header.places, row) : int3(0, 0, 0)};
  return place;
}

INLINE RowPlace place_of(IN(int) batch, AttentionShape shape, int row) {
  return place_in(batch, batch_header(batch), shape, row, row_position(batch, row));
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

INLINE void store_halves(float4 values, int quad, OUT(uchar) head) {
#ifdef __OPENCL_VERSION__
  vstorea_half4(values, quad, AS_OUT(half, head));
#else
  AT(AS_OUT(uint2, head), quad) = uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
#endif
}

// The byte or the nibble that stands for a value, which has been divided by its block's scale.
INLINE uint encode_level(int bits, float scaled) {
  return bits == 8 ? uint(clamp(convert_int_sat(round(scaled)), -128, 127)) & 255u
                   : uint(clamp(convert_int_sat(scaled + 8.5f), 0, 15));
}

// Four of them, one to a byte.
INLINE uint encode_levels(int bits, float scale, float4 values) {
  values *= fabs(scale) > 1.17549435e-38f ? 1 / scale : 0;
  return encode_level(bits, values.x) | encode_level(bits, values.y) << 8 |
         encode_level(bits, values.z) << 16 | encode_level(bits, values.w) << 24;
}

// Where a head starts in the op's input. Heads count queries, then keys, then values.
INLINE size_t input_offset(AttentionShape shape, int row, int head) {
  const int gates = shape.gated != 0 ? shape.heads : 0;
  return size_t(row) * shape.input_width + (head + min(head, gates)) * HEAD_WIDTH;
}

// A gated query's gates count as more of its quads.
INLINE float4 load_input(IN(float) input, AttentionShape shape, int row, int head, int quad) {
  input += input_offset(shape, row, head);
  return ALIGNED_ROWS != 0 ? AT(AS_IN(float4, input), quad) : vload4(quad, input);
}

// A head's sink adds this to a softmax's total, whose largest score was `top`. `sinks` may be null.
INLINE float sink_weight(IN(float) sinks, int head, float top) {
  return GIVEN(sinks) ? exp(AT(sinks, head) - top) : 0;
}

// The logits of the gates on a quad of a head's result, if it has any.
INLINE float4 load_gates(AttentionShape shape, IN(float) input, int row, int head, int quad) {
  if (shape.gated != 0) {
    return load_input(input, shape, row, head, HEAD_QUADS + quad);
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
