#include "cli/speech/flags.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <memory>
#include <regex>
#include <tuple>

#include "base/error.h"
#include "cli/values.h"
#include "speech/languages.h"
#include "speech/vad/silero.h"
#include "speech/words/alignment_heads.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

void add_search_flags(Flags& flags, speech::TranscribeOptions& options) {
  flags.add(
      {"-bs,--beam-size", "N", fmt::format("Beams; 1 is greedy (default: {})", options.beam_size)},
      [&](Value value) {
        options.beam_size = static_cast<int>(parse_integer(value, -1, max_decoders));
      });
  flags.add({"-bo,--best-of", "N",
             fmt::format("Samples above temperature 0 (default: {})", options.best_of)},
            [&](Value value) {
              options.best_of = static_cast<int>(parse_integer(value, 1, max_decoders));
            });
  flags.add({"-tp,--temperature", "X", "The first temperature, from 0 to 1 (default: 0)"},
            [&](Value value) { options.temperature = parse_float(value, 0, 1); });
  flags.add({"-et,--entropy-thold", "X", "Retry a window whose entropy is lower (default: 2.4)"},
            [&](Value value) { options.entropy_threshold = parse_float(value); });
  flags.add({"-lpt,--logprob-thold", "X", "Or whose mean log probability is (default: -1)"},
            [&](Value value) { options.logprob_threshold = parse_float(value); });
  flags.add({"-nth,--no-speech-thold", "X", "The probability that means silence (default: 0.6)"},
            [&](Value value) { options.no_speech_threshold = parse_float(value); });
  flags.add({"-s,--seed", "N", "For sampling above temperature 0 (default: 0)"},
            [&](Value value) { options.seed = parse_integer(value, 0, UINT32_MAX); });
}

void add_word_flags(Flags& flags, speech::TranscribeOptions& options) {
  flags.section("Word times");
  flags.add_number(
      {"-ml,--max-len", "N", "Cut segments to N characters; 1 gives each token's time"},
      options.max_length, 0);
  flags.add_switch("-sow,--split-on-word", "Cut them between words only", options.split_on_word);
  flags.add(
      {"-dtw,--dtw", "MODEL", "Align by this model's heads, such as base.en (default: its own)"},
      [&](Value name) {
        const std::vector<std::string_view> names = speech::alignment_presets();
        if (std::ranges::count(names, name) == 0) {
          throw ArgumentError("it must be one of {}", fmt::join(names, ", "));
        }
        options.alignment_preset = name;
        options.word_times = true;
      });
}

}  // namespace

void DecodingSettings::add_flags(Flags& flags) {
  flags.section("Transcribing");
  flags.add({"-l,--language", "CODE",
             fmt::format("The spoken language, or auto (default: {})", options.language)},
            [this](Value language) { set_language(language); });
  flags.add_switch("-dl,--detect-language", "Only detect the language", options.detect_only);
  flags.add_switch("-tr,--translate", "Translate into English", options.translate);
  flags.add_text({"--prompt", "TEXT", "Text that the recording is taken to continue"},
                 options.prompt);
  flags.add_switch("--carry-initial-prompt", "Put that before every window", options.carry_prompt);
  flags.add_number({"-mc,--max-context", "N", "Tokens of earlier text that a window sees"},
                   options.max_context, -1);
  flags.add({"-ot,--offset-t", "MS", "Audio to skip"},
            [this](Value value) { options.offset_ms = parse_int(value, 0); });
  flags.add({"-d,--duration", "MS", "Audio to take after that (default: all)"},
            [this](Value value) { options.duration_ms = parse_int(value, 0); });
  flags.add_switch("-nt,--no-timestamps", "Give the text alone", options.no_timestamps);
  flags.add_switch("-sns,--suppress-nst", "Forbid brackets, notes and other marks of sounds",
                   options.suppress_non_speech);
  flags.add({"--suppress-regex", "REGEX", "Forbid the tokens that match this as a whole"},
            [this](Value pattern) {
              try {
                std::ignore = std::regex(pattern);
              } catch (const std::regex_error& error) {
                throw ArgumentError("it must be a regular expression: {}", error.what());
              }
              options.suppress_pattern = pattern;
            });
  flags.add({"-p,--processors", "N", "Windows that run together, cut at pauses (default: 1)"},
            [this](Value value) { windows = static_cast<int>(parse_integer(value, 1, 64)); });

  flags.section("Search");
  add_search_flags(flags, options);
  flags.add({"-tpi,--temperature-inc", "X", "How much hotter each retry is (default: 0.2)"},
            [this](Value value) { options.temperature_step = parse_float(value, 0, 1); });
  // Handlers run in the order that they were added, so this one has the last word.
  flags.add({"-nf,--no-fallback", "", "Never retry a window"},
            [this](Value) { options.temperature_step = 0; });
  add_word_flags(flags, options);
  add_vad_flags(flags);
}

