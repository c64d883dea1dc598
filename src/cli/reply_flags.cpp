#include "cli/reply_flags.h"

#include <fmt/ranges.h>

#include <utility>

#include "base/error.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "service/model_defaults.h"
#include "text/chat/named_templates.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

/// A negative count means no limit.
std::optional<int> parse_limit(Value value) {
  const int count = parse_int(value, -2);
  return count < 0 ? std::nullopt : std::optional(count);
}

std::string parse_template(Value value) {
  if (const std::optional<ChatFormat> format = find_chat_format(value)) {
    return format->source();
  }
  if (value.find("{{") == std::string::npos && value.find("{%") == std::string::npos) {
    throw ArgumentError(
        "it must be a Jinja template, or one of: {}; leave it out for the model's own, or give a "
        "file to --chat-template-file",
        fmt::join(chat_format_names(), ", "));
  }
  return value;
}

/// Templates have several names for whether earlier turns keep their reasoning.
std::string preserve_arguments(bool preserves) {
  return fmt::format(R"({{"preserve_thinking": {0}, "clear_thinking": {1}, "drop_thinking": {1}, )"
                     R"("truncate_history_thinking": {1}}})",
                     preserves, !preserves);
}

void add_template_flags(Flags& flags, ReplySettings& options) {
  const auto add = [&](FlagSyntax syntax, auto change) {
    flags.add(std::move(syntax), [&options, change](Value value) {
      change(value);
      options.template_arguments = merge_template_arguments(
          {options.reasoning.template_arguments(), options.given_arguments});
    });
  };
  flags.add_text({"--chat-template-file", "FILE", "A Jinja template to use, not the model's"},
                 options.template_file);
  flags.add({"--chat-template", "NAME", "Or a format's name, such as chatml, or Jinja itself"},
            [&options](Value value) {
              if (!options.template_file.empty()) {
                throw ArgumentError("--chat-template-file gives a template too; give one");
              }
              options.template_source = parse_template(value);
            });
  add({.names = "--reasoning-preserve",
       .help = "Whether earlier turns keep their reasoning, if the template asks",
       .opposites = "--no-reasoning-preserve"},
      [&options](Value value) { options.given_arguments = preserve_arguments(parse_bool(value)); });
  add({"--chat-template-kwargs", "JSON", "An object of variables for the template"},
      [&options](Value json) {
        options.given_arguments = merge_template_arguments({options.given_arguments, json});
      });
  add({"-rea,--reasoning", "on|off|auto", "Whether the model reasons (default: the template's way)",
       "on"},
      [&options](Value value) {
        options.reasoning.enabled =
            value == "auto" ? std::nullopt : std::optional(parse_bool(value));
      });
  add({"--reasoning-effort", "LEVEL", "minimal, low, medium, high, xhigh or max, or the nearest"},
      [&options](Value level) { options.reasoning.set_effort(level); });
}

void add_limit_flags(Flags& flags, ReplyOptions& reply) {
  flags.add({"-n,--predict,--n-predict", "N", "The most tokens in a reply (default: no limit)"},
            [&](Value value) { reply.max_tokens = parse_limit(value); });
  flags.add({"-r,--reverse-prompt", "TEXT", "End the reply before this text; may be repeated"},
            [&](Value text) { reply.stops.push_back(text); });
  flags.add_switch("--ignore-eos", "Never choose a token that ends the reply", reply.ignore_end);

  const auto hold_to = [&reply](Grammar grammar) {
    if (reply.grammar) {
      throw ArgumentError("a reply follows one grammar or schema; give only one");
    }
    reply.grammar = std::move(grammar);
  };
  flags.add({"-j,--json-schema", "SCHEMA", "Reply in JSON that fits this schema"},
            [=](Value schema) { hold_to(Grammar::from_json_schema(schema)); });
  flags.add({"-jf,--json-schema-file", "FILE", "A file that holds the schema"},
            [=](Value path) { hold_to(Grammar::from_json_schema(read_text(path))); });
  flags.add({"--grammar", "GBNF", "Hold the reply to this grammar"},
            [=](Value source) { hold_to(Grammar::from_gbnf(source)); });
  flags.add({"--grammar-file", "FILE", "A file that holds the grammar"},
            [=](Value path) { hold_to(Grammar::from_gbnf(read_text(path))); });
  flags.add_switch("-sp,--special", "Show control tokens in the reply", reply.shows_control);
}

void add_parsing_flags(Flags& flags, ReplySettings& options) {
  ReplyOptions& reply = options.reply;
  flags.add({"--reasoning-format", "FORMAT", "auto: reasoning is set apart; none: it stays"},
            [&](Value value) {
              reply.split_reasoning =
                  parse_word(value, {"none", "auto", "deepseek", "deepseek-legacy"}) != 0;
              options.legacy_reasoning = value == "deepseek-legacy";
            });
  flags.add({"--reasoning-budget", "N", "End reasoning after this many tokens"},
            [&](Value value) { reply.reasoning_budget = parse_limit(value); });
  flags.add_text({"--reasoning-budget-message", "TEXT", "And with this text"},
                 reply.budget_message);
  flags.add({.names = "--skip-chat-parsing",
             .help = "Leave reasoning and tool calls in the content, or not (default)",
             .opposites = "--no-skip-chat-parsing"},
            [&](Value value) { reply.parses_reply = !parse_bool(value); });
}

}  // namespace

void ReplySettings::add_reply_flags(Flags& flags) {
  flags.section("Reply");
  add_template_flags(flags, *this);
  add_limit_flags(flags, reply);
  add_parsing_flags(flags, *this);
  sampling.add_flags(flags);
  speculation.add_flags(flags);
  projector.add_flags(flags);
}

std::filesystem::path ReplySettings::resolve_model(const ModelSource& source) {
  Companions companions;
  speculation.ask(companions);
  projector.ask(companions);
  return source.resolve(companions);
}

void ReplySettings::settle_sampling(const Metadata& metadata) {
  reply.sampling = sampling.applied_to(sampling_defaults(metadata));
}

std::optional<ChatTemplate> ReplySettings::load_template(const Metadata& metadata,
                                                         const Tokenizer& tokenizer) const {
  if (!template_source.empty()) {
    return ChatTemplate(template_source, "the template of --chat-template", tokenizer);
  }
  if (template_file.empty()) {
    return ChatTemplate::from_model(metadata, tokenizer);
  }
  const std::string source = read_text(template_file);
  if (source.find_first_not_of(" \t\n") == std::string::npos) {
    throw FileError("{} is empty; give --chat-template-file a Jinja template", template_file);
  }
  return ChatTemplate(source, template_file, tokenizer);
}

}  // namespace kamerton::cli
