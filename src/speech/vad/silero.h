#pragma once

#include <array>
#include <filesystem>
#include <span>
#include <vector>

#include "formats/silero_bin.h"
#include "speech/matrix.h"

namespace kamerton::speech {

/// Silero's voice activity detector: a spectrum, four convolutions and an LSTM. It is too small to
/// gain from a GPU. Any number of threads may use it.
class Silero {
 public:
  static constexpr int chunk_samples = SileroBin::chunk_samples;

  /// What it remembers of a recording.
  struct State {
    std::array<float, SileroBin::context_samples> context{};
    std::array<float, SileroBin::state_width> hidden{};
    std::array<float, SileroBin::state_width> cell{};
  };

  /// Throws as SileroBin::open does.
  explicit Silero(const std::filesystem::path& path) : Silero(SileroBin::open(path)) {}

  /// The probability of speech in each chunk of a recording's next samples. Silence fills the last.
  [[nodiscard]] std::vector<float> listen(std::span<const float> samples, State& state,
                                          int threads) const;

 private:
  struct Layer {
    Matrix weights;
    std::vector<float> bias;

    void apply(std::span<const float> rows, std::span<float> outputs) const;
  };

  explicit Silero(const SileroBin& file);

  /// Writes what some chunks, each after its context, add to the LSTM's gates.
  void encode(std::span<const float> samples, std::span<float> gates) const;
  [[nodiscard]] std::vector<float> magnitudes(std::span<const float> samples) const;
  float advance(std::span<float> gates, State& state) const;

  Matrix basis_;
  std::vector<Layer> convolutions_;
  Layer gates_of_input_;
  Matrix gates_of_state_;
  SileroBin::Layer output_;
};

}  // namespace kamerton::speech
