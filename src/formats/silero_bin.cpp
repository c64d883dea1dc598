#include "formats/silero_bin.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/storage.h"
#include "formats/bin_reader.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

class SileroParser {
 public:
  explicit SileroParser(const std::filesystem::path& path) : reader_(path) {}

  SileroBin parse() {
    read_name();
    read_shape();
    while (!reader_.at_end()) {
      tensors_.add(reader_.tensor(0), reader_.source());
    }
    constexpr auto channels = SileroBin::channels;
    constexpr int width = SileroBin::state_width;
    SileroBin model{.basis = floats("stft.forward_basis_buffer", {SileroBin::spectrum_samples, 1,
                                                                  std::int64_t{2} * channels[0]})};
    for (std::size_t index = 0; index < model.convolutions.size(); ++index) {
      model.convolutions.at(index) =
          layer(fmt::format("encoder.{}.reparam_conv.", index), "",
                {SileroBin::taps, channels.at(index), channels.at(index + 1)});
    }
    model.gates_of_input = layer("decoder.rnn.", "_ih", {width, std::int64_t{4} * width});
    model.gates_of_state = layer("decoder.rnn.", "_hh", {width, std::int64_t{4} * width});
    model.output = {floats("decoder.decoder.2.weight", {width}),
                    floats("decoder.decoder.2.bias", {1})};
    return model;
  }

 private:
  using Shape = std::vector<std::int64_t>;

  void read_name() {
    constexpr std::string_view name = "silero-16k";
    if (reader_.integer() != BinReader::magic || reader_.integer() != std::ssize(name) ||
        as_text(reader_.take(name.size())) != name) {
      throw FileError(
          "{} is not whisper.cpp's Silero model; download one, such as ggml-silero-v6.2.0.bin",
          reader_.source());
    }
    reader_.take(3 * sizeof(std::int32_t));  // Its version.
  }

  void read_shape() {
    expect("the length of a chunk", SileroBin::chunk_samples);
    expect("the length of a chunk's context", SileroBin::context_samples);
    expect("the number of convolutions", SileroBin::channels.size() - 1);
    for (std::size_t index = 1; index < SileroBin::channels.size(); ++index) {
      expect("a convolution's input width", SileroBin::channels.at(index - 1));
      expect("a convolution's output width", SileroBin::channels.at(index));
      expect("a convolution's number of taps", SileroBin::taps);
    }
    expect("the LSTM's input width", SileroBin::channels.back());
    expect("the LSTM's width", SileroBin::state_width);
    expect("the last layer's input width", SileroBin::state_width);
    expect("the number of outputs", 1);
  }

  void expect(std::string_view what, int wanted) {
    if (const std::int32_t value = reader_.integer(); value != wanted) {
      throw UnsupportedError("{}: {} is {}, and Kamerton needs {}; use version 5 or 6 of Silero",
                             reader_.source(), what, value, wanted);
    }
  }

  [[nodiscard]] std::vector<float> floats(const std::string& name, const Shape& shape) const {
    const Tensor* tensor = tensors_.find("_model." + name);
    if (tensor == nullptr || tensor->shape != shape) {
      throw_corrupt(reader_.source(), "it has no tensor {} of the shape {}", quote(name), shape);
    }
    std::vector<float> values = tensor->to_floats();
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      throw_corrupt(reader_.source(), "tensor {} has weights that are not finite", quote(name));
    }
    return values;
  }

  [[nodiscard]] SileroBin::Layer layer(const std::string& stem, std::string_view suffix,
                                       const Shape& shape) const {
    return {floats(fmt::format("{}weight{}", stem, suffix), shape),
            floats(fmt::format("{}bias{}", stem, suffix), {shape.back()})};
  }

  BinReader reader_;
  TensorSet tensors_;
};

}  // namespace

SileroBin SileroBin::open(const std::filesystem::path& path) {
  return SileroParser(path).parse();
}

}  // namespace kamerton
