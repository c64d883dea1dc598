// A chunk is so short that it has 4, 4, 2, 1 and 1 frames from one layer to the next. So each
// convolution is unrolled into one matrix over all of a chunk's frames, [frame][channel], and takes
// many chunks as the rows of one product. Only the LSTM's own state goes a chunk at a time.

#include "speech/vad/silero.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/arithmetic.h"
#include "base/parallel_for.h"

namespace kamerton::speech {
namespace {

constexpr std::size_t context_samples = SileroBin::context_samples;
constexpr std::size_t spectrum_bins = SileroBin::channels.front();
constexpr std::size_t spectrum_hop = SileroBin::spectrum_samples / 2;
constexpr std::size_t state_width = SileroBin::state_width;
constexpr std::size_t gate_count = 4 * state_width;
/// The frames of a chunk's spectrum, and after each convolution.
constexpr std::array<int, SileroBin::channels.size()> chunk_frames{4, 4, 2, 1, 1};
/// A thread encodes this many chunks at a time.
constexpr std::size_t run_chunks = 24;

float sigmoid(float value) {
  return 1 / (1 + std::exp(-value));
}

/// Convolution `index`, which pads a chunk with a frame of zeros at each end, as one matrix.
Matrix unroll(std::span<const float> kernel, std::size_t index) {
  const std::size_t inputs = SileroBin::channels.at(index);
  const std::size_t outputs = SileroBin::channels.at(index + 1);
  const int frames = chunk_frames.at(index);
  const int stride = frames / chunk_frames.at(index + 1);
  std::vector<float> weights(chunk_frames.at(index + 1) * outputs * frames * inputs);
  for (std::size_t row = 0; row < chunk_frames.at(index + 1) * outputs; ++row) {
    for (int tap = 0; tap < SileroBin::taps; ++tap) {
      const int frame = static_cast<int>(row / outputs) * stride + tap - 1;
      for (std::size_t input = 0; frame >= 0 && frame < frames && input < inputs; ++input) {
        weights[(row * frames + frame) * inputs + input] =
            kernel[(row % outputs * inputs + input) * SileroBin::taps + tap];
      }
    }
  }
  return {weights, frames * inputs};
}

}  // namespace

Silero::Silero(const SileroBin& file)
    : basis_(file.basis, SileroBin::spectrum_samples),
      gates_of_input_{{file.gates_of_input.weights, state_width}, file.gates_of_input.bias},
      gates_of_state_(file.gates_of_state.weights, state_width),
      output_(file.output) {
  for (std::size_t index = 0; const SileroBin::Layer& layer : file.convolutions) {
    convolutions_.push_back({unroll(layer.weights, index++), layer.bias});
  }
  std::vector<float>& bias = gates_of_input_.bias;
  std::ranges::transform(bias, file.gates_of_state.bias, bias.begin(), std::plus());
}

void Silero::Layer::apply(std::span<const float> rows, std::span<float> outputs) const {
  for (auto next = outputs.begin(); next != outputs.end();) {
    next = std::ranges::copy(bias, next).out;
  }
  weights.multiply_add(rows, weights.inputs(), outputs);
}

std::vector<float> Silero::magnitudes(std::span<const float> samples) const {
  // A chunk's frames overlap by half, and its last reaches into a mirror image of its end.
  constexpr std::size_t heard = context_samples + chunk_samples;
  constexpr std::size_t frames = chunk_frames.front();
  const std::size_t chunks = samples.size() / chunk_samples;
  std::vector<float> windows;
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    std::array<float, heard + context_samples> padded;
    auto* const end = std::copy_n(&samples[chunk * chunk_samples], heard, padded.data());
    std::reverse_copy(end - 1 - context_samples, end - 1, end);
    for (std::size_t frame = 0; frame < frames; ++frame) {
      const auto window = std::span(padded).subspan(frame * spectrum_hop, basis_.inputs());
      windows.insert(windows.end(), window.begin(), window.end());
    }
  }
  std::vector<float> spectra(chunks * frames * basis_.outputs());
  basis_.multiply_add(windows, basis_.inputs(), spectra);
  std::vector<float> result(chunks * frames * spectrum_bins);
  for (std::size_t frame = 0; frame < chunks * frames; ++frame) {
    const float* real = &spectra[frame * basis_.outputs()];
    const float* imaginary = real + spectrum_bins;
    for (std::size_t bin = 0; bin < spectrum_bins; ++bin) {
      result[frame * spectrum_bins + bin] =
          std::sqrt(real[bin] * real[bin] + imaginary[bin] * imaginary[bin]);
    }
  }
  return result;
}

void Silero::encode(std::span<const float> samples, std::span<float> gates) const {
  std::vector<float> rows = magnitudes(samples);
  for (const Layer& layer : convolutions_) {
    std::vector<float> next(gates.size() / gate_count * layer.weights.outputs());
    layer.apply(rows, next);
    for (float& value : next) {
      value = std::max(value, 0.0F);
    }
    rows = std::move(next);
  }
  gates_of_input_.apply(rows, gates);
}

float Silero::advance(std::span<float> gates, State& state) const {
  // The library's tanh takes several times as long as its exp.
  const auto tanh = [](float value) { return 2 * sigmoid(2 * value) - 1; };
  gates_of_state_.multiply_add(state.hidden, 0, gates);
  float logit = output_.bias.front();
  for (std::size_t unit = 0; unit < state_width; ++unit) {
    const auto gate = [&](std::size_t kind) { return gates[kind * state_width + unit]; };
    state.cell[unit] = sigmoid(gate(1)) * state.cell[unit] + sigmoid(gate(0)) * tanh(gate(2));
    state.hidden[unit] = sigmoid(gate(3)) * tanh(state.cell[unit]);
    logit += output_.weights[unit] * std::max(state.hidden[unit], 0.0F);
  }
  return sigmoid(logit);
}

std::vector<float> Silero::listen(std::span<const float> samples, State& state, int threads) const {
  const auto chunks = divide_up<std::size_t>(samples.size(), chunk_samples);
  std::vector<float> heard(context_samples + chunks * chunk_samples);
  std::ranges::copy(samples, std::ranges::copy(state.context, heard.begin()).out);
  std::ranges::copy(std::span(heard).last(context_samples), state.context.begin());

  std::vector<float> gates(chunks * gate_count);
  parallel_for(static_cast<int>(divide_up(chunks, run_chunks)), threads, [&](int run) {
    const std::size_t first = run * run_chunks;
    const std::size_t count = std::min(run_chunks, chunks - first);
    encode(std::span(heard).subspan(first * chunk_samples, context_samples + count * chunk_samples),
           std::span(gates).subspan(first * gate_count, count * gate_count));
  });
  std::vector<float> probabilities(chunks);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    probabilities[chunk] = advance(std::span(gates).subspan(chunk * gate_count, gate_count), state);
  }
  return probabilities;
}

}  // namespace kamerton::speech
