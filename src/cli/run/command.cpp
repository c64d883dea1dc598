#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/models.h"
#include "cli/run/chat.h"
#include "cli/run/options.h"
#include "cli/run/session.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "service/loaded_model.h"

namespace kamerton::cli {
namespace {

/// A model's whole context can take more memory than its weights, and few chats fill this much.
constexpr std::size_t default_context = 8192;
/// The most that models make of an image, by default.
constexpr std::size_t attachment_tokens = 4096;

bool stdin_is_terminal() {
  return isatty(STDIN_FILENO) != 0;
}

/// A daemon's stdin may be closed, and `nohup` leaves one that is open only for writing.
bool stdin_is_readable() {
  const int flags = fcntl(STDIN_FILENO, F_GETFL);
  return flags >= 0 && (flags & O_ACCMODE) != O_WRONLY;
}

/// Expands escapes and reads files, so that `prompt` and `system` hold the final texts.
void gather_text(RunOptions& options) {
  if (options.escapes) {
    options.prompt = expand_escapes(options.prompt);
    std::ranges::transform(options.reply.stops, options.reply.stops.begin(), expand_escapes);
    if (options.system) {
      options.system = expand_escapes(*options.system);
    }
  }
  if (!options.system_file.empty()) {
    if (options.system) {
      throw ArgumentError("both -sys and -sysf give a system message; give one of them");
    }
    options.system = read_prompt(options.system_file);
  }
  std::vector<std::string>& files = options.prompt_files;
  if (!stdin_is_terminal() && stdin_is_readable() && std::ranges::count(files, "-") == 0 &&
      std::ranges::count(options.binary_files, "-") == 0 &&
      std::ranges::count(options.media_files, "-", &MediaFile::path) == 0) {
    files.emplace_back("-");
  }
  for (const std::string& path : files) {
    const std::string text = read_prompt(path);
    options.prompt += options.prompt.empty() || text.empty() ? text : "\n\n" + text;
  }
  for (const std::string& path : options.binary_files) {
    options.prompt += read_bytes(path);
  }
  if (options.prompt.empty() && options.media_files.empty() &&
      (!stdin_is_terminal() || options.conversation == false)) {
    throw ArgumentError("there is no prompt; give -p TEXT or -f FILE, or pipe text in");
  }
}

void protect_inputs(const RunOptions& options, const GgufFile& model) {
  std::vector<std::filesystem::path> inputs(model.paths().begin(), model.paths().end());
  inputs.insert(inputs.end(), options.prompt_files.begin(), options.prompt_files.end());
  inputs.insert(inputs.end(), options.binary_files.begin(), options.binary_files.end());
  inputs.insert(inputs.end(),
                {options.system_file, options.template_file, options.projector.file()});
  for (const MediaFile& file : options.media_files) {
    inputs.emplace_back(file.path);
  }
  require_not_input(options.transcript_file, inputs);
}

int choose_context(const RunOptions& options, const Model& model) {
  if (options.context > 0) {
    warn_if_untrained(*options.context, model.trained_context, options.load);
    return *options.context;
  }
  if (options.context == 0) {
    return model.trained_context;
  }
  // The prompt is not tokenized yet, but text seldom has under two bytes to a token.
  const std::size_t prompt_tokens =
      (options.prompt.size() + options.system.value_or("").size()) / 2 +
      options.media_files.size() * attachment_tokens;
  const std::size_t reply_tokens = options.reply.max_tokens.value_or(0);
  return static_cast<int>(std::min<std::size_t>(
      prompt_tokens + std::max(reply_tokens, default_context), model.trained_context));
}

/// Whether messages are typed, if there is a chat.
bool may_chat(const RunOptions& options) {
  return stdin_is_terminal() && options.conversation != false &&
         (!options.single_turn || options.prompt.empty());
}

void run_model(RunOptions& options) {
  if (!options.media_files.empty() || !may_chat(options)) {
    options.projector.set_needed(!options.media_files.empty());
  }
  OpenedModel opened = options.load.open_model(options.resolve_model(options.source));
  gather_text(options);
  std::vector<Attachment> attachments;
  std::ranges::transform(options.media_files, std::back_inserter(attachments), &MediaFile::read);
  if (!options.transcript_file.empty()) {
    protect_inputs(options, opened.file);
  }
  options.settle_sampling(opened.file.metadata());
  // A single answer would only spend time on a cache that nothing reads.
  options.reply.use_cache = may_chat(options);
  LoadOptions load{.engine = options.load.engine,
                   .context = choose_context(options, opened.model),
                   .usual_reply = options.reply,
                   .caches_prompts = options.reply.use_cache,
                   .load_template =
                       [&](const Metadata& metadata, const Tokenizer& tokenizer) {
                         return options.conversation != false
                                    ? options.load_template(metadata, tokenizer)
                                    : std::nullopt;
                       },
                   .service = {.speculation = options.speculation.resolve(options.source)}};
  options.projector.apply(opened, load);
  LoadedModel model(std::move(opened), load);

  Session session(options, model);
  for (const Attachment& attachment : attachments) {
    session.require_input(attachment.kind);
  }
  const bool implies_chat = model.chat_template() || options.system ||
                            !options.template_arguments.empty() || !attachments.empty();
  if (!options.conversation.value_or(implies_chat)) {
    if (!options.conversation) {
      log::info("the model has no chat template, so it continues the text as it stands");
    }
    session.continue_text();
  } else if (may_chat(options)) {
    chat_on_terminal(session, options, std::move(attachments));
  } else {
    session.answer(options.prompt, std::move(attachments));
  }
}

}  // namespace

void run_command(Arguments arguments) {
  RunOptions options;
  if (!options.parse(arguments)) {
    return;
  }
  if (options.load.list_devices) {
    devices_command({});
  } else if (options.lists_models) {
    print_models({}, false);
  } else {
    run_model(options);
  }
}

}  // namespace kamerton::cli
