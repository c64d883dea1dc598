#pragma once

#include <algorithm>

#include "backends/cpu/kernels/elementwise.h"

/// Mamba's scan. The state stays in its device-neutral layout, with a row for each channel, so a
/// vector holds neighbouring n. A few rows pass through a few tokens in registers, which reads and
/// writes the state once for those tokens, and shares each load of b and c. The rows' products with
/// c are summed a square at a time, which leaves a vector of channels for the gate.
namespace kamerton::cpu::KAMERTON_ISA {

/// log(1 + e^x), by the series of 2 atanh(z), where z is at most a third.
inline Floats softplus(Floats x) {
  const Floats small = exp_nonpositive(as<Floats>(as<Words>(x) | 0x80000000U));
  const Floats z = small / (small + 2.0F);
  auto series = broadcast<Floats>(2.0F / 13);
  KAMERTON_UNROLL
  for (int power = 11; power > 0; power -= 2) {
    series = series * (z * z) + 2.0F / static_cast<float>(power);
  }
  return maximum(Floats{}, x) + z * series;
}

/// A few tokens of up to `lanes` channels.
template <int Tokens, bool ByState>
class ScanChunk {
 public:
  ScanChunk(const ScanTask& task, int first_token, int first)
      : task_(task),
        first_token_(first_token),
        first_(first),
        count_(std::min(task.channels - first, +lanes)) {}

  void run() {
    for (int token = 0; token < Tokens; ++token) {
      weigh(token);
    }
    constexpr int tile_rows = ByState || vector_bytes == 32 ? 2 : 4;
    int row = 0;
    for (; row + tile_rows <= count_; row += tile_rows) {
      advance<tile_rows>(row);
    }
    for (; row < count_; ++row) {
      advance<1>(row);
    }
    for (int token = 0; token < Tokens; ++token) {
      for (row = count_; row < lanes; ++row) {
        answers_[token][row] = Floats{};
      }
      const Floats skipped = load_some(task_.skip + first_, count_) * own(task_.values, token);
      const Floats gate = own(task_.gates, token);
      store_some(task_.output + (first_token_ + token) * task_.output_stride + first_, count_,
                 (sums_of(answers_[token]) + skipped) * gate * sigmoid(gate));
    }
  }

 private:
  [[nodiscard]] const float* row_of(StridedRows rows, int token) const {
    return rows.first + (first_token_ + token) * rows.stride;
  }

  [[nodiscard]] Floats own(StridedRows rows, int token) const {
    prefetch_later_row(row_of(rows, token) + first_, rows.stride, 1);
    return load_some(row_of(rows, token) + first_, count_);
  }

  void weigh(int token) {
    const Floats time =
        task_.one_head ? broadcast<Floats>(*row_of(task_.steps, token)) : own(task_.steps, token);
    steps_[token] = softplus(time + load_some(task_.time_bias + first_, count_));
    inputs_[token] = steps_[token] * own(task_.values, token);
    if constexpr (!ByState) {
      decays_[token] = exp_nonpositive(steps_[token] * *task_.decay_rate)[0];
    }
  }

  template <int Rows>
  [[gnu::always_inline]] void advance(int first_row) {
    Tile<Floats, Rows, Tokens> answers;
    clear(answers);
    int column = 0;
    for (; column + lanes <= task_.state_width; column += lanes) {
      advance_columns<Rows>(first_row, column, std::integral_constant<int, lanes>{}, answers);
    }
    if (column < task_.state_width) {
      advance_columns<Rows>(first_row, column, task_.state_width - column, answers);
    }
    for_each_in(answers, [&](int token, int row, Floats answer) {
      answers_[token][first_row + row] = answer;
    });
  }

  template <int Rows>
  [[gnu::always_inline]] void advance_columns(int first_row, int column, auto count,
                                              Tile<Floats, Rows, Tokens>& answers) const {
    const int width = task_.state_width;
    const int start = (first_ + first_row) * width + column;
    std::array<Floats, Rows> states;
    for_each_in(answers, [&](int token, int row, Floats& answer) {
      if (token == 0) {
        __builtin_prefetch(task_.state + start + row * width + prefetch_floats, 1);
        states[row] = load_some(task_.state + start + row * width, count);
      }
      const Floats added =
          load_some(row_of(task_.b, token) + column, count) * inputs_[token][first_row + row];
      if constexpr (ByState) {
        const Floats rates = load_some(task_.decay_rate + start + row * width, count);
        states[row] = states[row] * exp_nonpositive(rates * steps_[token][first_row + row]) + added;
      } else {
        states[row] = states[row] * decays_[token] + added;
      }
      answer += states[row] * load_some(row_of(task_.c, token) + column, count);
    });
    KAMERTON_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store_some(task_.state + start + row * width, count, states[row]);
    }
  }

  /// In decode the state streams from memory.
  static constexpr int prefetch_floats = 1024;

  const ScanTask task_;
  const int first_token_;
  const int first_;
  const int count_;
  std::array<Floats, Tokens> steps_;
  std::array<Floats, Tokens> inputs_;  ///< step * x.
  std::array<float, Tokens> decays_;   ///< Unless `ByState`.
  std::array<Square, Tokens> answers_;
};

template <int Tokens, bool ByState>
[[gnu::noinline, gnu::flatten]] void scan_tokens(const ScanTask& task, int first_token) {
  for (int token = first_token; token < first_token + Tokens; ++token) {
    prefetch_later_row(task.b.first + token * task.b.stride, task.b.stride, task.state_width);
    prefetch_later_row(task.c.first + token * task.c.stride, task.c.stride, task.state_width);
    prefetch_later_row(task.steps.first + token * task.steps.stride, task.steps.stride, 1);
    prefetch_later_row(task.output + token * task.output_stride, task.output_stride, task.channels);
  }
  for (int first = 0; first < task.channels; first += lanes) {
    ScanChunk<Tokens, ByState>(task, first_token, first).run();
  }
}

inline void scan(const ScanTask& task) {
  constexpr int chunk_tokens = 4;
  int token = 0;
  for (; task.in_chunks && token + chunk_tokens <= task.tokens; token += chunk_tokens) {
    (task.by_state ? scan_tokens<chunk_tokens, true> : scan_tokens<chunk_tokens, false>)(task,
                                                                                         token);
  }
  for (; token < task.tokens; ++token) {
    (task.by_state ? scan_tokens<1, true> : scan_tokens<1, false>)(task, token);
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
