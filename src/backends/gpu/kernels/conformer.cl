// A conformer's ops, in 32-bit floats. Together they are a tenth of its arithmetic, so what matters
// is that no plane of channels and no matrix of scores ever reaches global memory.

#define SIDE 15  // SubsampleOp::frames, and as many bins.
#define TAPS 9
#define MIDDLE(index) (4 * (index) + 3)  // Where in the patch a tap of the last filter is centred.

// A filter or a mixer is its rows of weights, and then a row of biases.
INLINE float filter_twice(global const float* first, global const float* second, int channels,
                          local const float* patch, local const float* present, int middle) {
  float sum = second[TAPS * channels];
  ROLLED for (int outer = 0; outer < TAPS; ++outer) {
    const int centre = middle + 2 * ((outer / 3 - 1) * SIDE + outer % 3 - 1);
    float value = first[TAPS * channels];
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      value += first[tap * channels] * patch[centre + (tap / 3 - 1) * SIDE + tap % 3 - 1];
    }
    sum += second[outer * channels] * present[centre] * fmax(value, 0);
  }
  return sum;
}

// A work-group makes one bin of one row from a square patch of the spectrogram, and a lane takes
// whole channels. The first mixer is most of the work: each of its weights is read once, beside its
// neighbours', and serves the last filter's nine taps.
KERNEL(subsample_rows, group_lanes, 1)
(global const float* input, global float* output, global const float* filters,
 global const float* mixers, int bins, int channels) {
  local float patch[SIDE * SIDE];
  local float present[SIDE * SIDE];
  local float filtered[TAPS][most_subsampled_channels];
  local float last[most_subsampled_channels];
  const int lane = get_local_id(0);
  const size_t row = get_group_id(1);
  const int filter_floats = (TAPS + 1) * channels;
  input += row * (SIDE * bins + SIDE + 1);
  for (int index = lane; index < SIDE * SIDE; index += group_lanes) {
    const int bin = 8 * (int)get_group_id(0) + index % SIDE - SIDE / 2;
    patch[index] = bin < 0 ? 0 : input[index / SIDE * bins + bin];
    present[index] = bin < 0 ? 0 : input[SIDE * bins + index / SIDE];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = lane; channel < channels; channel += group_lanes) {
    ROLLED for (int tap = 0; tap < TAPS; ++tap) {
      filtered[tap][channel] =
          filter_twice(filters + channel, filters + filter_floats + channel, channels, patch,
                       present, MIDDLE(tap / 3) * SIDE + MIDDLE(tap % 3));
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = lane; channel < channels; channel += group_lanes) {
    global const float* third = filters + 2 * filter_floats + channel;
    float sums[TAPS];
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      sums[tap] = mixers[channels * channels + channel];
    }
    for (int from = 0; from < channels; ++from) {
      const float weight = mixers[from * channels + channel];
      UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
        sums[tap] += weight * filtered[tap][from];
      }
    }
    float sum = third[TAPS * channels];
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      sum += third[tap * channels] * present[MIDDLE(tap / 3) * SIDE + MIDDLE(tap % 3)] *
             fmax(sums[tap], 0);
    }
    last[channel] = sum;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = lane; channel < channels; channel += group_lanes) {
    global const float* second = mixers + (channels + 1) * channels + channel;
    float sum = second[channels * channels];
    for (int from = 0; from < channels; ++from) {
      sum += second[from * channels] * last[from];
    }
    output[(row * channels + channel) * get_num_groups(0) + get_group_id(0)] =
        present[SIDE * SIDE / 2] * fmax(sum, 0);
  }
}

#define KEYS (group_lanes / relative_queries)
#define DISTANCES (relative_queries + KEYS - 1)
#define PITCH (widest_relative_head + 1)  // Spreads neighbouring rows over the banks.
#define OWN_COLUMNS (widest_relative_head / KEYS)

