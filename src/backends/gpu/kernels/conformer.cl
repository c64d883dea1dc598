// A conformer's attention and convolution, in 32-bit floats. They are under a tenth of its
// arithmetic, so what matters is that no matrix of scores reaches global memory.

#define KEYS (group_lanes / relative_queries)
#define DISTANCES (relative_queries + KEYS - 1)
#define PITCH (widest_relative_head + 1)  // Spreads neighbouring rows over the banks.
#define OWN_COLUMNS (widest_relative_head / KEYS)

LOCAL_ARRAY(float, for_keys, [relative_queries][PITCH]);
LOCAL_ARRAY(float, for_distances, [relative_queries][PITCH]);
LOCAL_ARRAY(float, keys, [KEYS][PITCH]);
LOCAL_ARRAY(float, values, [KEYS][PITCH]);
LOCAL_ARRAY(float, distances, [DISTANCES][PITCH]);
LOCAL_ARRAY(float, scores, [relative_queries][KEYS]);

// A work-group takes a few queries of one head through a segment, KEYS at a time, which lie at only
// DISTANCES from them. A lane scores one key for one query, and sums some of that query's columns.
// The last token stands in for those past the end.
KERNEL(attend_by_distance, group_lanes, 1)
(IN(float) input, IN(float) behind, IN(float) ahead, IN(float) content_bias,
 IN(float) distance_bias, OUT(float) output, int first_row, int rows, int width, float scale) {
  LOCAL(for_keys);
  LOCAL(for_distances);
  LOCAL(keys);
  LOCAL(values);
  LOCAL(distances);
  LOCAL(scores);
  const int lane = get_local_id(0);
  const int own = lane / KEYS;
  const int key = lane % KEYS;
  const int first_query = get_group_id(0) * relative_queries;
  const int head = get_group_id(1) * width;
  const size_t row_width = get_num_groups(1) * width;
  const size_t start = first_row * row_width + head;
  input += 3 * first_row * row_width + head;
  for (int column = key; column < width; column += KEYS) {
    const float query = AT(input, 3 * row_width * min(first_query + own, rows - 1) + column);
    for_keys[own][column] = scale * (query + AT(content_bias, head + column));
    for_distances[own][column] = scale * (query + AT(distance_bias, head + column));
  }

  float highest = -INFINITY;
  float total = 0;
  float sums[OWN_COLUMNS];
  UNROLLED for (int index = 0; index < OWN_COLUMNS; ++index) {
    sums[index] = 0;
  }
  for (int first = 0; first < rows; first += KEYS) {
    for (int index = lane; index < DISTANCES * width; index += group_lanes) {
      const int row = index / width;
      const int column = index % width;
      const int distance = first_query - first + row - (KEYS - 1);
      IN(float) table = distance < 0 ? ahead : behind;
      distances[row][column] =
          AT(table, start + row_width * min(int(abs(distance)), rows - 1) + column);
      if (row < KEYS) {
        IN(float) token = input + 3 * row_width * min(first + row, rows - 1) + column;
        keys[row][column] = AT(token, row_width);
        values[row][column] = AT(token, 2 * row_width);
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
      AT(output, start + row_width * (first_query + own) + index * KEYS + key) =
          sums[index] / total;
    }
  }
}

// A lane for each channel of each row. A neighbour is in the same sequence if its position says so,
// since every sequence starts at 0.
KERNEL(convolve_glu, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) weights, IN(float) bias, IN(int) batch, int channels,
 int taps) {
  const int channel = get_global_id(0);
  const int row = get_group_id(1);
  if (channel < channels) {
    float sum = AT(bias, channel);
    for (int tap = 0; tap < taps; ++tap) {
      const int source = row + tap - taps / 2;
      if (source >= 0 && source < int(get_num_groups(1)) &&
          row_position(batch, source) - row_position(batch, row) == source - row) {
        IN(float) own = input + size_t(source) * 2 * channels + channel;
        sum += AT(weights, tap * channels + channel) * AT(own, 0) * sigmoid(AT(own, channels));
      }
    }
    AT(output, size_t(row) * channels + channel) = sum * sigmoid(sum);
  }
}
