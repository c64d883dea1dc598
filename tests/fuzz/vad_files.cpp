// whisper.cpp's file of Silero's voice activity detector.

#include "formats/silero_bin.h"
#include "fuzz/target.h"
#include "speech/vad/silero.h"

namespace kamerton::fuzz {
namespace {

/// A file is mostly weights, which would draw nearly every mutation. So in an input, this byte
/// stands for 128 weights of zero in F16.
constexpr char zeros_mark = '\xFE';
constexpr std::size_t marked_bytes = 256;

bool check_silero_bin(std::string_view input) {
  std::string bytes;
  for (const char byte : input) {
    bytes.append(byte == zeros_mark ? marked_bytes : 1, byte == zeros_mark ? '\0' : byte);
  }
  const std::filesystem::path path = scratch_folder() / "silero.bin";
  write_file(path, bytes);
  return accepts<FileError>([&] {
    speech::Silero::State state;
    const std::vector<float> samples(speech::Silero::chunk_samples + 1, 0.5F);
    require(speech::Silero(path).listen(samples, state, 1).size() == 2,
            "each chunk gets a probability");
  });
}

Inputs silero_bin_seeds() {
  std::string file = "lmgg";
  const auto add_numbers = [&](const std::vector<int>& numbers) {
    file.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int));
  };
  const auto add_tensor = [&](const std::string& part, const std::vector<int>& shape) {
    const std::string name = "_model." + part;
    add_numbers({static_cast<int>(shape.size()), static_cast<int>(name.size()), 1});
    add_numbers(shape);
    std::size_t bytes = 2;
    for (const int length : shape) {
      bytes *= length;
    }
    file.append(name).append(bytes / marked_bytes, zeros_mark).append(bytes % marked_bytes, '\0');
  };
  constexpr auto channels = SileroBin::channels;
  add_numbers({10});
  file += "silero-16k";
  add_numbers(
      {6, 2, 0, 512, 64, 4, 129, 128, 3, 128, 64, 3, 64, 64, 3, 64, 128, 3, 128, 128, 128, 1});
  for (std::size_t index = 0; index + 1 < channels.size(); ++index) {
    const std::string stem = fmt::format("encoder.{}.reparam_conv.", index);
    add_tensor(stem + "weight", {3, channels.at(index), channels.at(index + 1)});
    add_tensor(stem + "bias", {channels.at(index + 1)});
  }
  for (const std::string side : {"_ih", "_hh"}) {
    add_tensor("decoder.rnn.weight" + side, {128, 512});
    add_tensor("decoder.rnn.bias" + side, {512});
  }
  add_tensor("decoder.decoder.2.weight", {128});
  add_tensor("decoder.decoder.2.bias", {});
  add_tensor("stft.forward_basis_buffer", {256, 1, 258});
  return {file};
}

}  // namespace

const Target silero_bin_target{"silero_bin", check_silero_bin, silero_bin_seeds};

}  // namespace kamerton::fuzz
