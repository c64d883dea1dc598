// The ops that turn an image or a recording into rows, and put those among a text's. Each has a
// lane for each column of each row of its output, so neighbouring lanes touch neighbouring floats.

KERNEL(splice_rows, group_lanes, 1)
(global const float* source, global float* output, global const int* batch,
 const struct Strip strip, int width, int accumulates) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  const int taken = batch[batch_header(batch).media_rows + row];
  if (column < width && taken >= 0) {
    global float* target = output + row * width + column;
    *target = read_strip(source, strip, taken, column) + (accumulates ? *target : 0);
  }
}

KERNEL(gather_rows, group_lanes, 1)
(global const float* taps, global const float* table, global float* output, int width, int count,
 int entries) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    taps += row * 2 * count;
    float sum = output[row * width + column];
    for (int tap = 0; tap < count; ++tap) {
      const size_t entry = clamp(convert_int_sat(taps[tap]), 0, entries - 1);
      sum += taps[count + tap] * table[entry * width + column];
    }
    output[row * width + column] = sum;
  }
}

// The mean of `count` rows. Rows that go side by side already lie so, and count as one.
KERNEL(fold_rows, group_lanes, 1)
(global const float* input, global float* output, int width, int count) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    float sum = 0;
    UNROLLED_BY(4) for (int member = 0; member < count; ++member) {
      sum += input[(row * count + member) * width + column];
    }
    output[row * width + column] = count > 1 ? sum / count : sum;
  }
}

// Each of these may be null.
#define MAP_ARGUMENTS                                                            \
  global const float *scales, global const float *bias, global const float *low, \
      global const float *high

INLINE float map_value(float value, int column, MAP_ARGUMENTS) {
  value = value * (scales ? scales[column] : 1) + (bias ? bias[column] : 0);
  if (low) {
    value = value < low[column] ? low[column] : value;
    value = value > high[column] ? high[column] : value;
  }
  return value;
}

// The input may be the output.
KERNEL(map_rows, group_lanes, 1)
(global const float* input, global float* output, const struct PointwiseShape shape,
 MAP_ARGUMENTS) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < shape.width) {
    float value =
        map_value(read_strip(input, shape.input, row, column), column, scales, bias, low, high);
    if (shape.gated) {
      const int other = shape.width + column;
      value = apply_curve(shape.curve, value) *
              map_value(read_strip(input, shape.input, row, other), other, scales, bias, low, high);
    }
    output[row * shape.output.stride + shape.output.first + column] = value;
  }
}
