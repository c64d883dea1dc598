#include "service/voice/spoken_reply.h"

#include <limits>

namespace kamerton {
namespace {

/// The defaults are those that Liquid gives for each mode.
SamplingOptions sampling_of_codes(const ReplyOptions& options) {
  const SpeechOptions& speech = options.speech.value();
  const bool converses = speech.mode == voice::Mode::interleaved;
  SamplingOptions sampling{.seed = options.sampling.seed,
                           .temperature = speech.temperature.value_or(converses ? 1.0F : 0.8F),
                           .top_k = speech.top_k.value_or(converses ? 4 : 64),
                           .order = {SamplerKind::top_k, SamplerKind::temperature}};
  if (sampling.seed) {
    *sampling.seed = ~*sampling.seed;  // Other draws than the text's.
  }
  if (options.ignore_end) {
    sampling.biases = {{voice::end_code, -std::numeric_limits<float>::infinity()}};
  }
  return sampling;
}

}  // namespace

SpokenReply::SpokenReply(const ReplyOptions& options, const voice::Vocoder& vocoder)
    : turns(options.speech.value().mode, vocoder.interleaving()),
      sampler(sampling_of_codes(options), voice::code_count, voice::codebooks),
      waveform(vocoder.window()) {}

}  // namespace kamerton
