#include "cli/run/options.h"

#include "cli/values.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

void add_prompt_flags(Flags& flags, RunOptions& options) {
  flags.section("Prompt");
  flags.add_text({"-p,--prompt", "TEXT", "The first message; piped input is added to it"},
                 options.prompt);
  flags.add({"-f,--file", "FILE", "A file to add to it, or - for stdin"},
            [&](Value path) { options.prompt_files.push_back(path); });
  flags.add({"-sys,--system-prompt", "TEXT", "The system message"},
            [&](Value text) { options.system = text; });
  flags.add_text({"-sysf,--system-prompt-file", "FILE", "A file that holds it"},
                 options.system_file);
  add_escape_flags(flags, options.escapes);
  flags.add_switch("-st,--single-turn", "Answer once and exit, even on a terminal",
                   options.single_turn);
  flags.add({"-cnv,--conversation", "", ""}, [&](Value) { options.conversation = true; });
  flags.add({"-no-cnv,--no-conversation", "", "Continue the text, with no chat template"},
            [&](Value) { options.conversation = false; });
  flags.add_switch("--no-display-prompt", "With -no-cnv, print only the continuation",
                   options.display_prompt, false);
  flags.add({"-c,--ctx-size", "N", "Context in tokens; 0 is the model's (default: about 8192)"},
            [&](Value value) { options.context = parse_int(value, 0); });
}

void add_other_llama_flags(Flags& flags) {
  flags.add_inert("--no-warmup", "", "there is no warm-up");
  flags.add_inert("--simple-io", "", "output is always plain text");
  flags.add_inert("-i,--interactive", "", "a terminal always gets a chat, unless -st is given");
  flags.add_refused("-np,--parallel", "`run` has one conversation; see `bench -npl`");
}

}  // namespace

void RunOptions::add_flags(Flags& flags) {
  source.add_flags(flags);
  add_prompt_flags(flags, *this);
  add_reply_flags(flags);
  add_load_flags(flags, load);
  add_other_llama_flags(flags);
}

}  // namespace kamerton::cli
