#include "speech/transcription.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <iterator>

#include "base/log.h"
#include "speech/language_vote.h"
#include "speech/languages.h"
#include "speech/live_window.h"
#include "speech/reading.h"
#include "speech/silence.h"
#include "speech/stopwatch.h"
#include "speech/tasks.h"
#include "speech/track.h"
#include "speech/words/aligner.h"
#include "speech/words/words.h"

namespace kamerton::speech {
namespace {

/// Earlier text is dropped above this temperature, since it may be what the model is stuck on.
constexpr float hottest_with_context = 0.5F;

/// A window in hand.
struct Job {
  Window window;          ///< What is left of it.
  SequenceId memory = 0;  ///< What it is encoded into.
  bool timestamps = true;
  bool live = false;                   ///< It is the LiveWindow's.
  int language = 0;                    ///< The one that it is decoded in.
  std::optional<LanguageGuess> guess;  ///< The model's, while the language is still open.
  std::optional<Reading> reading;
  std::vector<TranscriptSegment> segments;
};

class Transcription {
 public:
  Transcription(const LoadedParts& parts, SampleSource& source, const TranscribeOptions& options,
                const TranscribeCallbacks& callbacks)
      : lexicon_(parts.lexicon),
        specials_(lexicon_.specials()),
        log_mel_(parts.log_mel),
        model_(parts.model),
        batcher_(parts.batcher),
        memories_(parts.windows),
        options_(options),
        callbacks_(callbacks),
        track_(source, options, parts.threads, callbacks.cancelled),
        recording_(track_.heard()),
        live_(model_.text_context / 4),
        aligner_(model_, options.alignment_preset, batcher_, parts.threads),
        rules_(lexicon_, options),
        prompt_(encode_prompt()) {}

  Transcript run() {
    if (!specials_.multilingual || (options_.language != "auto" && !options_.detect_only)) {
      set_language({specials_.multilingual ? *find_language(options_.language) : 0, 1});
    }
    for (std::int64_t next = track_.first(); !finished();) {
      recording_.discard_before(next);
      std::vector<Job> jobs = cut(next);
      if (jobs.empty()) {
        break;
      }
      const Job& first = jobs.front();
      if (first.live && !live_.due(first.window, recording_.samples(first.window))) {
        continue;
      }
      // A lone window leaves its rest to the next. Among several, each must finish its own.
      do {
        work_on(jobs);
      } while (memories_.size() > 1 && !first.live && !finished() &&
               !std::ranges::all_of(jobs, &Window::empty, &Job::window));
      next = jobs.back().window.begin;
      deliver(jobs);
    }
    if (!language_) {
      set_language(vote_.result());
    }
    transcript_.duration_ms = track_.duration_ms();
    if (transcript_.segments.empty() && !transcript_.cancelled && !options_.detect_only) {
      transcript_.why_empty = explain_emptiness();
    }
    return std::move(transcript_);
  }

 private:
  [[nodiscard]] std::size_t context_room() const {
    const int most = model_.text_context / 2 - 1;
    return options_.max_context < 0 ? most : std::min(most, options_.max_context);
  }

  [[nodiscard]] std::vector<Token> encode_prompt() const {
    constexpr std::string_view spaces = " \t\r\n";
    const std::string& text = options_.prompt;
    const std::size_t first = text.find_first_not_of(spaces);
    if (first == std::string::npos) {
      return {};
    }
    std::vector<Token> tokens =
        lexicon_.encode(" " + text.substr(first, text.find_last_not_of(spaces) + 1 - first));
    if (tokens.size() > context_room()) {
      log::warning("the prompt has {} tokens, and the model sees only its last {}", tokens.size(),
                   context_room());
      keep_last(tokens, context_room());
    }
    return tokens;
  }

  static void keep_last(std::vector<Token>& tokens, std::size_t count) {
    tokens.erase(tokens.begin(),
                 tokens.end() - static_cast<std::ptrdiff_t>(std::min(count, tokens.size())));
  }

  [[nodiscard]] std::string explain_emptiness() const {
    if (transcript_.duration_ms <= options_.offset_ms) {
      return fmt::format("the recording ends at {} ms, and the offset is {} ms",
                         transcript_.duration_ms, options_.offset_ms);
    }
    if (options_.vad.enabled && recording_.end() == 0) {
      return "the voice activity detector found no speech; if there is some, lower its threshold";
    }
    if (transcript_.timings.windows == 0) {
      return "the audio holds only silence or steady noise; check the microphone or the track";
    }
    return "the model heard sound but no speech; if there is some, name its language or use a "
           "larger model";
  }

