#include <unistd.h>

#include <chrono>
#include <functional>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_source.h"
#include "cli/peer_flags.h"
#include "cli/speech/flags.h"
#include "cli/speech/outputs.h"
#include "cli/speech/progress_bar.h"
#include "speech/audio/reader.h"
#include "speech/output/text.h"

namespace kamerton::cli {
namespace {

class Transcribe {
 public:
  explicit Transcribe(const char* default_language) {
    decoding_.options.language = default_language;
  }

  void add_flags(Flags& flags) {
    flags.add({"-f,--file", "FILE...", "A recording, or - for stdin; the -f may be left out"},
              [this](const std::string& path) { recordings_.push_back(path); });
    flags.add({"-np,--no-prints", "", "Log errors only"},
              [](const auto& /*value*/) { log::set_level(log::Level::error); });
    flags.add_switch("-pp,--print-progress", "Show progress even without a terminal", progress_);
    source_.add_flags(flags);
    decoding_.add_flags(flags);
    outputs_.add_flags(flags);
    add_speech_load_flags(flags, load_);
    add_peer_flags(flags, Peer::whisper_cli);
  }

  void run() {
    if (load_.list_devices) {
      devices_command({});
      return;
    }
    if (recordings_.empty()) {
      throw ArgumentError("no recording was named; give a file, or - for stdin");
    }
    if (decoding_.options.detect_only) {
      decoding_.options.language = "auto";
    }
    outputs_.check(recordings_);
    choose_options();
    model_path_ = source_.resolve();
    require_speech_model(model_path_);
    outputs_.protect_inputs(recordings_, {model_path_, decoding_.vad_path});

    std::size_t failures = 0;
    for (std::size_t index = 0; index < recordings_.size(); ++index) {
      failures += try_recording(index) ? 0 : 1;
    }
    if (failures > 0) {
      throw FileError("{} of the {} recordings failed", failures, recordings_.size());
    }
  }

 private:
  void choose_options() {
    speech::TranscribeOptions& options = decoding_.options;
    options = decoding_.load();
    options.word_times = options.word_times || outputs_.json_tokens;
    if (options.split_on_word && options.max_length == 0) {
      log::warning("-sow has no effect without -ml; -ml 1 -sow gives a segment for each word");
    }
    if (options.vad.model && !options.vad.enabled) {
      log::warning("--vad-model has no effect without --vad");
    }
  }

  /// Runs `step`. Among several recordings, one's bad input or output is logged and passed over.
  bool attempt(const std::function<void()>& step) const {
    try {
      step();
      return true;
    } catch (const FileError& error) {
      if (recordings_.size() == 1) {
        throw;
      }
      log::write(log::Level::error, error.what());
      return false;
    }
  }

  /// The model loads only once there is something to transcribe, so a mistyped path fails at once.
  bool try_recording(std::size_t index) {
    std::optional<speech::AudioReader> reader;
    std::optional<Outputs> outputs;
    const bool opened = attempt([&] {
      reader.emplace(speech::AudioInput::open(recordings_[index]));
      outputs.emplace(outputs_, outputs_.stem_for(recordings_, index));
    });
    if (opened && !transcriber_) {
      load_model();
    }
    return opened && attempt([&] { transcribe(recordings_[index], *reader, *outputs); });
  }

  void load_model() {
    transcriber_.emplace(model_path_, registry_, load_.engine, decoding_.capacity());
    transcriber_->check(decoding_.options);
    log::info("{} is on {}", transcriber_->info().description, transcriber_->info().placement);
  }

  void transcribe(const std::string& name, speech::AudioReader& reader, Outputs& outputs) {
    const auto start = std::chrono::steady_clock::now();
    const speech::TranscribeOptions& options = decoding_.options;
    const speech::Transcript transcript = listen(reader, !outputs.takes_stdout());
    if (options.detect_only) {
      output("{}\n", transcript.language);
      return;
    }
    outputs.write(transcript, {model_path_, transcriber_->info(), options});
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    const speech::TranscribeTimings& timings = transcript.timings;
    log::info(
        "{}: {:.1f} s of audio in {:.2f} s (encoder {:.2f} s, decoder {:.2f} s, {} window(s), {} "
        "retried)",
        name, static_cast<double>(transcript.duration_ms) / 1000, taken.count(),
        timings.encode_seconds, timings.decode_seconds + timings.align_seconds, timings.windows,
        timings.fallbacks);
    if (!transcript.why_empty.empty()) {
      log::warning("the transcript of {} is empty: {}", name, transcript.why_empty);
    }
    reader.check_whole();
  }

  speech::Transcript listen(speech::AudioReader& reader, bool prints) {
    const speech::TranscribeOptions& options = decoding_.options;
    ProgressBar bar(progress_);
    speech::TranscribeCallbacks callbacks;
    callbacks.on_progress = std::bind_front(&ProgressBar::show, &bar);
    callbacks.on_language = [&](const std::string& code, float probability) {
      if (options.language == "auto" && probability > 0) {  // Silence has no language.
        clear_passing_status();
        log::info("auto-detected language: {} (p = {:.3f})", code, probability);
      }
    };
    // A terminal's bar would draw over a line that has not ended.
    const bool runs_on = options.no_timestamps && isatty(STDOUT_FILENO) == 0;
    callbacks.on_segment = [&](const speech::TranscriptSegment& segment) {
      clear_passing_status();
      if (prints && !options.no_timestamps) {
        output("[{} --> {}]  ", speech::format_time(segment.start_ms),
               speech::format_time(segment.end_ms));
      }
      if (prints) {
        output("{}{}", speech::one_line(segment.text), runs_on ? "" : "\n");
      }
    };
    bar.show(0, reader.length() ? std::optional(*reader.length() * 1000 / speech::sample_rate)
                                : std::nullopt);
    speech::Transcript transcript = transcriber_->transcribe(reader, options, callbacks);
    if (prints && runs_on && !options.detect_only) {
      output("\n");
    }
    return transcript;
  }

  ModelSource source_;
  LoadSettings load_;
  DecodingSettings decoding_;
  OutputSettings outputs_;
  std::vector<std::string> recordings_;
  bool progress_ = false;

  std::string model_path_;
  DeviceRegistry registry_;
  std::optional<speech::Transcriber> transcriber_;
};

void transcribe(Arguments arguments, const char* default_language) {
  Flags flags("transcribe", "Turns recordings into text with Whisper. Takes whisper-cli's flags.");
  Transcribe command(default_language);
  command.add_flags(flags);
  if (flags.parse(arguments)) {
    command.run();
  }
}

}  // namespace

void transcribe_command(Arguments arguments) {
  transcribe(arguments, "auto");
}

void whisper_cli_command(Arguments arguments) {
  transcribe(arguments, "en");
}

}  // namespace kamerton::cli
