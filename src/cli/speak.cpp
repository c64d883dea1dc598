#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/atomic_file.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "cli/projector_flags.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "cli/voice_flags.h"
#include "service/loaded_model.h"
#include "service/voice/requests.h"
#include "voice/wave.h"

namespace kamerton::cli {
namespace {

struct SpeakOptions {
  ModelSource source;
  ProjectorFlags projector;
  VoiceFlags voice;
  LoadSettings load;
  std::string text;
  std::string text_file;
  std::vector<std::string> recordings;
  bool answers = false;
  std::optional<std::string> system;
  std::string sound_file;
  std::string codes_file;
  bool is_raw = false;
  int context = 4096;
  /// Liquid's own programs take the likeliest token of text.
  ReplyOptions reply{.sampling = {.temperature = 0}, .speech = SpeechOptions()};

  [[nodiscard]] bool pipes_sound() const { return sound_file.empty() || sound_file == "-"; }
};

void add_script_flags(Flags& flags, SpeakOptions& options) {
  using Value = const std::string&;
  flags.section("What to say");
  flags.add_text({"-p,--prompt", "TEXT", "The text (default: stdin)"}, options.text);
  flags.add_text({"-f,--file", "FILE", "A file that holds it"}, options.text_file);
  flags.add({"--voice", "NAME", "us_male (default), us_female, uk_male, uk_female or japanese"},
            [&](Value name) { options.system = reading_prompt(name); });
  flags.add({"-sys,--system-prompt", "TEXT", "The system message, in place of a voice's"},
            [&](Value text) { options.system = text; });
  flags.group({"--voice", "-sys"});
  flags.add_switch("--reply", "Answer the text aloud, instead of reading it", options.answers);
  flags.add({"--audio", "FILE", "A recording to answer aloud"}, [&](Value path) {
    options.recordings.push_back(path);
    options.answers = true;
  });
}

void add_sound_flags(Flags& flags, SpeakOptions& options) {
  using Value = const std::string&;
  ReplyOptions& reply = options.reply;
  flags.section("Sound");
  flags.add_text({"-o,--output", "FILE", "Where to write it (default: stdout, as it is made)"},
                 options.sound_file);
  flags.add({"--format", "wav|pcm", "WAV (default), or bare 16-bit samples at 24 kHz"},
            [&](Value name) {
              options.is_raw = parse_word(name, {"wav", "pcm"}) == 1;
            });
  flags.add_text({"--codes", "FILE", "Also write each frame's eight codes, a line for each"},
                 options.codes_file);
  flags.add({"-n,--predict", "N", "The most tokens and frames of 80 ms"},
            [&](Value value) { reply.max_tokens = parse_int(value, 1); });
  flags.add({"--audio-temp", "T", "The codes' temperature (default: 0.8, or 1 for a reply)"},
            [&](Value value) { reply.speech.value().temperature = parse_float(value, 0, 100); });
  flags.add({"--audio-top-k", "N", "How many codes a draw is among (default: 64, or 4)"},
            [&](Value value) { reply.speech.value().top_k = parse_int(value, 0); });
  flags.add({"-s,--seed", "N", "For the same sound every time"}, [&](Value value) {
    reply.sampling.seed = static_cast<std::uint32_t>(parse_integer(value, 0, UINT32_MAX));
  });
  flags.add_switch("--ignore-eos", "Never end before -n or the context does", reply.ignore_end);
  flags.add_number({"-c,--ctx-size", "N", "Context in tokens and frames (default: 4096)"},
                   options.context, 1);
}

Request make_speech_request(const SpeakOptions& options) {
  if (!options.text.empty() && !options.text_file.empty()) {
    throw ArgumentError("both -p and -f give a text; give one of them");
  }
  std::string text = options.text_file.empty() ? options.text : read_prompt(options.text_file);
  if (text.empty() && options.text_file.empty() && options.recordings.empty()) {
    if (isatty(STDIN_FILENO) != 0) {
      throw ArgumentError("there is nothing to say; give -p TEXT or -f FILE, or pipe text in");
    }
    text = read_prompt("-");
  }
  if (!options.answers) {
    return {ask_for_reading(options.system.value_or(std::string(reading_prompt(default_voice))),
                            std::move(text)),
            options.reply};
  }
  ChatMessage message{.content = std::move(text)};
  for (const std::string& path : options.recordings) {
    message.attachments.push_back({MediaKind::audio,
                                   std::make_shared<std::string>(read_bytes(path)), path,
                                   message.content.size()});
  }
  Conversation conversation{
      .messages = {{.role = Role::system, .content = options.system.value_or("")}, message}};
  ReplyOptions reply = options.reply;
  reply.speech.value().mode = ask_for_speech(conversation);
  return {std::move(conversation), std::move(reply)};
}

/// Pipes a reply's sound as it comes, or keeps it for a file.
class SoundWriter {
 public:
  explicit SoundWriter(const SpeakOptions& options) : options_(options) {}

