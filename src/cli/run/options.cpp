#include "cli/run/options.h"

#include <filesystem>
#include <memory>
#include <utility>

#include "base/error.h"
#include "cli/peer_flags.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "text/chat/named_templates.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

/// A value is a list between commas, unless it is the name of a file as it stands.
Flags::Handler add_media_to(std::vector<MediaFile>& files, MediaKind kind) {
  return [&files, kind](Value value) {
    std::error_code ignored;
    for (std::string& path : split(value, std::filesystem::exists(value, ignored) ? "" : ",")) {
      files.push_back({kind, std::move(path)});
    }
  };
}

void add_prompt_flags(Flags& flags, RunOptions& options) {
  flags.section("Prompt");
  flags.add_text({"-p,--prompt", "TEXT", "The first message; piped input is added to it"},
                 options.prompt);
  flags.add({"-f,--file", "FILE", "A file to add to it, or - for stdin"},
            [&](Value path) { options.prompt_files.push_back(path); });
  flags.add({"-bf,--binary-file", "FILE", "A file whose bytes are added exactly as they are"},
            [&](Value path) { options.binary_files.push_back(path); });
  flags.add({"--image", "FILES", "JPEG, PNG, WebP or GIF images to show before it"},
            add_media_to(options.media_files, MediaKind::image));
  flags.add({"--audio", "FILES", "Recordings to play before it"},
            add_media_to(options.media_files, MediaKind::audio));
  flags.add({"-sys,--system-prompt", "TEXT", "The system message"},
            [&](Value text) { options.system = text; });
  flags.add_text({"-sysf,--system-prompt-file", "FILE", "A file that holds it"},
                 options.system_file);
  add_escape_flags(flags, options.escapes);
  flags.add_switch("-st,--single-turn", "Answer once and exit, even on a terminal",
                   options.single_turn);
  flags.add({.names = "-cnv,--conversation",
             .help = "Chat, or continue the text (default: chat if there is a template)",
             .opposites = "-no-cnv,--no-conversation"},
            [&](Value value) { options.conversation = parse_bool(value); });
  flags.add_toggle("--display-prompt", "--no-display-prompt",
                   "With -no-cnv, print the prompt too (default), or not", options.display_prompt);
  flags.add_switch("--verbose-prompt", "Show each prompt's tokens", options.show_tokens);
  flags.add_toggle("--show-timings", "--no-show-timings",
                   "End each reply with its speeds (default), or not", options.show_timings);
  flags.add_text({"-o,--output,--output-file", "FILE", "Write the conversation to this file too"},
                 options.transcript_file);
  flags.add({"-c,--ctx-size", "N", "Context in tokens; 0 is the model's (default: about 8192)"},
            [&](Value value) { options.context = parse_int(value, 0); });
}

/// llama-completion's way to chat without a template: the first prompt stands as it is, and each
/// later message goes between two texts.
struct InputFrame {
  std::string prefix;
  std::string suffix;
  bool bos = false;

  void add_flags(Flags& flags) {
    flags.add_text({"--in-prefix", "TEXT", "In place of a template: text before each message"},
                   prefix);
    flags.add_text({"--in-suffix", "TEXT", "And text after it"}, suffix);
    flags.add_switch("--in-prefix-bos", "", bos);
  }

  void apply(RunOptions& options) const {
    if (prefix.empty() && suffix.empty() && !bos) {
      return;
    }
    if (!options.template_file.empty() || !options.template_source.empty()) {
      throw ArgumentError("--in-prefix and --in-suffix replace the chat template; give either");
    }
    const auto literal = [&](const std::string& text) {
      return jinja_literal(options.escapes ? expand_escapes(text) : text);
    };
    const bool has_prompt =
        !options.prompt.empty() || !options.prompt_files.empty() || !options.binary_files.empty();
    options.template_source = fmt::format(
        "{{% set turns = namespace(skip={}) %}}{{% for message in messages %}}"
        "{{% if message.role == 'user' and not turns.skip %}}{}{}{{{{ message.content }}}}{}"
        "{{% else %}}{{{{ message.content }}}}{{% endif %}}"
        "{{% set turns.skip = turns.skip and message.role != 'user' %}}{{% endfor %}}",
        has_prompt, bos ? "{{ bos_token }}" : "", literal(prefix), literal(suffix));
    options.conversation = true;
  }
};

}  // namespace

Attachment MediaFile::read() const {
  return {.kind = kind,
          .file = std::make_shared<const std::string>(read_bytes(path)),
          .name = path == "-" ? "the piped input" : path};
}

bool RunOptions::parse(Arguments arguments) {
  Flags flags("run", "Chats on a terminal, and otherwise answers once. Takes llama-cli's flags.");
  InputFrame frame;
  source.add_flags(flags);
  flags.group({"-m", "-hf"});
  flags.add_switch("-cl,--cache-list", "", lists_models);
  add_prompt_flags(flags, *this);
  frame.add_flags(flags);
  add_reply_flags(flags);
  add_load_flags(flags, load);
  add_peer_flags(flags, Peer::llama_cli);
  flags.add_environment();
  if (!flags.parse(arguments)) {
    return false;
  }
  frame.apply(*this);
  if (conversation == false && !media_files.empty()) {
    throw ArgumentError("an image or a recording is part of a chat; leave out -no-cnv");
  }
  reply.split_reasoning = reply.split_reasoning && !legacy_reasoning;  // Every reply is streamed.
  if (conversation == false && !template_source.empty()) {
    notice("--chat-template has no effect: -no-cnv continues the text as it stands");
  }
  return true;
}

}  // namespace kamerton::cli
