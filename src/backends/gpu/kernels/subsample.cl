// A conformer's subsampling, in 32-bit floats. No plane of channels reaches global memory.

#define SIDE 15  // SubsampleOp::frames, and as many bins.
#define TAPS 9
#define MIDDLE(index) (4 * (index) + 3)  // Where in the patch a tap of the last filter is centred.

LOCAL_ARRAY(float, square, [SIDE * SIDE]);
LOCAL_ARRAY(float, present, [SIDE * SIDE]);
LOCAL_ARRAY(float, filtered, [TAPS][most_subsampled_channels]);
LOCAL_ARRAY(float, last, [most_subsampled_channels]);

// A filter or a mixer is its rows of weights, and then a row of biases.
INLINE float filter_twice(IN(float) first, IN(float) second, int channels, LOCAL(square),
                          LOCAL(present), int middle) {
  float sum = AT(second, TAPS * channels);
  ROLLED for (int outer = 0; outer < TAPS; ++outer) {
    const int centre = middle + 2 * ((outer / 3 - 1) * SIDE + outer % 3 - 1);
    float value = AT(first, TAPS * channels);
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      value += AT(first, tap * channels) * square[centre + (tap / 3 - 1) * SIDE + tap % 3 - 1];
    }
    sum += AT(second, outer * channels) * present[centre] * fmax(value, 0);
  }
  return sum;
}

// A work-group makes one bin of one row from a square patch of the spectrogram, and a lane takes
// whole channels. The first mixer is most of the work: each of its weights is read once, beside its
// neighbours', and serves the last filter's nine taps.
KERNEL(subsample_rows, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) filters, IN(float) mixers, int bins, int channels) {
  LOCAL(square);
  LOCAL(present);
  LOCAL(filtered);
  LOCAL(last);
  const int lane = get_local_id(0);
  const size_t row = get_group_id(1);
  const int filter_floats = (TAPS + 1) * channels;
  input += row * (SIDE * bins + SIDE + 1);
  for (int index = lane; index < SIDE * SIDE; index += group_lanes) {
    const int bin = 8 * int(get_group_id(0)) + index % SIDE - SIDE / 2;
    square[index] = bin < 0 ? 0 : AT(input, index / SIDE * bins + bin);
    present[index] = bin < 0 ? 0 : AT(input, SIDE * bins + index / SIDE);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = lane; channel < channels; channel += group_lanes) {
    ROLLED for (int tap = 0; tap < TAPS; ++tap) {
      filtered[tap][channel] =
          filter_twice(filters + channel, filters + filter_floats + channel, channels, PASS(square),
                       PASS(present), MIDDLE(tap / 3) * SIDE + MIDDLE(tap % 3));
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = lane; channel < channels; channel += group_lanes) {
    IN(float) third = filters + 2 * filter_floats + channel;
    float sums[TAPS];
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      sums[tap] = AT(mixers, channels * channels + channel);
    }
    for (int from = 0; from < channels; ++from) {
      const float weight = AT(mixers, from * channels + channel);
      UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
        sums[tap] += weight * filtered[tap][from];
      }
    }
    float sum = AT(third, TAPS * channels);
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
      sum += AT(third, tap * channels) * present[MIDDLE(tap / 3) * SIDE + MIDDLE(tap % 3)] *
             fmax(sums[tap], 0);
    }
    last[channel] = sum;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int channel = lane; channel < channels; channel += group_lanes) {
    IN(float) second = mixers + (channels + 1) * channels + channel;
    float sum = AT(second, channels * channels);
    for (int from = 0; from < channels; ++from) {
      sum += AT(second, from * channels) * last[from];
    }
    AT(output, (row * channels + channel) * get_num_groups(0) + get_group_id(0)) =
        present[SIDE * SIDE / 2] * fmax(sum, 0);
  }
}
