#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/model.h"
#include "base/log.h"
#include "speech/audio/reader.h"
#include "speech/vad/silero.h"

namespace kamerton::api {
namespace {

class Samples final : public speech::SampleSource {
 public:
  explicit Samples(std::span<const float> samples) : left_(samples) {
    if (!std::ranges::all_of(samples, [](float sample) { return std::isfinite(sample); })) {
      throw ArgumentError("some of the samples are not finite numbers");
    }
  }

  std::size_t read(std::span<float> samples) override {
    const std::size_t count = std::min(samples.size(), left_.size());
    std::ranges::copy(left_.first(count), samples.begin());
    left_ = left_.subspan(count);
    return count;
  }

 private:
  std::span<const float> left_;
};

void transcribe(kamerton_model& model, speech::SampleSource& source,
                const kamerton_speech_options* given, kamerton_segment_callback callback,
                void* context) {
  require(callback, "callback");
  speech::TranscribeOptions options = model.segmenting;
  if (given != nullptr) {
    options.language = given->language != nullptr ? given->language : options.language;
    options.prompt = given->prompt != nullptr ? given->prompt : "";
    options.translate = given->translate;
    options.beam_size = given->beam_size != 0 ? given->beam_size : options.beam_size;
  }
  model.speech->check(options);
  const auto deliver = [&](const speech::TranscriptSegment& segment) {
    std::vector<kamerton_word> words;
    if (options.word_times) {
      for (const speech::TranscriptWord& word : segment.words) {
        words.push_back({word.start_ms, word.end_ms, word.text.c_str(), word.probability});
      }
    }
    const kamerton_segment view{segment.start_ms,         segment.end_ms, segment.text.c_str(),
                                segment.language.c_str(), words.data(),   words.size()};
    if (!model.cancelled() && !callback(&view, context)) {
      kamerton_cancel(&model);
    }
  };
  const speech::Transcript transcript = model.speech->transcribe(
      source, options, {.on_segment = deliver, .cancelled = [&] { return model.cancelled(); }});
  if (!transcript.why_empty.empty()) {
    log::warning("the transcript is empty: {}", transcript.why_empty);
  }
}

}  // namespace
}  // namespace kamerton::api

using namespace kamerton;

kamerton_status kamerton_set_segment_options(kamerton_model* model,
                                             const kamerton_segment_options* options) {
  return api::run(model, KAMERTON_MODEL_SPEECH, [&] {
    const kamerton_segment_options given =
        options != nullptr ? *options : kamerton_segment_options{};
    speech::TranscribeOptions segmenting;
    segmenting.word_times = given.word_times;
    segmenting.max_length = given.max_length;
    segmenting.split_on_word = true;
    if (given.vad_model != nullptr) {
      segmenting.vad = {.enabled = true,
                        .model = std::make_shared<const speech::Silero>(given.vad_model)};
    }
    model->speech->check(segmenting);
    model->segmenting = std::move(segmenting);
  });
}

kamerton_status kamerton_transcribe_file(kamerton_model* model, const char* path,
                                         const kamerton_speech_options* options,
                                         kamerton_segment_callback callback, void* context) {
  return api::run(model, KAMERTON_MODEL_SPEECH, [&] {
    speech::AudioReader reader(speech::AudioInput::open(api::require(path, "path")));
    api::transcribe(*model, reader, options, callback, context);
    reader.check_whole();
  });
}

kamerton_status kamerton_transcribe(kamerton_model* model, const float* samples, size_t count,
                                    const kamerton_speech_options* options,
                                    kamerton_segment_callback callback, void* context) {
  return api::run(model, KAMERTON_MODEL_SPEECH, [&] {
    api::Samples source({api::require(samples, "samples"), count});
    api::transcribe(*model, source, options, callback, context);
  });
}
