#pragma once

#include "backends/cpu/kernels/elementwise.h"

/// Convolutions and the gated delta rule.
namespace kamerton::cpu::KAMERTON_ISA {

/// Takes the next input of the vector of channels from `first` on, and returns their convolution.
[[gnu::always_inline]] inline Floats convolve(const ConvTask& task, int first, Floats input) {
  const int left = task.count - first;
  Floats sum = input * load_some(task.weights + (task.taps - 1) * task.channels + first, left);
  for (int age = task.taps - 2; age >= 0; --age) {
    const std::size_t index = age * task.channels + first;
    const Floats older = load_some(task.history + index, left);
    sum += older * load_some(task.weights + index, left);
    store_some(task.history + index, left, input);
    input = older;
  }
  return sum;
}

inline void convolve_gated(const ConvTask& task, float* output) {
  for (int token = 0; token < task.tokens; ++token, output += task.channels) {
    const float* row = task.input + token * task.input_stride;
    for (int i = 0; i < task.count; i += lanes) {
      const auto part = [&](int index) {
        const float* address = row + index * task.channels + i;
        prefetch_later_row(address, task.input_stride, 1);
        return load_some(address, task.count - i);
      };
      store_some(output + i, task.count - i, part(1) * convolve(task, i, part(0) * part(2)));
    }
  }
}

inline void convolve_centered(const ConvTask& task, float* output) {
  for (int token = 0; token < task.tokens; ++token, output += task.channels) {
    for (int i = 0; i < task.count; i += lanes) {
      const int left = task.count - i;
      const auto part = [&](int row, int index) {
        const float* address = task.input + row * task.input_stride + index * task.channels + i;
        prefetch_later_row(address, task.input_stride, 1);
        return load_some(address, left);
      };
      Floats sum{};
      for (int tap = 0; tap < task.taps; ++tap) {
        if (const int row = token + tap - task.taps / 2; row >= 0 && row < task.tokens) {
          sum +=
              part(row, 0) * part(row, 2) * load_some(task.weights + tap * task.channels + i, left);
        }
      }
      store_some(output + i, left, part(token, 1) * sum);
    }
  }
}

inline void convolve_head(const ConvTask& task, float length, float epsilon) {
  for (int token = 0; token < task.tokens; ++token) {
    float* row = task.input + token * task.input_stride;
    prefetch_later_row(row, task.input_stride, task.count);
    Floats squares{};
    for (int i = 0; i < task.count; i += lanes) {
      const Floats sum = convolve(task, i, load_some(row + i, task.count - i));
      const Floats value = sum * sigmoid(sum);
      squares += value * value;
      store_some(row + i, task.count - i, value);
    }
    if (length != 0) {
      const float factor = length / __builtin_sqrtf(sum_of(squares) + epsilon);
      for (int i = 0; i < task.count; i += lanes) {
        store_some(row + i, task.count - i, load_some(row + i, task.count - i) * factor);
      }
    }
  }
}

/// Each tap reads its row where that lies, so the history moves only once, at the end.
inline void convolve_silu(const ConvTask& task, const SiluConvTask& silu) {
  const int kept = (task.taps - 1) * silu.dilation;
  const auto row_at = [&](int token) -> const float* {
    return token < 0 ? task.history + (kept + token) * task.channels
                     : task.input + token * task.input_stride;
  };
  for (int token = 0; token < task.tokens; ++token) {
    std::array<const float*, ChannelConv::max_taps> rows{};
    for (int tap = 0; tap < task.taps; ++tap) {
      rows[tap] = row_at(token - kept + tap * silu.dilation);
    }
    float* output = silu.output + token * task.channels;
    prefetch_later_row(row_at(token), task.input_stride, task.count);
    prefetch_later_row(output, task.channels, task.count);
    for (int i = 0; i < task.count; i += lanes) {
      const int left = task.count - i;
      Floats sum = silu.bias != nullptr ? load_some(silu.bias + i, left) : Floats{};
      for (int tap = 0; tap < task.taps; ++tap) {
        sum += load_some(rows[tap] + i, left) *
               load_some(task.weights + tap * task.channels + i, left);
      }
      const Floats earlier = silu.accumulates ? load_some(output + i, left) : Floats{};
      store_some(output + i, left, earlier + sum * sigmoid(sum));
    }
  }
  for (int age = 0; age < kept; ++age) {
    std::memcpy(task.history + age * task.channels, row_at(task.tokens - kept + age),
                task.count * sizeof(float));
  }
}

/// A few tokens of the delta rule, which read the matrix once and write it once between them. What
/// each would have seen of the earlier ones' updates follows from the products of their keys.
template <int Tokens>
class DeltaChunk {
 public:
  DeltaChunk(const DeltaTask& task, int first_token)
      : task_(task),
        start_(first_token * task.input_stride),
        output_(task.output + first_token * task.output_stride) {
    for (int token = 0; token < Tokens; ++token) {
      prefetch_later_row(row(task.queries, token), task.input_stride, task.key_width);
      prefetch_later_row(row(task.keys, token), task.input_stride, task.key_width);
      prefetch_later_row(row(task.values, token), task.input_stride, task.value_width);
      prefetch_later_row(row(task.gates, token), task.input_stride, task.value_width);
      prefetch_later_row(row(task.alphas, token), task.input_stride, 1);
      prefetch_later_row(row(task.betas, token), task.input_stride, 1);
      prefetch_later_row(output_ + token * task.output_stride, task.output_stride,
                         task.value_width);
      weigh(token);
    }
  }

