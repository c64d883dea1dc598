// Adapters' terms. `down` is [component][input], and `up` is [component of a matrix][output], so
// neighbouring lanes read neighbouring weights of both. `reduced` is [token][shape.stride]. A
// token's sums take the same order whatever is beside it.

#if WEIGHT_KIND == 0
#define Weight float
#define LOAD_WEIGHT(weights, index) AT(weights, index)
#define LOAD_QUAD(weights, quad) AT(AS_IN(float4, weights), quad)
#elif WEIGHT_KIND == 1
#define Weight half
#define LOAD_WEIGHT(weights, index) vload_half(index, weights)
#define LOAD_QUAD(weights, quad) vloada_half4(quad, weights)
#else
#define Weight ushort
#define LOAD_WEIGHT(weights, index) as_float(uint(AT(weights, index)) << 16)
#define LOAD_QUAD(weights, quad) widen_quad(AT(AS_IN(uint2, weights), quad))

INLINE float4 widen_quad(uint2 words) {
  return as_float4(
      uint4(words.x << 16, words.x & 0xFFFF0000u, words.y << 16, words.y & 0xFFFF0000u));
}
#endif

// A line for each token's four components, and then one for the tokens' squares.
#define LINES (low_rank_tokens + 1)
#define LINE_LEADERS 16
LOCAL_ARRAY(float4, lines, [LINES][group_lanes]);

// Leaves the sum of each line's lanes to its first LINE_LEADERS places.
INLINE void fold_lines(LOCAL(lines)) {
  const int line = get_local_id(0) / LINE_LEADERS;
  const int leader = get_local_id(0) % LINE_LEADERS;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (line < LINES) {
    float4 sum = lines[line][leader];
    for (int other = LINE_LEADERS; other < group_lanes; other += LINE_LEADERS) {
      sum += lines[line][leader + other];
    }
    lines[line][leader] = sum;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE float4 sum_line(LOCAL(lines), int line) {
  float4 sum = lines[line][0];
  for (int leader = 1; leader < LINE_LEADERS; ++leader) {
    sum += lines[line][leader];
  }
  return sum;
}

INLINE float scale_of(IN(int) batch, LowRankShape shape, int token) {
  const PackedHeader header = batch_header(batch);
  const int table = shape.on_outputs != 0 ? header.output_scales : header.row_scales;
  return AT(AS_IN(float, batch), table + token * header.adapters + shape.adapter);
}

// A work-group for each four components of `low_rank_tokens` tokens. `norm` may be null.
KERNEL(reduce_to_rank, group_lanes, 1)
(IN(Weight) down, IN(float4) factors, IN(float4) norm, IN(float4) input, OUT(float) reduced,
 IN(int) batch, LowRankShape shape) {
  LOCAL(lines);
  const int lane = get_local_id(0);
  const int quads = shape.inputs / 4;
  const int first = get_group_id(1) * low_rank_tokens;
  const int count = min(int(low_rank_tokens), shape.tokens - first);
  down += get_group_id(0) * 4 * size_t(shape.inputs);
  float4 sums[low_rank_tokens];
  float squares[low_rank_tokens];
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    sums[token] = splat4(0);
    squares[token] = 0;
  }
  for (int quad = lane; quad < quads; quad += group_lanes) {
    float4 weights[4];
    UNROLLED for (int component = 0; component < 4; ++component) {
      weights[component] = LOAD_QUAD(down, component * quads + quad);
    }
    UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
      float4 values = AT(input, size_t(first + min(token, count - 1)) * quads + quad);
      squares[token] = add_products(squares[token], values, values);
      values = GIVEN(norm) ? values * AT(norm, quad) : values;
      sums[token].x = add_products(sums[token].x, weights[0], values);
      sums[token].y = add_products(sums[token].y, weights[1], values);
      sums[token].z = add_products(sums[token].z, weights[2], values);
      sums[token].w = add_products(sums[token].w, weights[3], values);
    }
  }
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    lines[token][lane] = sums[token];
  }
  lines[low_rank_tokens][lane] = float4(squares[0], squares[1], squares[2], squares[3]);
  fold_lines(PASS(lines));
  if (lane < count) {
    const float4 totals = sum_line(PASS(lines), low_rank_tokens);
    const float total = lane == 0   ? totals.x
                        : lane == 1 ? totals.y
                        : lane == 2 ? totals.z
                                    : totals.w;
    const float divisor = GIVEN(norm) ? rsqrt(total / shape.inputs + shape.epsilon) : 1;
    const float4 sum = sum_line(PASS(lines), lane) * AT(factors, get_group_id(0));
    vstore4(sum * (divisor * scale_of(batch, shape, first + lane)), get_group_id(0),
            reduced + (first + lane) * shape.stride + shape.first_component);
  }
}

// The same for a table, whose input is the token. A lane for each component.
KERNEL(look_up_rank, group_lanes, 1)
(IN(Weight) down, IN(float) factors, OUT(float) reduced, IN(int) batch, LowRankShape shape) {
  const int component = get_global_id(0);
  const int token = get_group_id(1);
  if (component < shape.rank) {
    AT(reduced, token * shape.stride + shape.first_component + component) =
        LOAD_WEIGHT(down, size_t(component) * shape.inputs + row_token(batch, token)) *
        AT(factors, component) * scale_of(batch, shape, token);
  }
}

// A lane for each output of `low_rank_tokens` tokens. `matrices` gives each output's matrix. The
// result is added to `sums`, or with `starts` to `bias`, which may be null.
KERNEL(expand_from_rank, group_lanes, 1)
(IN(Weight) up, IN(float) matrices, IN(float) reduced, IN(float) bias, OUT(float) sums,
 IN(int) batch, LowRankShape shape, int outputs, int starts) {
  const int output = get_global_id(0);
  if (output >= outputs) {
    return;
  }
  const int first = get_group_id(1) * low_rank_tokens;
  const int count = min(int(low_rank_tokens), shape.tokens - first);
  reduced += first * shape.stride + shape.first_component + int(AT(matrices, output)) * shape.rank;
  float results[low_rank_tokens];
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    results[token] = 0;
  }
  for (int component = 0; component < shape.rank; ++component) {
    const float weight = LOAD_WEIGHT(up, size_t(component) * outputs + output);
    UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
      const float value = AT(reduced, min(token, count - 1) * shape.stride + component);
      results[token] = MULTIPLY_ADD(weight, value, results[token]);
    }
  }
  UNROLLED for (int token = 0; token < low_rank_tokens; ++token) {
    if (token < count) {
      OUT(float) sum = sums + size_t(first + token) * outputs + output;
      const float before = starts == 0 ? AT(sum, 0) : GIVEN(bias) ? AT(bias, output) : 0;
      AT(sum, 0) = scale_of(batch, shape, first + token) != 0 ? before + results[token] : before;
    }
  }
}
