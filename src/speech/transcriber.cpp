#include "speech/transcriber.h"

#include <algorithm>
#include <limits>
#include <list>
#include <map>
#include <mutex>

#include "base/error.h"
#include "engine/tuner/trial.h"
#include "formats/diagnosis.h"
#include "speech/capacity.h"
#include "speech/languages.h"
#include "speech/model_file.h"
#include "speech/stopwatch.h"
#include "speech/tasks.h"
#include "speech/transcription.h"
#include "speech/words/alignment_heads.h"

namespace kamerton::speech {
namespace {

/// More would take longer to start than they save.
constexpr int most_feature_threads = 4;

/// OpenAI's name for a shape.
std::string size_name(const WhisperModel& model, bool multilingual) {
  static const std::map<int, std::string> names{
      {384, "tiny"}, {512, "base"}, {768, "small"}, {1024, "medium"}, {1280, "large"}};
  const auto found = names.find(model.width);
  std::string name = found != names.end() ? found->second : fmt::format("{}-wide", model.width);
  name += model.mel_bands == 128 ? "-v3" : "";
  if (model.decoder_layers < model.encoder_layers) {
    name += model.decoder_layers == 4 && model.encoder_layers == 32 ? "-turbo" : "-distilled";
  }
  return multilingual ? name : name + ".en";
}

int prefill_threads(const ThreadOptions& threads, const Device& cpu) {
  return threads.prefill > 0  ? threads.prefill
         : threads.decode > 0 ? threads.decode
                              : cpu.info().default_threads;
}

SpeechModelInfo describe(const ModelFile& file, const Placement& placement,
                         SpeechCapacity capacity) {
  const WhisperModel& model = file.model;
  const bool multilingual = file.lexicon.specials().multilingual;
  const std::string size = size_name(model, multilingual);
  const std::span<const Op> layer = model.program.slice(model.program.layers.front());
  const WeightFormat format = traits_of(layer.back()).tensors.front()->format;
  const Device& first = *placement.stages.front().device;
  return {.description = fmt::format("whisper {} {}", size, format_info(format).name),
          .size = size,
          .placement = placement.describe(model.program),
          .backend = placement.stages.back().device->info().backend,
          .recordings = placement.options.limits.segments / capacity_for(model, capacity).sequences,
          .threads = first.info().kind == DeviceKind::gpu
                         ? 0
                         : prefill_threads(placement.options.threads, first),
          .multilingual = multilingual,
          .parameters = model.parameters,
          .weight_bytes = model.weight_bytes,
          .file_type = file.file_type,
          .vocabulary = model.vocabulary,
          .mel_bands = model.mel_bands,
          .width = model.width,
          .heads = model.heads,
          .audio_context = WhisperModel::audio_context,
          .encoder_layers = model.encoder_layers,
          .text_context = model.text_context,
          .decoder_layers = model.decoder_layers};
}

void check_language(const SpecialTokens& specials, const TranscribeOptions& options) {
  const std::optional<int> language =
      options.language == "auto" ? 0 : find_language(options.language);
  if (!language) {
    throw ArgumentError(
        "{} is not a language that Whisper knows; give a code such as en or de, or auto",
        quote(options.language));
  }
  if (!specials.multilingual && (*language != 0 || options.translate || options.detect_only)) {
    throw ArgumentError(
        "this model knows only English, so it cannot {}; use one without .en in its name",
        options.translate     ? "translate"
        : options.detect_only ? "detect a language"
                              : "transcribe " + options.language);
  }
  if (*language >= specials.languages()) {
    throw ArgumentError("this model does not know the language {}; use large-v3 or its turbo",
                        quote(options.language));
  }
}

template <typename Number>
void check_range(std::string_view what, Number value, Number lowest, Number highest) {
  if (const bool within = value >= lowest && value <= highest; !within) {
    throw ArgumentError("{} is {}, but must be from {} to {}", what, value, lowest, highest);
  }
}

/// What one recording has to itself.
struct RecordingSlot {
  LogMel log_mel;
  std::vector<SequenceId> windows;
};

}  // namespace

struct Transcriber::Parts {
  Parts(const std::filesystem::path& path, DeviceRegistry& registry, const EngineOptions& options,
        SpeechCapacity limits)
      : capacity(limits),
        file(ModelFile::open(path)),
        engine(file.model, place(file.model.program, registry, with_whole_windows(options),
                                 capacity_for(file.model, capacity))),
        batcher(engine),
        info(describe(file, engine.placement(), capacity)),
        threads(std::min(most_feature_threads,
                         prefill_threads(options.stage.threads, registry.cpu()))) {
    while (std::ssize(free_slots) < info.recordings) {
      RecordingSlot& slot = free_slots.emplace_back(RecordingSlot{
          LogMel(file.model.mel_bands, threads), std::vector<SequenceId>(capacity.windows)});
      std::ranges::generate(slot.windows, [&] { return engine.create(); });
    }
  }