  void run() const {
    constexpr int strips = Tokens == 1 ? 4 : vector_bytes == 32 ? 1 : 2;
    int column = 0;
    for (; column + strips * lanes <= task_.value_width; column += strips * lanes) {
      advance<strips>(column, std::integral_constant<int, lanes>{});
    }
    for (; column < task_.value_width; column += lanes) {
      advance<1>(column, task_.value_width - column);
    }
    for (int token = 0; token < Tokens; ++token) {
      float* output = output_ + token * task_.output_stride;
      normalize(output, task_.norm_weight, task_.norm_epsilon, task_.value_width, output);
      for (int i = 0; i < task_.value_width; i += lanes) {
        const int left = task_.value_width - i;
        const Floats gate = load_some(row(task_.gates, token) + i, left);
        const Floats factor = task_.sigmoid_gates ? broadcast<Floats>(1.0F) : gate;
        store_some(output + i, left, load_some(output + i, left) * factor * sigmoid(gate));
      }
    }
  }

 private:
  [[nodiscard]] const float* row(const float* first, int token) const {
    return first + start_ + token * task_.input_stride;
  }

  /// Keeps the arithmetic that follows clear of slow subnormal numbers.
  static float flushed(float decay) { return decay < 1e-18F ? 0 : decay; }

  void weigh(int token) {
    const float time = *row(task_.alphas, token) + task_.time_bias;
    const float softplus = time > 20 ? time : __builtin_log1pf(__builtin_expf(time));
    const float decay = flushed(__builtin_expf(task_.decay_rate * softplus));
    strengths_[token] = 1 / (1 + __builtin_expf(-*row(task_.betas, token)));
    kept_[token] = token == 0 ? decay : flushed(decay * kept_[token - 1]);
    for (int source = 0; source <= token; ++source) {
      lasting_[source] = Tokens == 1 || source == token ? 1 : flushed(decay * lasting_[source]);
      const auto overlap = [&](const float* first) {
        return lasting_[source] * dot(row(first, token), row(task_.keys, source), task_.key_width);
      };
      query_overlaps_[token][source] = overlap(task_.queries);
      key_overlaps_[token][source] = source < token ? overlap(task_.keys) : 0;
    }
  }

  /// Columns of the matrix are independent. Each strip has `count` of them.
  template <int Strips>
  void advance(int column, auto count) const {
    const float* keys = row(task_.keys, 0);
    const float* queries = row(task_.queries, 0);
    const std::size_t stride = task_.input_stride;
    const std::size_t width = task_.value_width;
    float* const matrix = task_.matrix + column;

    Tile<Floats, Strips, Tokens> updates;
    Tile<Floats, Strips, Tokens> answers;
    clear(updates);
    clear(answers);
    for (int i = 0; i < task_.key_width; ++i) {
      for_each_in(updates, [&](int token, int strip, Floats& update) {
        const Floats state = load_some(matrix + i * width + strip * lanes, count);
        update += state * keys[token * stride + i];
        answers[token][strip] += state * queries[token * stride + i];
      });
    }

    for_each_in(updates, [&](int token, int strip, Floats& update) {
      const int first = column + strip * lanes;
      Floats recalled = update * kept_[token];
      Floats answer = answers[token][strip] * kept_[token];
      KAMERTON_UNROLL
      for (int source = 0; source < Tokens - 1 && source < token; ++source) {
        recalled += updates[source][strip] * key_overlaps_[token][source];
        answer += updates[source][strip] * query_overlaps_[token][source];
      }
      const Floats value = load_some(row(task_.values, token) + first, count);
      update = (value - recalled) * strengths_[token];
      store_some(output_ + token * task_.output_stride + first, count,
                 answer + update * query_overlaps_[token][token]);
    });

    for_each_in(updates, [&](int token, int, Floats& update) { update *= lasting_[token]; });
    const float kept = kept_[Tokens - 1];
    for (int i = 0; i < task_.key_width; ++i) {
      std::array<Floats, Strips> states;
      for_each_in(updates, [&](int token, int strip, Floats& update) {
        if (token == 0) {
          states[strip] = load_some(matrix + i * width + strip * lanes, count) * kept;
        }
        states[strip] += update * keys[token * stride + i];
      });
      KAMERTON_UNROLL
      for (int strip = 0; strip < Strips; ++strip) {
        store_some(matrix + i * width + strip * lanes, count, states[strip]);
      }
    }
  }

  using PerToken = std::array<float, Tokens>;

  const DeltaTask& task_;
  std::size_t start_;
  float* output_;
  PerToken strengths_{};
  PerToken kept_{};     ///< How much of the chunk's first matrix is left at each token.
  PerToken lasting_{};  ///< How much of each token's update is left at the last one weighed.
  /// [token][source]: a token's product with the source's key, times the decay between them.
  std::array<PerToken, Tokens> key_overlaps_{};
  std::array<PerToken, Tokens> query_overlaps_{};
};

inline void apply_delta_rule(const DeltaTask& task) {
  constexpr int chunk_tokens = 4;
  // The chunks go down the columns, which is no way to fetch the matrix from memory.
  const int floats = task.key_width * task.value_width;
  for (int i = 0; i < floats; i += cache_line_bytes / sizeof(float)) {
    __builtin_prefetch(task.matrix + i, 1, 2);
  }
  int token = 0;
  for (; task.in_chunks && token + chunk_tokens <= task.tokens; token += chunk_tokens) {
    DeltaChunk<chunk_tokens>(task, token).run();
  }
  for (; token < task.tokens; ++token) {
    DeltaChunk<1>(task, token).run();
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
