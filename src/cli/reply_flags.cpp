#include "cli/reply_flags.h"

#include <limits>
#include <utility>

#include "base/error.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "service/model_defaults.h"

namespace kamerton::cli {
namespace {

using Value = const std::string&;

/// A negative count means no limit.
std::optional<int> parse_limit(Value value) {
  const int count = parse_int(value, -2);
  return count < 0 ? std::nullopt : std::optional(count);
}

/// llama.cpp asks for a random seed with -1, as a signed or an unsigned number.
std::optional<std::uint32_t> parse_seed(Value value) {
  constexpr auto random = std::numeric_limits<std::uint32_t>::max();
  const auto seed = static_cast<std::uint32_t>(parse_integer(value, -1, random));
  return seed == random ? std::nullopt : std::optional(seed);
}

LogitBias parse_bias(Value value) {
  const std::size_t sign = value.find_first_of("+-");
  if (sign == std::string::npos) {
    throw ArgumentError("it must be a token and a signed number, such as 15043+1 or 15043-inf");
  }
  const std::string bias = value.substr(sign);
  return {.token = parse_int(value.substr(0, sign), 0),
          .bias = bias == "-inf" ? -std::numeric_limits<float>::infinity() : parse_float(bias)};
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

  flags.add({"--reasoning-format", "FORMAT", "auto: reasoning is set apart; none: it stays"},
            [&](Value value) {
              reply.split_reasoning = parse_word(value, {"none", "auto", "deepseek"}) != 0;
            });
  flags.add({"--reasoning-budget", "N", "End reasoning after this many tokens"},
            [&](Value value) { reply.reasoning_budget = parse_limit(value); });
}

void add_sampling_flags(Flags& flags, ReplySettings& options) {
  using Sampling = SamplingOptions;
  const auto add = [&]<typename Field>(FlagSyntax syntax, Field Sampling::*field, auto parse) {
    flags.add(std::move(syntax), [&options, field, parse](Value text) {
      options.sampling_changes.emplace_back(
          [field, value = parse(text)](Sampling& sampling) { sampling.*field = value; });
    });
  };
  const auto any_number = [](Value text) { return parse_float(text); };
  const auto probability = [](Value text) { return parse_float(text, 0, 1); };
  const auto count = [](Value text) { return parse_int(text, -1); };

  flags.section("Sampling (a model may bring its own defaults)");
  add({"-s,--seed", "N", "The seed (default: random)"}, &Sampling::seed, parse_seed);
  add({"--temp,--temperature", "X", "Temperature; 0 takes the best token (default: 0.8)"},
      &Sampling::temperature, any_number);
  add({"--top-k", "N", "Keep the best N tokens; 0 keeps all (default: 40)"}, &Sampling::top_k,
      count);
  add({"--top-p", "X", "Keep this much probability (default: 0.95)"}, &Sampling::top_p,
      probability);
  add({"--min-p", "X", "Keep tokens this likely, relative to the best (default: 0.05)"},
      &Sampling::min_p, probability);
  add({"--repeat-last-n", "N", "Tokens that penalties look back on; -1 is all (default: 64)"},
      &Sampling::penalty_window, count);
  add({"--repeat-penalty", "X", "Divides a repeated token's logit (default: 1)"},
      &Sampling::repeat_penalty, parse_positive);
  add({"--presence-penalty", "X", "Subtracted if a token has appeared (default: 0)"},
      &Sampling::presence_penalty, any_number);
  add({"--frequency-penalty", "X", "Subtracted for each time it has (default: 0)"},
      &Sampling::frequency_penalty, any_number);
  flags.add(
      {"-l,--logit-bias", "TOKEN+X", "Add to a token's logit; TOKEN-inf bans it"}, [&](Value text) {
        options.sampling_changes.emplace_back(
            [bias = parse_bias(text)](Sampling& sampling) { sampling.biases.push_back(bias); });
      });
}

void add_other_llama_flags(Flags& flags) {
  flags.add_inert("--jinja", "", "templates are always Jinja");
  flags.add_inert("--no-context-shift", "", "the context is never shifted");
  flags.add_refused("--no-jinja,--chat-template", "give a Jinja file with --chat-template-file");
  flags.add_refused("--context-shift,--keep", "old tokens are never dropped; raise -c");
  flags.add_refused("-md,--model-draft", "there is no speculative decoding; leave it out");
  flags.add_refused("--mmproj,--image,--audio", "models take text only");
  flags.add_refused(
      "--samplers,--sampling-seq,--mirostat,--mirostat-lr,--mirostat-ent,--typical,--top-nsigma,"
      "--xtc-probability,--xtc-threshold,--dry-multiplier,--dynatemp-range",
      "the samplers are penalties, --top-k, --top-p, --min-p and --temp, in that order");
}

}  // namespace

void ReplySettings::add_reply_flags(Flags& flags) {
  flags.section("Reply");
  flags.add_text({"--chat-template-file", "FILE", "A Jinja template to use, not the model's"},
                 template_file);
  flags.add_text({"--chat-template-kwargs", "JSON", "An object of variables for the template"},
                 template_arguments);
  add_limit_flags(flags, reply);
  add_sampling_flags(flags, *this);
  add_other_llama_flags(flags);
}

void ReplySettings::settle_sampling(const Metadata& metadata) {
  reply.sampling = sampling_defaults(metadata);
  for (const auto& change : sampling_changes) {
    change(reply.sampling);
  }
}

std::optional<ChatTemplate> ReplySettings::load_template(const Metadata& metadata,
                                                         const Tokenizer& tokenizer) const {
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
