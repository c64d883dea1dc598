// Ops that work a row at a time.

// A work-group for each stretch of `width` floats, in each row. `bias` may be null, and the input
// may be the output.
KERNEL(normalize_rows, group_lanes, 1)
(global const float* input, global float* output, global const float* weight,
 global const float* bias, int width, float epsilon, int centered, int accumulates, float kept) {
  local float room[REDUCTION_ROOM];
  const int lane = get_local_id(0);
  const int first = get_group_id(0) * width;
  const size_t start = get_group_id(1) * get_num_groups(0) * width + first;
  input += start;
  output += start;

  float sum = 0;
  for (int column = lane; centered && column < width; column += group_lanes) {
    sum += input[column];
  }
  const float mean = group_sum(room, sum) / width;
  float squares = 0;
  for (int column = lane; column < width; column += group_lanes) {
    squares += (input[column] - mean) * (input[column] - mean);
  }
  const float factor = rsqrt(group_sum(room, squares) / width + epsilon);
  for (int column = lane; column < width; column += group_lanes) {
    output[column] = (input[column] - mean) * factor * weight[first + column] +
                     (bias ? bias[first + column] : 0) + (accumulates ? kept * output[column] : 0);
  }
}

// A work-group for each row. A sequence starts where the position is 0.
KERNEL(unfold_rows, group_lanes, 1)
(global const float* input, global float* output, global const int* batch, int rows, int width,
 int before, int after) {
  const int row = get_group_id(0);
  const int first = row_position(batch, row) == 0 ? 0 : -before;
  const int end = row + 1 == rows || row_position(batch, row + 1) == 0 ? width : width + after;
  input += (size_t)row * width;
  output += (size_t)row * (before + width + after) + before;
  for (int column = (int)get_local_id(0) - before; column < width + after; column += group_lanes) {
    output[column] = column >= first && column < end ? input[column] : 0;
  }
}

// A lane for each channel of each row. A decode batch lists each row as a segment.
KERNEL(convolve_blocks, group_lanes, 1)
(global const float* input, global const float* corrections, global float* output,
 global const float* weights, global const int* batch, int width, int taps, int group_width,
 int correction_width, int first_correction, int accumulates) {
  const int channel = get_global_id(0);
  const int row = get_group_id(1);
  const int reached = min(taps, batch_segment(batch, row).earlier + 1);
  if (channel < width) {
    corrections += row * correction_width + first_correction + channel / group_width;
    float sum = accumulates ? output[row * width + channel] : 0;
    for (int tap = 0; tap < reached; ++tap) {
      sum += (weights[tap * width + channel] + corrections[tap * (width / group_width)]) *
             input[(row - tap) * width + channel];
    }
    output[row * width + channel] = sum;
  }
}

// A lane for each column. Rows only move towards the front, so none is lost before its turn.
KERNEL(keep_outputs, group_lanes, 1)
(global uint* rows, global const int* batch, int width, int outputs) {
  const size_t column = get_global_id(0);
  for (int kept = 0; column < width && kept < outputs; ++kept) {
    rows[(size_t)kept * width + column] =
        rows[(size_t)batch_output(batch, kept).row * width + column];
  }
}

// A lane for each column of each row.
KERNEL(multiply_rows, group_lanes, 1)
(global float* values, global const float* factors, int width, int factor_width, int first_factor) {
  const size_t column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < width) {
    values[row * width + column] *= factors[row * factor_width + first_factor + column];
  }
}

// A lane for each column of each row of the output.
KERNEL(pad_rows, group_lanes, 1)
(global const float* input, global float* output, int width, int padded_width) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column < padded_width) {
    output[row * padded_width + column] = column < width ? input[row * width + column] : 0;
  }
}

// A lane for each float.
KERNEL(copy_rows, group_lanes, 1)(global const float* input, global float* output, int floats) {
  const int index = get_global_id(0);
  if (index < floats) {
    output[index] = input[index];
  }
}
