#include "server/reading.h"

#include <algorithm>
#include <atomic>
#include <charconv>

#include "engine/engine.h"
#include "formats/diagnosis.h"
#include "server/chat_content.h"
#include "server/sampling_fields.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::server {
namespace {

constexpr std::size_t max_stops = 256;
constexpr std::size_t max_stop_bytes = 1024;
constexpr std::size_t max_replies = 64;
/// Far beyond any use. With no bound, activations overflow, which would count as a device's fault.
constexpr float max_adapter_scale = 100;
constexpr float ban = -std::numeric_limits<float>::infinity();

Token read_token(const Call& call, const Field& id) {
  return static_cast<Token>(id.integer(0, call.model.tokenizer.size() - 1));
}

std::vector<Token> encode(const Call& call, const std::string& text, Framing framing) {
  return call.model.tokenizer.encode(MarkedText(text, Origin::markup), framing);
}

/// {"15043": 1.5} or [[15043, 1.5]]. Text stands for its tokens, and `false` bans them.
void read_biases(const Call& call, std::vector<LogitBias>& biases) {
  const Field field = call.body["logit_bias"];
  const auto add = [&](const std::vector<Token>& tokens, const Field& bias) {
    if (const int most = call.model.engine.limits().adjustments;
        std::ssize(biases) + std::ssize(tokens) > most) {
      field.reject(fmt::format("may name {} tokens; bias fewer", most));
    }
    for (const Token token : tokens) {
      const bool banned = bias.is_boolean() && !bias.boolean_or(true);
      biases.push_back({token, banned ? ban : bias.number(-1e9F, 1e9F)});
    }
  };
  if (field.is_list()) {
    for (const Field& entry : field.items()) {
      const std::vector<Field> pair = entry.items();
      if (pair.size() != 2) {
        entry.reject("must be a token and its bias");
      }
      add(pair[0].is_text() ? encode(call, pair[0].text(), Framing::none)
                            : std::vector{read_token(call, pair[0])},
          pair[1]);
    }
    return;
  }
  for (const auto& [key, bias] : field.members()) {
    Token token = -1;
    if (std::from_chars(key.data(), key.data() + key.size(), token).ptr !=
        key.data() + key.size()) {
      add(encode(call, key, Framing::none), bias);
    } else if (token >= 0 && token < call.model.tokenizer.size()) {
      add({token}, bias);
    } else {
      bias.reject("names a token outside the vocabulary");
    }
  }
}

void read_stops(const Field& field, std::vector<std::string>& stops) {
  for (const Field& stop : field.is_text() ? std::vector{field} : field.items()) {
    if (stop.text().size() > max_stop_bytes || stops.size() >= max_stops) {
      field.reject(fmt::format("may hold {} strings of up to {} bytes", max_stops, max_stop_bytes));
    }
    if (!stop.text().empty()) {
      stops.push_back(stop.text());
    }
  }
}

Prompt read_prompt(const Call& call, const Field& prompt) {
  if (prompt.is_object()) {
    MediaText both{MarkedText(prompt["prompt_string"].text(), Origin::markup),
                   read_media(call, prompt["multimodal_data"])};
    return both.attachments.empty() ? Prompt(std::move(both.text)) : Prompt(std::move(both));
  }
  if (!prompt.is_list()) {
    return MarkedText(prompt.text(), Origin::markup);
  }
  std::vector<Token> tokens;
  for (const Field& item : prompt.items()) {
    if (item.is_text()) {
      const auto more = encode(call, item.text(), tokens.empty() ? Framing::prompt : Framing::none);
      tokens.insert(tokens.end(), more.begin(), more.end());
    } else {
      tokens.push_back(read_token(call, item));
    }
  }
  return tokens;
}

}  // namespace

ReplyOptions read_options(const Call& call) {
  const Field& body = call.body;
  static std::atomic<std::uint64_t> calls = 0;
  ReplyOptions options = call.model.defaults;
  options.caller = ++calls;
  options.cache_scope = {.api_key = std::string(call.api_key),
                         .salt = body["cache_salt"].text_or("")};
  options.adapters = read_adapters(body["lora"]);
  read_sampling(body, options.sampling);
  read_biases(call, options.sampling.biases);
  read_stops(body.first_of({"stop", "stop_sequences"}), options.stops);
  const Field limit =
      body.first_of({"max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"});
  if (limit && limit.count(-2) >= 0) {
    options.max_tokens = limit.count(0);
  }
  if (const Field budget = body["reasoning_budget"]; budget && budget.count(-1) >= 0) {
    options.reasoning_budget = budget.count(0);
  }
  if (const Field time = body["t_max_predict_ms"]; time && time.count(-1) > 0) {
    options.time_limit = std::chrono::milliseconds(time.count(0));
  }
  options.post_sampling = body["post_sampling_probs"].boolean_or(false);
  options.ignore_end = body["ignore_eos"].boolean_or(options.ignore_end);
  options.use_cache = body["cache_prompt"].boolean_or(options.use_cache);

  const std::string grammar = body["grammar"].text_or("");
  const Field schema = body["json_schema"];
  if (schema && !grammar.empty()) {
    schema.reject("and `grammar` are both given, but a reply follows one");
  } else if (schema) {
    options.grammar = Grammar::from_json_schema(schema.dump());
  } else if (!grammar.empty()) {
    options.grammar = Grammar::from_gbnf(grammar);
  }
  return options;
}

std::vector<AdapterScale> read_adapters(const Field& list) {
  std::vector<AdapterScale> scales;
  for (const Field& item : list.items()) {
    scales.push_back(
        {item["id"].count(0), item["scale"].number(-max_adapter_scale, max_adapter_scale)});
  }
  return scales;
}

int read_alternative_count(const Field& field) {
  return field ? static_cast<int>(field.integer(0, max_candidates)) : 0;
}

std::vector<Prompt> read_prompts(const Call& call, const Field& prompt) {
  const std::vector<Field> items = prompt.is_list() ? prompt.items() : std::vector<Field>();
  std::vector<Prompt> prompts;
  if (items.empty() || std::ranges::any_of(items, &Field::is_number)) {
    prompts.push_back(read_prompt(call, prompt));
    return prompts;
  }
  prompts.reserve(items.size());
  for (const Field& item : items) {
    prompts.push_back(read_prompt(call, item));
  }
  return prompts;
}

std::vector<Token> read_tokens(const Call& call, const Field& list) {
  std::vector<Token> tokens;
  for (const Field& id : list.items()) {
    tokens.push_back(read_token(call, id));
  }
  return tokens;
}

Requests make_requests(const Call& call, std::vector<Prompt> prompts, const ReplyOptions& options) {
  const Field field = call.body.first_of({"n", "n_cmpl"});
  const int count = field ? field.count(1) : 1;
  if (prompts.size() * count > max_replies) {
    throw ArgumentError("the request asks for {} replies, but may ask for {}; split it",
                        prompts.size() * count, max_replies);
  }
  Requests requests{.replies_each = count};
  for (Prompt& prompt : prompts) {
    requests.list.push_back({std::move(prompt), options});
  }
  return requests;
}

}  // namespace kamerton::server
