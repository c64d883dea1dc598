// A residual of several streams, which lie side by side in a row, each `width` long.

// A lane loads this many columns before it stores one, so that it waits for memory only once.
#define AT_ONCE 8

// A lane for each column of each row of the output.
KERNEL(mix_streams, group_lanes, 1)
(IN(float) input, IN(float) gates, OUT(float) output, int width, int streams) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    float sum = 0;
    UNROLLED_BY(4) for (int stream = 0; stream < streams; ++stream) {
      const size_t place = (row * streams + stream) * width + column;
      sum += sigmoid(AT(gates, place)) * AT(input, place);
    }
    AT(output, row * width + column) = sum;
  }
}

// A work-group for each stream of each row. Its share comes from one dot product: of the row of
// `left` with the stream's weights in `right`, or of the stream's part of the rows of both.
KERNEL(spread_streams, group_lanes, 1)
(IN(float) input, IN(float) left, IN(float) right, OUT(float) output, SpreadShape shape) {
  LOCAL(room);
  const int row_width = get_num_groups(0) * shape.width;
  const size_t row = get_group_id(1);
  const size_t start = row * row_width + get_group_id(0) * shape.width;

  const bool learned = shape.shares == shares_learned;
  const bool matched = shape.shares == shares_matched;
  left += learned ? row * row_width : matched ? start : 0;
  right += learned ? size_t(get_group_id(0)) * row_width : matched ? start : 0;
  const float product = group_dot(PASS(room), left, right,
                                  learned   ? row_width
                                  : matched ? shape.width
                                            : 0);
  const float match = product * rsqrt(float(shape.width));
  const float root = sqrt(fabs(match) < shape.least_match ? shape.least_match : fabs(match));
  const float share = learned ? 2 * sigmoid(product) : matched ? sigmoid(sign(match) * root) : 1;

  input += row * shape.width;
  output += start;
  for (int begin = get_local_id(0); begin < shape.width; begin += AT_ONCE * group_lanes) {
    float results[AT_ONCE];
    UNROLLED for (int own = 0; own < AT_ONCE; ++own) {
      const int column =
          begin + own * group_lanes < shape.width ? begin + own * group_lanes : begin;
      results[own] = share * AT(input, column) + (shape.accumulates != 0 ? AT(output, column) : 0);
    }
    UNROLLED for (int own = 0; own < AT_ONCE; ++own) {
      if (begin + own * group_lanes < shape.width) {
        AT(output, begin + own * group_lanes) = results[own];
      }
    }
  }
}
