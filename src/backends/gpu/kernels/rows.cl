// Ops that work a row at a time.

// A lane loads this many columns before it stores one, so that it waits for memory only once.
#define AT_ONCE 8

// A work-group for each stretch of `width` floats, in each row. `bias` may be null, and the input
// may be the output.
KERNEL(normalize_rows, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) weight, IN(float) bias, int width, float epsilon,
 int centered, int accumulates, float kept) {
  LOCAL(room);
  const int lane = get_local_id(0);
  const int first = get_group_id(0) * width;
  const size_t start = size_t(get_group_id(1)) * get_num_groups(0) * width + first;
  input += start;
  output += start;

  float sum = 0;
  UNROLLED_BY(8) for (int column = lane; column < centered * width; column += group_lanes) {
    sum += AT(input, column);
  }
  const float mean = group_sum(PASS(room), sum) / width;
  float squares = 0;
  UNROLLED_BY(8) for (int column = lane; column < width; column += group_lanes) {
    const float deviation = AT(input, column) - mean;
    squares += deviation * deviation;
  }
  const float factor = rsqrt(group_sum(PASS(room), squares) / width + epsilon);
  for (int begin = lane; begin < width; begin += AT_ONCE * group_lanes) {
    float results[AT_ONCE];
    UNROLLED for (int own = 0; own < AT_ONCE; ++own) {
      const int column = begin + own * group_lanes < width ? begin + own * group_lanes : begin;
      results[own] = (AT(input, column) - mean) * factor * AT(weight, first + column) +
                     (GIVEN(bias) ? AT(bias, first + column) : 0) +
                     (accumulates != 0 ? kept * AT(output, column) : 0);
    }
    UNROLLED for (int own = 0; own < AT_ONCE; ++own) {
      if (begin + own * group_lanes < width) {
        AT(output, begin + own * group_lanes) = results[own];
      }
    }
  }
}

// A work-group for each row. A sequence starts where the position is 0.
KERNEL(unfold_rows, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(int) batch, int rows, int width, int before, int after) {
  const int row = get_group_id(0);
  const int first = row_position(batch, row) == 0 ? 0 : -before;
  const int end = row + 1 == rows || row_position(batch, row + 1) == 0 ? width : width + after;
  input += size_t(row) * width + first;
  output += size_t(row) * (before + width + after);
  for (int place = get_local_id(0); place < before + width + after; place += group_lanes) {
    const int column = place - before;
    AT(output, place) = column >= first && column < end ? AT(input, column - first) : 0;
  }
}

// A lane for each channel of each row. A decode batch lists each row as a segment.
KERNEL(convolve_blocks, group_lanes, 1)
(IN(float) input, IN(float) corrections, OUT(float) output, IN(float) weights, IN(int) batch,
 int width, int taps, int group_width, int correction_width, int first_correction,
 int accumulates) {
  const int channel = get_global_id(0);
  const int row = get_group_id(1);
  const int reached = min(taps, batch_segment(batch, row).earlier + 1);
  if (channel < width) {
    corrections += row * correction_width + first_correction + channel / group_width;
    float sum = accumulates != 0 ? AT(output, row * width + channel) : 0;
    for (int tap = 0; tap < reached; ++tap) {
      sum += (AT(weights, tap * width + channel) + AT(corrections, tap * (width / group_width))) *
             AT(input, (row - tap) * width + channel);
    }
    AT(output, row * width + channel) = sum;
  }
}

// A lane for each column of each of the batch's outputs.
KERNEL(keep_outputs, group_lanes, 1)(IN(uint) rows, OUT(uint) kept, IN(int) batch, int width) {
  const int column = get_global_id(0);
  const int index = get_group_id(1);
  const size_t row = batch_output(batch, index).row;
  if (column < width) {
    AT(kept, size_t(index) * width + column) = AT(rows, row * width + column);
  }
}

// A lane for each column of each row.
KERNEL(multiply_rows, group_lanes, 1)
(OUT(float) values, IN(float) factors, int width, int factor_width, int first_factor) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    AT(values, row * width + column) *= AT(factors, row * factor_width + first_factor + column);
  }
}

// A lane for each column of each row of the output.
KERNEL(pad_rows, group_lanes, 1)(IN(float) input, OUT(float) output, int width, int padded_width) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < padded_width) {
    AT(output, row * padded_width + column) = column < width ? AT(input, row * width + column) : 0;
  }
}

// A lane for each float, or for several if the grid is smaller.
KERNEL(copy_rows, group_lanes, 1)(IN(float) input, OUT(float) output, int floats) {
  const int lanes = int(get_num_groups(0)) * group_lanes;
  for (int index = get_global_id(0); index < floats; index += lanes) {
    AT(output, index) = AT(input, index);
  }
}
