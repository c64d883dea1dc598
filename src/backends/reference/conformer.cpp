#include "backends/reference/conformer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/parallel_for.h"

namespace kamerton::reference {
namespace {

/// [frame][bin][channel]
using Planes = std::vector<Matrix>;

/// One bin of the frame whose taps start at `first_frame`. A lone input channel serves them all.
std::vector<double> filter_bin(const SubsampleOp::Filter& filter, const Planes& planes,
                               int first_frame, int bin) {
  std::vector<double> sums(filter.bias.begin(), filter.bias.end());
  for (int tap = 0; tap < SubsampleOp::taps; ++tap) {
    if (const int source = 2 * bin - 1 + tap % 3; source >= 0) {
      const std::vector<double>& values = planes[first_frame + tap / 3][source];
      for (std::size_t channel = 0; channel < sums.size(); ++channel) {
        sums[channel] +=
            filter.weights[tap * sums.size() + channel] * values[channel % values.size()];
      }
    }
  }
  return sums;
}

std::vector<double> mix_channels(const SubsampleOp::Mixer& mixer, std::span<const double> values) {
  std::vector<double> sums(mixer.bias.begin(), mixer.bias.end());
  for (std::size_t from = 0; from < values.size(); ++from) {
    for (std::size_t to = 0; to < sums.size(); ++to) {
      sums[to] += mixer.weights[from * sums.size() + to] * values[from];
    }
  }
  return sums;
}

/// Convolution number `level`, with its mixer and its ReLU.
Planes halve(const SubsampleOp& op, int level, const Planes& planes, std::span<const float> flags) {
  Planes result(planes.size() / 2, Matrix(planes.front().size() / 2));
  for (int frame = 0; frame < std::ssize(result); ++frame) {
    const int middle = ((frame + 1) << (level + 1)) - 1;
    for (int bin = 0; bin < std::ssize(result[frame]); ++bin) {
      std::vector<double>& values = result[frame][bin];
      values = filter_bin(op.filters.at(level), planes, 2 * frame, bin);
      if (level > 0) {
        values = mix_channels(op.mixers.at(level - 1), values);
      }
      for (double& value : values) {
        value = flags[middle] * std::max(value, 0.0);
      }
    }
  }
  return result;
}

/// One head of token `own`, which counts from the segment's start.
void attend_by_distance(const RelativeAttentionOp& op, const Segment& segment, const Operands& rows,
                        int own, int head) {
  const int all = op.heads * op.width;
  const int first = head * op.width;
  const auto part = [&](ActivationId id, int token, int column) {
    return rows(id)[segment.first_row + token].subspan(column + first, op.width);
  };
  const std::span<const float> query = part(op.input, own, 0);
  std::vector<double> scores(segment.rows);
  for (int other = 0; other < segment.rows; ++other) {
    const auto key = part(op.input, other, all);
    const auto distance = part(own >= other ? op.behind : op.ahead, std::abs(own - other), 0);
    for (int i = 0; i < op.width; ++i) {
      scores[other] += op.scale * ((double{query[i]} + op.content_bias[first + i]) * key[i] +
                                   (double{query[i]} + op.distance_bias[first + i]) * distance[i]);
    }
  }
  const double highest = std::ranges::max(scores);
  double total = 0;
  std::vector<double> sums(op.width);
  for (int other = 0; other < segment.rows; ++other) {
    const double weight = std::exp(scores[other] - highest);
    const auto value = part(op.input, other, 2 * all);
    total += weight;
    for (int i = 0; i < op.width; ++i) {
      sums[i] += weight * value[i];
    }
  }
  std::ranges::transform(sums, part(op.output, own, 0).begin(),
                         [&](double sum) { return static_cast<float>(sum / total); });
}

}  // namespace

void subsample(const SubsampleOp& op, Rows input, Rows output, int threads) {
  parallel_for(input.count(), threads, [&](int row) {
    Planes planes(SubsampleOp::frames);
    for (int index = 0; index < SubsampleOp::frames * op.bins; ++index) {
      planes[index / op.bins].push_back({input[row][index]});
    }
    for (int level = 0; level < std::ssize(op.filters); ++level) {
      planes = halve(op, level, planes, input[row].last(SubsampleOp::flags));
    }
    const Matrix& bins = planes.front();
    for (std::size_t index = 0; index < output[row].size(); ++index) {
      output[row][index] = static_cast<float>(bins[index % bins.size()][index / bins.size()]);
    }
  });
}

void relative_attention(const RelativeAttentionOp& op, const Batch& batch, const Operands& rows,
                        int threads) {
  for (const Segment& segment : batch.segments) {
    KAMERTON_ASSERT(segment.position == 0);
    parallel_for(segment.rows * op.heads, threads, [&](int task) {
      attend_by_distance(op, segment, rows, task / op.heads, task % op.heads);
    });
  }
}

void glu_conv(const GluConvOp& op, const Batch& batch, Rows input, Rows output) {
  for (int row = 0; row < batch.rows(); ++row) {
    const Segment& segment = batch.segment_of(row);
    KAMERTON_ASSERT(segment.position == 0);
    for (int channel = 0; channel < output.width; ++channel) {
      double sum = op.bias[channel];
      for (int tap = 0; tap < op.taps; ++tap) {
        const int source = row + tap - op.taps / 2;
        if (source >= segment.first_row && source < segment.first_row + segment.rows) {
          sum += sigmoid(input[source][output.width + channel]) * input[source][channel] *
                 op.weights[tap * output.width + channel];
        }
      }
      output[row][channel] = static_cast<float>(silu(sum));
    }
  }
}

}  // namespace kamerton::reference