  void operator()(const Event& event) {
    if (const auto* text = std::get_if<TextDelta>(&event)) {
      write_text(text->text);
    } else if (const auto* sound = std::get_if<SoundDelta>(&event)) {
      take(*sound);
    } else if (const auto* finished = std::get_if<Finished>(&event)) {
      end_ = *finished;
    }
  }

  /// Throws what made the reply fail, if anything has.
  void finish() {
    if (end_.error) {
      std::rethrow_exception(end_.error);
    }
    write_text(options_.answers ? "\n" : "");
    if (!options_.pipes_sound()) {
      write_atomically(options_.sound_file,
                       (options_.is_raw ? "" : voice::wav_header(pcm_.size())) + pcm_);
    }
    if (!options_.codes_file.empty()) {
      write_atomically(options_.codes_file, codes_);
    }
    if (end_.reason == FinishReason::context_full) {
      log::warning("the speech was cut off, since the context is full; raise -c");
    }
    const double seconds = static_cast<double>(samples_) / voice::sample_rate;
    log::info("{:.2f} s of speech at {:.2f} times real time; the first sound took {:.0f} ms",
              seconds, seconds / seconds_so_far(), first_sound_seconds_ * 1000);
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] double seconds_so_far() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

  void write_text(std::string_view text) const {
    options_.pipes_sound() ? write_status(text) : write_output(text);
  }

  void take(const SoundDelta& sound) {
    for (const Token& code : sound.codes) {
      codes_ += fmt::format("{}{}", code, &code == &sound.codes.back() ? '\n' : ' ');
    }
    if (samples_ == 0) {
      first_sound_seconds_ = seconds_so_far();
    }
    samples_ += sound.samples.size();
    pcm_ += voice::to_pcm(sound.samples);
    if (options_.pipes_sound()) {
      const bool needs_header = !std::exchange(is_piping_, true) && !options_.is_raw;
      write_output((needs_header ? voice::wav_header(std::nullopt) : "") + std::exchange(pcm_, {}));
    }
  }

  const SpeakOptions& options_;
  Clock::time_point start_ = Clock::now();
  double first_sound_seconds_ = 0;
  std::size_t samples_ = 0;
  bool is_piping_ = false;
  std::string pcm_;
  std::string codes_;
  Finished end_;
};

void protect_speech_inputs(const SpeakOptions& options, const GgufFile& model,
                           const LoadOptions& load) {
  std::vector<std::filesystem::path> inputs(model.paths().begin(), model.paths().end());
  inputs.insert(inputs.end(), options.recordings.begin(), options.recordings.end());
  inputs.insert(inputs.end(), {options.text_file, load.projector_file, load.voice.vocoder,
                               load.voice.detokenizer});
  for (const std::string& output : {options.sound_file, options.codes_file}) {
    if (!output.empty() && output != "-") {
      require_not_input(output, inputs);
    }
  }
}

void speak(SpeakOptions& options) {
  const Request request = make_speech_request(options);
  Companions companions;
  options.projector.set_needed(!options.recordings.empty());
  options.projector.ask(companions);
  OpenedModel opened = options.load.open_model(options.source.resolve(companions));
  LoadOptions load{.engine = options.load.engine,
                   .context = options.context,
                   .usual_reply = options.reply,
                   .voice = options.voice.files_for(opened.path, opened.model.embeds())};
  if (load.voice.empty()) {
    throw ArgumentError(
        "{} has no voice beside it; give LFM2.5-Audio's other files to -mv and --tts-speaker-file",
        opened.path.string());
  }
  load.service.speculation.context = DrafterUse::off;
  options.projector.apply(opened, load);
  protect_speech_inputs(options, opened.file, load);
  LoadedModel model(std::move(opened), load);

  SoundWriter writer(options);
  model.service().submit(request, std::ref(writer));
  while (!model.service().idle()) {
    model.service().step();
  }
  writer.finish();
}

}  // namespace

void speak_command(Arguments arguments) {
  SpeakOptions options;
  Flags flags("speak", "Reads a text aloud with LFM2.5-Audio, or answers a text or a recording.");
  options.source.add_flags(flags);
  add_script_flags(flags, options);
  add_sound_flags(flags, options);
  options.voice.add_flags(flags);
  options.projector.add_flags(flags);
  add_load_flags(flags, options.load);
  if (!flags.parse(arguments)) {
    return;
  }
  if (options.load.list_devices) {
    devices_command({});
    return;
  }
  if (options.pipes_sound() && isatty(STDOUT_FILENO) != 0) {
    throw ArgumentError("sound cannot go to a terminal; give -o FILE, or pipe it to a player");
  }
  speak(options);
}

}  // namespace kamerton::cli