  /// Takes a free slot for as long as it lives.
  class Lease {
   public:
    explicit Lease(Parts& parts) : parts_(parts) {
      const std::scoped_lock lock(parts.mutex);
      KAMERTON_ASSERT(!parts.free_slots.empty());
      slot_.splice(slot_.begin(), parts.free_slots, parts.free_slots.begin());
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      const std::scoped_lock lock(parts_.mutex);
      parts_.free_slots.splice(parts_.free_slots.begin(), slot_);
    }

    RecordingSlot* operator->() { return &slot_.front(); }

   private:
    Parts& parts_;
    std::list<RecordingSlot> slot_;
  };

  SpeechCapacity capacity;
  ModelFile file;
  Engine engine;
  Batcher batcher;
  SpeechModelInfo info;
  int threads;
  std::mutex mutex;
  std::list<RecordingSlot> free_slots;
  /// Some features to time the encoder on.
  std::vector<float> test_features;
};

Transcriber::Transcriber(const std::filesystem::path& path, DeviceRegistry& registry,
                         const EngineOptions& options, SpeechCapacity capacity)
    : parts_(std::make_unique<Parts>(path, registry, options, capacity)) {}

Transcriber::~Transcriber() = default;

const SpeechModelInfo& Transcriber::info() const {
  return parts_->info;
}

const Placement& Transcriber::placement() const {
  return parts_->engine.placement();
}

void Transcriber::check(const TranscribeOptions& options) const {
  constexpr std::int64_t longest_ms = std::int64_t{1} << 40;
  check_language(parts_->file.lexicon.specials(), options);
  if (const int decoders = std::max(options.beam_size, options.best_of);
      decoders > parts_->capacity.decoders) {
    throw ArgumentError(
        "a beam size or best-of of {} is more than the {} that the model was loaded for; lower it, "
        "or load it with a larger -bs",
        decoders, parts_->capacity.decoders);
  }
  choose_alignment_heads(parts_->file.model, options.alignment_preset);
  if (options.vad.enabled && !options.vad.model) {
    throw ArgumentError(
        "voice activity detection needs its model; give whisper.cpp's Silero file, such as "
        "ggml-silero-v6.2.0.bin, to --vad-model");
  }
  check_range("the temperature", options.temperature, 0.0F, 2.0F);
  if (options.temperature_step != 0) {
    check_range("the temperature's step", options.temperature_step, 0.01F, 1.0F);
  }
  check_range("a segment's length", options.max_length, 0, std::numeric_limits<int>::max());
  check_range("the offset in milliseconds", options.offset_ms, std::int64_t{0}, longest_ms);
  check_range("the duration in milliseconds", options.duration_ms, std::int64_t{0}, longest_ms);
}

Transcript Transcriber::transcribe(SampleSource& source, const TranscribeOptions& options,
                                   const TranscribeCallbacks& callbacks) {
  check(options);
  Parts::Lease slot(*parts_);
  return speech::transcribe({parts_->file.model, parts_->file.lexicon, parts_->batcher,
                             parts_->threads, slot->log_mel, slot->windows},
                            source, options, callbacks);
}

double Transcriber::time(const SpeechTest& test) {
  Engine& engine = parts_->engine;
  const SequenceId window = parts_->free_slots.front().windows.front();
  std::vector<float>& features = parts_->test_features;
  const auto encode = [&] {
    Encoding encoding(parts_->file.model, window, features);
    parts_->batcher.run(encoding);
  };
  if (features.empty()) {
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): it must repeat.
    features =
        tuner::random_values(static_cast<std::size_t>(window_frames) * info().mel_bands, random);
    encode();
  }
  if (test.kind == SpeechTest::Kind::encode) {
    return seconds_of(encode);
  }
  const bool prompt = test.kind == SpeechTest::Kind::prompt;
  check_range("the number of tokens", test.tokens, 1, info().text_context);
  check_range("the number of sequences", test.sequences, 1,
              prompt ? 1 : parts_->capacity.decoders * parts_->capacity.windows);
  const std::vector<Token> tokens(prompt ? test.tokens : 1);
  std::vector<SequenceId> sequences(test.sequences);
  std::ranges::generate(sequences, [&] { return create_listener(engine, window); });
  const double seconds = seconds_of([&] {
    for (int step = 0; step < (prompt ? 1 : test.tokens); ++step) {
      for (const SequenceId id : sequences) {
        engine.submit(id, tokens);
      }
      find_prediction(engine, engine.step(), sequences.front());
    }
  });
  for (const SequenceId id : sequences) {
    engine.release(id);
  }
  return seconds;
}

}  // namespace kamerton::speech