// A work-group takes a few queries of one head through a segment, KEYS at a time, which lie at only
// DISTANCES from them. A lane scores one key for one query, and sums some of that query's columns.
// The last token stands in for those past the end.
KERNEL(attend_by_distance, group_lanes, 1)
(global const float* input, global const float* behind, global const float* ahead,
 global const float* content_bias, global const float* distance_bias, global float* output,
 int first_row, int rows, int width, float scale) {
  local float for_keys[relative_queries][PITCH];
  local float for_distances[relative_queries][PITCH];
  local float keys[KEYS][PITCH];
  local float values[KEYS][PITCH];
  local float distances[DISTANCES][PITCH];
  local float scores[relative_queries][KEYS];
  const int lane = get_local_id(0);
  const int own = lane / KEYS;
  const int key = lane % KEYS;
  const int first_query = get_group_id(0) * relative_queries;
  const int head = get_group_id(1) * width;
  const size_t all = get_num_groups(1) * width;
  const size_t start = first_row * all + head;
  input += 3 * first_row * all + head;
  for (int column = key; column < width; column += KEYS) {
    const float query = input[3 * all * min(first_query + own, rows - 1) + column];
    for_keys[own][column] = scale * (query + content_bias[head + column]);
    for_distances[own][column] = scale * (query + distance_bias[head + column]);
  }

  float highest = -INFINITY;
  float total = 0;
  float sums[OWN_COLUMNS] = {0};
  for (int first = 0; first < rows; first += KEYS) {
    for (int index = lane; index < DISTANCES * width; index += group_lanes) {
      const int row = index / width;
      const int column = index % width;
      const int distance = first_query - first + row - (KEYS - 1);
      distances[row][column] =
          (distance < 0 ? ahead : behind)[start + all * min((int)abs(distance), rows - 1) + column];
      if (row < KEYS) {
        global const float* token = input + 3 * all * min(first + row, rows - 1) + column;
        keys[row][column] = token[all];
        values[row][column] = token[2 * all];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float score = 0;
    for (int column = 0; column < width; ++column) {
      score += for_keys[own][column] * keys[key][column] +
               for_distances[own][column] * distances[own - key + KEYS - 1][column];
    }
    scores[own][key] = first + key < rows ? score : -INFINITY;
    barrier(CLK_LOCAL_MEM_FENCE);
    float next = highest;
    for (int other = 0; other < KEYS; ++other) {
      next = fmax(next, scores[own][other]);
    }
    const float kept = exp(highest - next);
    highest = next;
    total *= kept;
    UNROLLED for (int index = 0; index < OWN_COLUMNS; ++index) {
      sums[index] *= kept;
    }
    for (int other = 0; other < KEYS; ++other) {
      const float weight = exp(scores[own][other] - next);
      total += weight;
      UNROLLED for (int index = 0; index < OWN_COLUMNS; ++index) {
        sums[index] += weight * values[other][min(index * KEYS + key, width - 1)];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  UNROLLED for (int index = 0; index < OWN_COLUMNS; ++index) {
    if (first_query + own < rows && index * KEYS + key < width) {
      output[start + all * (first_query + own) + index * KEYS + key] = sums[index] / total;
    }
  }
}

// A lane for each channel of each row. A neighbour is in the same sequence if its position says so,
// since every sequence starts at 0.
KERNEL(convolve_glu, group_lanes, 1)
(global const float* input, global float* output, global const float* weights,
 global const float* bias, global const int* batch, int channels, int taps) {
  const int channel = get_global_id(0);
  const int row = get_group_id(1);
  if (channel < channels) {
    float sum = bias[channel];
    for (int tap = 0; tap < taps; ++tap) {
      const int source = row + tap - taps / 2;
      if (source >= 0 && source < (int)get_num_groups(1) &&
          row_position(batch, source) - row_position(batch, row) == source - row) {
        global const float* own = input + (size_t)2 * source * channels + channel;
        sum += weights[tap * channels + channel] * own[0] * sigmoid(own[channels]);
      }
    }
    output[(size_t)row * channels + channel] = sum * sigmoid(sum);
  }
}