  bool finished() {
    transcript_.cancelled =
        transcript_.cancelled || (callbacks_.cancelled && callbacks_.cancelled());
    return transcript_.cancelled || (options_.detect_only && language_);
  }

  std::vector<Job> cut(std::int64_t begin) {
    std::vector<Job> jobs;
    for (const SequenceId memory : memories_) {
      const Window window = recording_.cut(begin);
      if (live_.takes(window)) {
        // It goes alone, after any that are whole.
        return jobs.empty() ? std::vector<Job>{{window, memory, false, true}} : jobs;
      }
      if (window.empty()) {
        break;
      }
      // Only timestamps can tell how much of a longer recording a window has covered.
      jobs.push_back(
          {window, memory, !options_.no_timestamps || !window.last || begin != track_.first()});
      begin = window.end;
    }
    return jobs;
  }

  /// Moves each window's start on.
  void work_on(std::span<Job> jobs) {
    std::vector<Job*> heard;
    for (Job& job : jobs) {
      if (!job.window.empty() && !finished() && listen(job)) {
        heard.push_back(&job);
      }
    }
    transcript_.timings.decode_seconds += seconds_of([&] { decode(heard); });
    for (Job* job : finished() ? std::span<Job*>() : heard) {
      collect(*job);
    }
  }

  [[nodiscard]] bool needs_times(const Job& job) const {
    return job.live || (!options_.detect_only &&
                        (options_.word_times || options_.max_length > 0 || options_.vad.enabled));
  }

  /// Takes what a job's reading settles.
  void collect(Job& job) {
    Reading reading = std::exchange(job.reading, std::nullopt).value();
    if (!language_) {
      // Unlikely words may be poor speech, but are also what the model makes of music.
      constexpr float doubtful_weight = 0.25F;
      vote_.count(*job.guess, !reading.spoken ? 0 : reading.unlikely ? doubtful_weight : 1);
      if (vote_.settled()) {
        set_language(vote_.result());
      }
    }
    const std::span<const float> samples = recording_.samples(job.window);
    if (needs_times(job) && !reading.silent && !reading.text.tokens.empty()) {
      transcript_.timings.align_seconds += seconds_of([&] {
        reading.times = aligner_.times(plan(job, 0), reading.text.tokens, std::ssize(samples));
      });
    }
    Harvest crop = job.live
                       ? live_.harvest(lexicon_, reading, job.window, samples)
                       : harvest(lexicon_, reading, job.window, samples, memories_.size() == 1);
    job.window.begin = crop.resume;
    if (options_.detect_only) {
      return;
    }
    for (TranscriptSegment& segment : crop.segments) {
      segment.language = languages()[job.language].code;
      track_.restore_times(segment);
      std::ranges::move(wrap(segment, options_), std::back_inserter(job.segments));
    }
    // Text in a language that may be wrong would pull the next window towards it.
    if (memories_.size() == 1 && language_) {
      remember(reading, crop.tokens);
    }
  }

  /// Encodes a window, or uses it up and returns false if it holds nothing to transcribe.
  bool listen(Job& job) {
    TranscribeTimings& timings = transcript_.timings;
    job.window.begin += static_cast<std::int64_t>(dead_air(recording_.samples(job.window)));
    const std::span<const float> samples = recording_.samples(job.window);
    std::span<const float> features;
    timings.features_seconds += seconds_of([&] { features = log_mel_.compute(samples); });
    if (is_steady(features, static_cast<int>(samples.size()) / frame_samples)) {
      job.window.begin = job.live ? live_.pass_over(job.window) : job.window.end;
      return false;
    }
    Encoding encoding(model_, job.memory, features);
    timings.encode_seconds += seconds_of([&] { batcher_.run(encoding); });
    ++timings.windows;
    if (!language_) {
      LanguageQuery query(specials_, job.memory);
      batcher_.run(query);
      job.guess = query.guess();
    }
    job.language = language_ ? *language_ : vote_.language_for(*job.guess);
    return true;
  }

  void set_language(LanguageGuess language) {
    const auto [index, probability] = language;
    language_ = index;
    transcript_.language = languages()[index].code;
    transcript_.language_probability = probability;
    if (callbacks_.on_language) {
      callbacks_.on_language(transcript_.language, probability);
    }
  }

