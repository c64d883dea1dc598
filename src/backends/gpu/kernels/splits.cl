// A few rows are too little to fill a device, so their positions are dealt among work-groups, the
// *splits*. For each query, a split leaves a partial result: its sums, and then a quad with its
// largest score and its total.

#define PARTIAL_QUADS (VALUE_QUADS + 1)

// One quad of one query's softmax, relative to the score `top`.
STRUCT(Result) {
  float top;
  float total;
  float4 sum;
};

// `partials` are those of one query, here and below.
INLINE void store_partial(COHERENT(float4) partials, int split, int quad, Result result) {
  partials += split * PARTIAL_QUADS;
  AT(partials, quad) = result.sum;
  if (quad == 0) {
    AT(partials, VALUE_QUADS) = float4(result.top, result.total, 0, 0);
  }
}

// It waits for memory once for every MERGED_AT_ONCE splits.
INLINE Result merge_partials(COHERENT(float4) partials, int splits, int quad) {
  Result result = {-FLT_MAX, 0.0f, splat4(0)};
  ROLLED for (int first = 0; first < splits; first += MERGED_AT_ONCE) {
    float2 summaries[MERGED_AT_ONCE];
    float4 sums[MERGED_AT_ONCE];
    UNROLLED for (int index = 0; index < MERGED_AT_ONCE; ++index) {
      COHERENT(float4) partial = partials + min(first + index, splits - 1) * PARTIAL_QUADS;
      summaries[index] = AT(partial, VALUE_QUADS).xy;
      sums[index] = AT(partial, quad);
    }
    float top = result.top;
    UNROLLED for (int index = 0; index < MERGED_AT_ONCE; ++index) {
      top = fmax(top, summaries[index].x);
    }
    const float rescale = exp(result.top - top);
    result.top = top;
    result.total *= rescale;
    result.sum *= rescale;
    UNROLLED for (int index = 0; index < MERGED_AT_ONCE; ++index) {
      const float weight = first + index < splits ? exp(summaries[index].x - top) : 0;
      result.total = MULTIPLY_ADD(weight, summaries[index].y, result.total);
      result.sum = MULTIPLY_ADD(splat4(weight), sums[index], result.sum);
    }
  }
  return result;
}

INLINE float4 mean_of(Result result, IN(float) sinks, int head) {
  return result.sum / (result.total + sink_weight(sinks, head, result.top));
}
