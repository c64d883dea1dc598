// Shows the inside of a speech model, for tests/e2e/test_whisper.py. Stdin holds up to a window of
// samples as floats, and floats go to stdout.
//
//   whisper_driver features BANDS
//   whisper_driver logits MODEL DEVICE LAYERS PROMPT TOKEN...
//   whisper_driver tokens MODEL TEXT
//
// `logits` offloads LAYERS layers, runs the first PROMPT tokens in one step and the rest one by
// one, and writes each step's logits.

#include <cstdio>
#include <string>
#include <vector>

#include "base/error.h"
#include "speech/capacity.h"
#include "speech/log_mel.h"
#include "speech/model_file.h"
#include "speech/tasks.h"

namespace kamerton::speech {
namespace {

using Arguments = std::span<const std::string>;

void print(std::span<const float> values) {
  std::fwrite(values.data(), sizeof(float), values.size(), stdout);
}

std::vector<float> read_features(int bands) {
  std::vector<float> samples(window_samples);
  samples.resize(std::fread(samples.data(), sizeof(float), samples.size(), stdin));
  LogMel log_mel(bands, 2);
  const std::span<const float> features = log_mel.compute(samples);
  return {features.begin(), features.end()};
}

void print_logits(Arguments arguments) {
  const ModelFile file = ModelFile::open(arguments[0]);
  DeviceRegistry registry;
  const EngineOptions options{
      .devices = {arguments[1]}, .gpu_layers = std::stoi(arguments[2]), .tune = false};
  Engine engine(file.model, place(file.model.program, registry, with_whole_windows(options),
                                  capacity_for(file.model, {.decoders = 1, .windows = 2})));
  const std::vector<float> features = read_features(file.model.mel_bands);
  SequenceId window = 0;
  for (int count = 0; count < 2; ++count) {  // The second window's pages are not the first ones.
    window = engine.create();
    engine.submit_memory(window, file.model.encoder(), features);
    engine.step();
  }
  std::vector<Token> tokens;
  for (const std::string& token : arguments.subspan(4)) {
    tokens.push_back(std::stoi(token));
  }
  const SequenceId sequence = create_listener(engine, window);
  std::span<const Token> rest = tokens;
  for (std::size_t count = std::stoi(arguments[3]); !rest.empty(); count = 1) {
    engine.submit(sequence, rest.first(count), {.logits_from = 0});
    print(engine.step().front().prediction.logits);
    rest = rest.subspan(count);
  }
}

void run(Arguments arguments) {
  KAMERTON_ASSERT(arguments.size() >= 2);
  if (arguments[0] == "features") {
    print(read_features(std::stoi(arguments[1])));
  } else if (arguments[0] == "tokens") {
    const std::vector<Token> tokens =
        ModelFile::open(arguments[1]).lexicon.encode(arguments.back());
    print(std::vector<float>(tokens.begin(), tokens.end()));
  } else {
    KAMERTON_ASSERT(arguments[0] == "logits" && arguments.size() > 5);
    print_logits(arguments.subspan(1));
  }
}

}  // namespace
}  // namespace kamerton::speech

int main(int argc, char** argv) {
  try {
    kamerton::speech::run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
