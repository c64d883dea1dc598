// A residual of several streams, which lie side by side in a row, each `width` long.

// A lane for each column of each row of the output.
KERNEL(mix_streams, group_lanes, 1)
(global const float* input, global const float* gates, global float* output, int width,
 int streams) {
  const size_t column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    float sum = 0;
    UNROLLED_BY(4) for (int stream = 0; stream < streams; ++stream) {
      const size_t place = (row * streams + stream) * width + column;
      sum += sigmoid(gates[place]) * input[place];
    }
    output[row * width + column] = sum;
  }
}

// A work-group for each stream of each row. Its share comes from one dot product: of the row of
// `left` with the stream's weights in `right`, or of the stream's part of the rows of both.
KERNEL(spread_streams, group_lanes, 1)
(global const float* restrict input, global const float* left, global const float* right,
 global float* restrict output, const struct SpreadShape shape) {
  local float room[REDUCTION_ROOM];
  const int row_width = get_num_groups(0) * shape.width;
  const size_t row = get_group_id(1);
  const size_t start = row * row_width + get_group_id(0) * shape.width;

  const bool learned = shape.shares == shares_learned;
  const bool matched = shape.shares == shares_matched;
  const float product = group_dot(room,
                                  left + (learned   ? row * row_width
                                          : matched ? start
                                                    : 0),
                                  right + (learned   ? get_group_id(0) * row_width
                                           : matched ? start
                                                     : 0),
                                  learned   ? row_width
                                  : matched ? shape.width
                                            : 0);
  const float match = product * rsqrt((float)shape.width);
  const float root = sqrt(fabs(match) < shape.least_match ? shape.least_match : fabs(match));
  const float share = learned ? 2 * sigmoid(product) : matched ? sigmoid(sign(match) * root) : 1;

  input += row * shape.width;
  output += start;
  UNROLLED_BY(8) for (int column = get_local_id(0); column < shape.width; column += group_lanes) {
    output[column] = share * input[column] + (shape.accumulates ? output[column] : 0);
  }
}