  /// Gives each job its reading, trying the doubtful ones again at rising temperatures.
  void decode(std::vector<Job*> jobs) {
    for (int attempt = 0; !jobs.empty() && !finished(); ++attempt) {
      const float temperature =
          options_.temperature + options_.temperature_step * static_cast<float>(attempt);
      if (attempt > 0 && (options_.temperature_step == 0 || temperature > 1.001F)) {
        return;
      }
      transcript_.timings.fallbacks += attempt > 0 ? static_cast<int>(jobs.size()) : 0;
      std::deque<Search> searches;
      std::vector<Task*> tasks;
      tasks.reserve(jobs.size());
      for (const Job* job : jobs) {
        tasks.push_back(&searches.emplace_back(rules_, plan(*job, temperature)));
      }
      if (!batcher_.run(tasks, callbacks_.cancelled)) {
        transcript_.cancelled = true;
        return;
      }
      std::vector<Job*> doubtful;
      for (std::size_t index = 0; index < jobs.size(); ++index) {
        Reading reading(lexicon_, options_, searches[index].best(),
                        searches[index].no_speech_probability(), temperature);
        std::optional<Reading>& kept = jobs[index]->reading;
        // An open window is soon heard again, with more to go by.
        if (reading.needs_fallback() && !jobs[index]->window.open) {
          doubtful.push_back(jobs[index]);
        }
        if (!kept || !reading.needs_fallback() || reading.better_than(*kept)) {
          kept = std::move(reading);
        }
      }
      jobs = std::move(doubtful);
    }
  }

  [[nodiscard]] SearchPlan plan(const Job& job, float temperature) const {
    SearchPlan result{.window = job.memory,
                      .text_context = model_.text_context,
                      .said = {live_.said().begin(), live_.said().end()},
                      .timestamps = job.timestamps,
                      .width = std::max(1, temperature > 0 ? options_.best_of : options_.beam_size),
                      .temperature = temperature,
                      .seed = options_.seed + static_cast<std::uint32_t>(job.window.begin)};
    std::vector<Token>& context = result.context;
    if (temperature <= hottest_with_context) {
      context = history_;
    }
    // Unless it is carried, the prompt is the oldest of the earlier text, and the first to go.
    if (options_.carry_prompt) {
      keep_last(context, context_room() - prompt_.size());
    }
    if (options_.carry_prompt || !prompt_forgotten_) {
      context.insert(context.begin(), prompt_.begin(), prompt_.end());
    }
    keep_last(context, context_room());
    if (!context.empty()) {
      context.insert(context.begin(), specials_.previous_text);
    }
    context.push_back(specials_.start);
    if (specials_.multilingual) {
      result.task = {specials_.first_language + job.language,
                     options_.translate ? specials_.translate : specials_.transcribe};
    }
    if (!job.timestamps) {
      result.task.push_back(specials_.no_timestamps);
    }
    return result;
  }

  void remember(const Reading& reading, std::span<const Token> tokens) {
    history_.insert(history_.end(), tokens.begin(), tokens.end());
    const bool misleads = reading.loops || reading.temperature > hottest_with_context;
    prompt_forgotten_ = prompt_forgotten_ || misleads;
    keep_last(history_, misleads ? 0 : context_room());
  }

  /// Hands over the segments, up to the first window that a cancellation left unfinished.
  void deliver(std::span<Job> jobs) {
    for (Job& job : jobs) {
      for (TranscriptSegment& segment : job.segments) {
        transcript_.segments.push_back(std::move(segment));
        if (callbacks_.on_segment) {
          callbacks_.on_segment(transcript_.segments.back());
        }
      }
      if (callbacks_.on_progress) {
        callbacks_.on_progress(track_.progress_ms(job.window.begin), track_.total_ms());
      }
      if (!job.window.empty()) {
        return;
      }
    }
  }

  const Lexicon& lexicon_;
  const SpecialTokens& specials_;
  LogMel& log_mel_;
  const WhisperModel& model_;
  Batcher& batcher_;
  std::span<const SequenceId> memories_;
  const TranscribeOptions& options_;
  const TranscribeCallbacks& callbacks_;
  Track track_;
  Recording& recording_;
  LiveWindow live_;
  Aligner aligner_;
  TokenRules rules_;
  std::vector<Token> prompt_;
  bool prompt_forgotten_ = false;
  std::vector<Token> history_;
  LanguageVote vote_;
  std::optional<int> language_;  ///< Once it is given or settled.
  Transcript transcript_;
};

}  // namespace

Transcript transcribe(const LoadedParts& parts, SampleSource& source,
                      const TranscribeOptions& options, const TranscribeCallbacks& callbacks) {
  return Transcription(parts, source, options, callbacks).run();
}

}  // namespace kamerton::speech
