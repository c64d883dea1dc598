// Shows the inside of a speech model, for the end-to-end tests. Stdin holds
// samples as floats, and floats go to stdout.
//
//   whisper_driver features BANDS
//   whisper_driver logits MODEL DEVICE LAYERS PROMPT TOKEN...
//   whisper_driver tokens MODEL TEXT
//   whisper_driver greedy MODEL
//   whisper_driver vad MODEL
//   whisper_driver speech MODEL THRESHOLD MIN_SPEECH MIN_SILENCE PAD
//   whisper_driver live MODEL [VAD_MODEL]
//
// `logits` offloads LAYERS layers, runs the first PROMPT tokens in one step and the rest one by
// one, and writes each step's logits. `greedy` writes a search's tokens, with its timestamps.
// `vad` writes each chunk's probability of speech, and
// `speech` the first and last samples of each part that is kept. `live` has the samples arrive a
// second at a time, and writes a line for each segment: how many milliseconds had arrived, its own
// times, and its text.

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "speech/capacity.h"
#include "speech/log_mel.h"
#include "speech/model_file.h"
#include "speech/search.h"
#include "speech/tasks.h"
#include "speech/track.h"

namespace kamerton::speech {
namespace {

using Arguments = std::span<const std::string>;

void print(std::span<const float> values) {
  std::fwrite(values.data(), sizeof(float), values.size(), stdout);
}

std::vector<float> read_samples() {
  std::vector<float> samples(std::size_t{10} * window_samples);
  samples.resize(std::fread(samples.data(), sizeof(float), samples.size(), stdin));
  return samples;
}

/// Stdin as a recorder would send it to a model that takes no time.
class Microphone final : public SampleSource {
 public:
  bool wait() override {
    const bool ready = given_ < arrived_ || given_ == samples_.size();
    arrived_ = std::min(samples_.size(), arrived_ + (ready ? 0 : sample_rate));
    return ready;
  }

  std::size_t read(std::span<float> samples) override {
    const std::size_t count = std::min(samples.size(), arrived_ - given_);
    std::ranges::copy(std::span(samples_).subspan(given_, count), samples.begin());
    given_ += count;
    return count;
  }

  [[nodiscard]] std::int64_t given() const { return static_cast<std::int64_t>(given_); }

 private:
  std::vector<float> samples_ = read_samples();
  std::size_t arrived_ = 0;
  std::size_t given_ = 0;
};

void print_speech(Arguments arguments) {
  const VadOptions options{.model = std::make_shared<const Silero>(arguments[0]),
                           .threshold = std::stof(arguments[1]),
                           .min_speech_ms = std::stoi(arguments[2]),
                           .min_silence_ms = std::stoi(arguments[3]),
                           .pad_ms = std::stoi(arguments[4]),
                           .overlap_seconds = 0};
  Microphone microphone;
  Recording recording(microphone, std::int64_t{10} * window_samples);
  SpeechFilter filter(recording, 0, options, 1, {});
  for (std::vector<float> block(1000); filter.read(block) > 0;) {
  }
  for (const Timeline::Part& part : filter.timeline().parts()) {
    const std::int64_t end = std::min(part.end, recording.end());
    print(std::vector{static_cast<float>(part.begin), static_cast<float>(end)});
  }
}

void print_live(Arguments arguments) {
  DeviceRegistry registry;
  Transcriber transcriber(arguments[0], registry,
                          {.devices = {"CPU"}, .stage = {.threads = {.decode = 1}}, .tune = false});
  TranscribeOptions options{.language = "en", .beam_size = 1};
  if (arguments.size() > 1) {
    options.vad = {.enabled = true, .model = std::make_shared<const Silero>(arguments[1])};
  }
  Microphone microphone;
  const auto show = [&](const TranscriptSegment& segment) {
    fmt::print("{} {} {} {}\n", milliseconds_in(microphone.given()), segment.start_ms,
               segment.end_ms, segment.text);
  };
  transcriber.transcribe(microphone, options, {.on_segment = show});
}

std::vector<float> read_features(int bands) {
  LogMel log_mel(bands, 2);
  const std::span<const float> features = log_mel.compute(read_samples());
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

void print_greedy_tokens(const std::string& path) {
  const ModelFile file = ModelFile::open(path);
  DeviceRegistry registry;
  const EngineOptions options{.devices = {"CPU"}, .tune = false};
  Engine engine(file.model, place(file.model.program, registry, with_whole_windows(options),
                                  capacity_for(file.model, {.decoders = 1})));
  const std::vector<float> features = read_features(file.model.mel_bands);
  const SequenceId window = engine.create();
  const SpecialTokens& specials = file.lexicon.specials();
  const TokenRules rules(file.lexicon, {});
  Encoding encoding(file.model, window, features);
  Search search(rules, {.window = window,
                        .text_context = file.model.text_context,
                        .context = {specials.start},
                        .task = {specials.first_language, specials.transcribe}});
  Batcher(engine).run(encoding);
  Batcher(engine).run(search);
  print(std::vector<float>(search.best().tokens.begin(), search.best().tokens.end()));
}

void run(Arguments arguments) {
  KAMERTON_ASSERT(arguments.size() >= 2);
  if (arguments[0] == "features") {
    print(read_features(std::stoi(arguments[1])));
  } else if (arguments[0] == "tokens") {
    const std::vector<Token> tokens =
        ModelFile::open(arguments[1]).lexicon.encode(arguments.back());
    print(std::vector<float>(tokens.begin(), tokens.end()));
  } else if (arguments[0] == "greedy") {
    print_greedy_tokens(arguments[1]);
  } else if (arguments[0] == "vad") {
    Silero::State state;
    print(Silero(arguments[1]).listen(read_samples(), state, 2));
  } else if (arguments[0] == "speech") {
    KAMERTON_ASSERT(arguments.size() == 6);
    print_speech(arguments.subspan(1));
  } else if (arguments[0] == "live") {
    print_live(arguments.subspan(1));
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
