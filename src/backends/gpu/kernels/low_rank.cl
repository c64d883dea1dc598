// Adapters' terms. `down` is [component][input], and `up` is [component of a matrix][output], so
// neighbouring lanes read neighbouring weights of both. `reduced` is [token][shape.stride]. A
// token's sums take the same order whatever is beside it.

#if WEIGHT_KIND == 0
typedef float Weight;
#define LOAD_WEIGHT(weights, index) (weights)[index]
#define LOAD_QUAD(weights, quad) vload4(quad, weights)
#elif WEIGHT_KIND == 1
typedef ushort Weight;
#define LOAD_WEIGHT(weights, index) vload_half(index, (global const half*)(weights))
#define LOAD_QUAD(weights, quad) vload_half4(quad, (global const half*)(weights))
#else
typedef ushort Weight;
#define LOAD_WEIGHT(weights, index) as_float((uint)(weights)[index] << 16)
#define LOAD_QUAD(weights, quad) as_float4(convert_uint4(vload4(quad, weights)) << 16)
#endif

INLINE float4 add_quads(float4 left, float4 right) {
  return left + right;
}

DEFINE_REDUCTION(group_sum_quads, float4, add_quads)

INLINE float scale_of(global const int* batch, struct LowRankShape shape, int token) {
  const PackedHeader header = batch_header(batch);
  const int table = shape.on_outputs ? header.output_scales : header.row_scales;
  return as_float(batch[table + token * header.adapters + shape.adapter]);
}

// A work-group for each four components of `low_rank_tokens` tokens. `norm` may be null.
KERNEL(reduce_to_rank, group_lanes, 1)
(global const Weight* down, global const float4* factors, global const float4* norm,
 global const float4* input, global float* reduced, global const int* batch,
 const struct LowRankShape shape) {
  local float4 room[REDUCTION_ROOM];
  const int quads = shape.inputs / 4;
  const int first = get_group_id(1) * low_rank_tokens;
  const int count = min((int)low_rank_tokens, shape.tokens - first);
  down += get_group_id(0) * 4 * (size_t)shape.inputs;
  float4 sums[low_rank_tokens];
  float squares[low_rank_tokens];
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    sums[token] = 0;
    squares[token] = 0;
  }
  for (int quad = get_local_id(0); quad < quads; quad += group_lanes) {
    float4 weights[4];
    UNROLLED for (int component = 0; component < 4; ++component) {
      weights[component] = LOAD_QUAD(down, component * quads + quad);
    }
    UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
      float4 values = input[(size_t)(first + min(token, count - 1)) * quads + quad];
      squares[token] = add_products(squares[token], values, values);
      values = norm ? values * norm[quad] : values;
      sums[token].x = add_products(sums[token].x, weights[0], values);
      sums[token].y = add_products(sums[token].y, weights[1], values);
      sums[token].z = add_products(sums[token].z, weights[2], values);
      sums[token].w = add_products(sums[token].w, weights[3], values);
    }
  }
  // One reduction takes the four tokens' squares.
  float totals[low_rank_tokens];
  vstore4(group_sum_quads(room, vload4(0, squares)), 0, totals);
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    const float4 sum = group_sum_quads(room, sums[token]);
    if (get_local_id(0) == 0 && token < count) {
      const float divisor = norm ? rsqrt(totals[token] / shape.inputs + shape.epsilon) : 1;
      vstore4(sum * factors[get_group_id(0)] * (divisor * scale_of(batch, shape, first + token)),
              get_group_id(0), reduced + (first + token) * shape.stride + shape.first_component);
    }
  }
}

// The same for a table, whose input is the token. A lane for each component.
KERNEL(look_up_rank, group_lanes, 1)
(global const Weight* down, global const float* factors, global float* reduced,
 global const int* batch, const struct LowRankShape shape) {
  const int component = get_global_id(0);
  const int token = get_group_id(1);
  if (component < shape.rank) {
    reduced[token * shape.stride + shape.first_component + component] =
        LOAD_WEIGHT(down, (size_t)component * shape.inputs + row_token(batch, token)) *
        factors[component] * scale_of(batch, shape, token);
  }
}

// A lane for each output of `low_rank_tokens` tokens. `matrices` gives each output's matrix. The
// result is added to `sums`, or with `starts` to `bias`, which may be null.
KERNEL(expand_from_rank, group_lanes, 1)
(global const Weight* up, global const float* matrices, global const float* reduced,
 global const float* bias, global float* sums, global const int* batch,
 const struct LowRankShape shape, int outputs, int starts) {
  const int output = get_global_id(0);
  if (output >= outputs) {
    return;
  }
  const int first = get_group_id(1) * low_rank_tokens;
  const int count = min((int)low_rank_tokens, shape.tokens - first);
  reduced += first * shape.stride + shape.first_component + (int)matrices[output] * shape.rank;
  float results[low_rank_tokens];
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    results[token] = 0;
  }
  for (int component = 0; component < shape.rank; ++component) {
    const float weight = LOAD_WEIGHT(up, (size_t)component * outputs + output);
    UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
      const float value = reduced[min(token, count - 1) * shape.stride + component];
      results[token] = MULTIPLY_ADD(weight, value, results[token]);
    }
  }
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    if (token < count) {
      global float* sum = sums + (size_t)(first + token) * outputs + output;
      const float before = !starts ? *sum : bias ? bias[output] : 0;
      *sum = scale_of(batch, shape, first + token) != 0 ? before + results[token] : before;
    }
  }
}