void DecodingSettings::add_vad_flags(Flags& flags) {
  speech::VadOptions& vad = options.vad;
  flags.section("Voice activity detection");
  flags.add_switch("--vad", "Transcribe only where a detector finds speech", vad.enabled);
  flags.add_text({"-vm,--vad-model", "FILE", "The detector: whisper.cpp's Silero file"}, vad_path);
  flags.add({"-vt,--vad-threshold", "X", "The probability that means speech (default: 0.5)"},
            [&](Value value) { vad.threshold = parse_float(value, 0, 1); });
  flags.add_number({"-vspd,--vad-min-speech-duration-ms", "MS", "Shorter speech is left out"},
                   vad.min_speech_ms, 0);
  flags.add_number(
      {"-vsd,--vad-min-silence-duration-ms", "MS", "A shorter silence does not end it"},
      vad.min_silence_ms, 0);
  flags.add({"-vmsd,--vad-max-speech-duration-s", "S", "Longer segments are cut between words"},
            [&](Value value) { vad.max_speech_seconds = parse_positive(value); });
  flags.add_number({"-vp,--vad-speech-pad-ms", "MS", "Audio to keep on either side of speech"},
                   vad.pad_ms, 0);
  flags.add({"-vo,--vad-samples-overlap", "S", "Audio to keep after that (default: 0.1)"},
            [&](Value value) {
              vad.overlap_seconds = parse_float(value, 0, speech::VadOptions::most_overlap_seconds);
            });
}

speech::TranscribeOptions DecodingSettings::load() const {
  speech::TranscribeOptions loaded = options;
  if (!vad_path.empty()) {
    loaded.vad.model = std::make_shared<const speech::Silero>(vad_path);
  }
  return loaded;
}

void DecodingSettings::set_language(const std::string& language) {
  if (language != "auto" && !speech::find_language(language)) {
    throw ArgumentError("it must be auto, or one of Whisper's languages, such as de or german");
  }
  options.language = language;
  language_given = true;
}

speech::SpeechCapacity DecodingSettings::capacity(int least_decoders) const {
  return {.decoders = std::max({least_decoders, options.beam_size, options.best_of}),
          .windows = windows};
}

void add_speech_load_flags(Flags& flags, LoadSettings& settings) {
  constexpr std::array shared{"-dev,", "-t,", "-C,", "-Cr,", "--cpu-strict", "-mg,"};
  flags.section("Devices and memory");
  for (const LoadFlag& flag : load_flags()) {
    const auto names_it = [&](const char* name) { return flag.syntax.names.starts_with(name); };
    if (std::ranges::none_of(shared, names_it)) {
      continue;
    }
    flags.add(flag.syntax, [&, is_device = names_it("-dev,")](Value value) {
      // whisper.cpp numbers its GPUs.
      if (is_device && value.find_first_not_of("0123456789") == std::string::npos) {
        settings.engine.main_device = parse_int(value, 0);
      } else {
        flag.apply(settings, value);
      }
    });
  }
  flags.add({"-ng,--no-gpu", "", "Run on the CPU"},
            [&](Value) { settings.engine.devices = {"CPU"}; });
  add_choice_flag(flags, settings);
  add_common_switches(flags, settings);
}

}  // namespace kamerton::cli
