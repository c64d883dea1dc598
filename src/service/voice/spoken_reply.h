#pragma once

#include <span>
#include <vector>

#include "engine/sampler.h"
#include "service/request.h"
#include "voice/inverse_stft.h"
#include "voice/vocoder.h"

namespace kamerton {

/// What a reply that speaks has beside its text, on the host.
struct SpokenReply {
  /// The options have `speech`. The vocoder must outlive the reply. Throws ArgumentError.
  SpokenReply(const ReplyOptions& options, const voice::Vocoder& vocoder);

  voice::Turns turns;
  Sampler sampler;
  voice::InverseStft waveform;
  std::vector<voice::Frame> utterance;  ///< The frames that have sounded since speech last ended.
  /// How many of those its sequence's slot in the detokenizer holds. A new sequence has none.
  int detokenized = 0;
};

}  // namespace kamerton
