#pragma once

#include <exception>
#include <filesystem>
#include <span>
#include <vector>

#include "engine/media_span.h"
#include "engine/sequences.h"
#include "service/voice/spoken_reply.h"
#include "voice/depthformer.h"
#include "voice/detokenizer.h"

namespace kamerton {

/// Liquid's `vocoder-` and `tokenizer-` files. A model speaks if it has both.
struct VoiceFiles {
  std::filesystem::path vocoder;
  std::filesystem::path detokenizer;

  [[nodiscard]] bool empty() const { return vocoder.empty() && detokenizer.empty(); }
};

/// Throws ArgumentError if one of the files is not given, and otherwise as Vocoder does.
voice::Vocoder open_vocoder(const VoiceFiles& files, const Model& backbone);

/// A vocoder on a device. It takes the backbone's states to frames and their spectra, for all the
/// replies of a step at once: `add` each, and then `speak`. For the engine's thread alone.
class Speaker {
 public:
  /// What has come of one state.
  struct Speech {
    SequenceId sequence = 0;
    SpokenReply* reply = nullptr;
    voice::Frame frame{};
    /// Empty if the frame has no sound, as one with `end_code` has not.
    std::span<const float> spectra;
    MediaRows row;    ///< What the backbone takes next.
    Token token = 0;  ///< What stands for that in its sequence.
    std::exception_ptr error;
  };

  /// Loads both networks on the first of `targets`, or else on `host`, for a backbone with that
  /// many sequences and that context.
  Speaker(voice::Vocoder vocoder, int sequences, int context, const Device& host,
          std::span<const Device* const> targets, const EngineOptions& options);

  [[nodiscard]] const voice::Vocoder& vocoder() const { return vocoder_; }
  [[nodiscard]] std::array<const Placement*, 2> placements() const {
    return {&depthformer_.placement(), &detokenizer_.placement()};
  }

  /// Copies the state. The reply must last until `speak` has returned.
  void add(SequenceId sequence, SpokenReply& reply, std::span<const float> state);
  /// The results are valid until the next call.
  std::span<const Speech> speak();

 private:
  void choose_frames();
  void detokenize();

  voice::Vocoder vocoder_;
  voice::Depthformer depthformer_;
  voice::Detokenizer detokenizer_;
  std::vector<Speech> added_;
  std::vector<float> states_;  ///< A row for each of those.
  std::vector<Speech> spoken_;
};

}  // namespace kamerton
