// The ops that turn an image or a recording into rows, and put those among a text's. Each has a
// lane for each column of each row of its output, so neighbouring lanes touch neighbouring floats.

KERNEL(splice_rows, group_lanes, 1)
(IN(float) source, OUT(float) output, IN(int) batch, Strip strip, int width, int accumulates) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  const int taken = AT(batch, batch_header(batch).media_rows + row);
  if (column < width && taken >= 0) {
    output += row * width + column;
    AT(output, 0) =
        read_strip(source, strip, taken, column) + (accumulates != 0 ? AT(output, 0) : 0);
  }
}

KERNEL(gather_rows, group_lanes, 1)
(IN(float) taps, IN(float) table, OUT(float) output, int width, int count, int entries) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    taps += row * 2 * count;
    float sum = AT(output, row * width + column);
    for (int tap = 0; tap < count; ++tap) {
      const size_t entry = clamp(convert_int_sat(AT(taps, tap)), 0, entries - 1);
      sum += AT(taps, count + tap) * AT(table, entry * width + column);
    }
    AT(output, row * width + column) = sum;
  }
}

// The mean of `count` rows. Rows that go side by side already lie so, and count as one.
KERNEL(fold_rows, group_lanes, 1)
(IN(float) input, OUT(float) output, int width, int count) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    float sum = 0;
    UNROLLED_BY(4) for (int member = 0; member < count; ++member) {
      sum += AT(input, (row * count + member) * width + column);
    }
    AT(output, row * width + column) = count > 1 ? sum / count : sum;
  }
}

// Each of these may be null.
#define MAP_ARGUMENTS IN(float) scales, IN(float) bias, IN(float) low, IN(float) high

INLINE float map_value(float value, int column, MAP_ARGUMENTS) {
  value = value * (GIVEN(scales) ? AT(scales, column) : 1) + (GIVEN(bias) ? AT(bias, column) : 0);
  if (GIVEN(low)) {
    value = value < AT(low, column) ? AT(low, column) : value;
    value = value > AT(high, column) ? AT(high, column) : value;
  }
  return value;
}

// The input may be the output.
KERNEL(map_rows, group_lanes, 1)
(IN(float) input, OUT(float) output, PointwiseShape shape, MAP_ARGUMENTS) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < shape.width) {
    float value =
        map_value(read_strip(input, shape.input, row, column), column, scales, bias, low, high);
    if (shape.gated != 0) {
      const int other = shape.width + column;
      value = apply_curve(shape.curve, value) *
              map_value(read_strip(input, shape.input, row, other), other, scales, bias, low, high);
    }
    AT(output, row * shape.output.stride + shape.output.first + column) = value;
  }
}
