#include "cli/serve/language_model.h"

#include <algorithm>
#include <future>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/text_input.h"
#include "server/dialects/routes.h"

namespace kamerton::cli {
namespace {

/// A coding agent's instructions alone can take 20,000 tokens.
constexpr int default_server_context = 32768;
constexpr int least_default_context = 4096;
/// Room for the penalties and biases that one request brings.
constexpr int request_adjustments = 4096;

Placement place_with(const ServeOptions& options, const Model& model, DeviceRegistry& registry,
                     int context) {
  // Each sequence may leave a page part filled.
  const Capacity capacity{
      .context = context,
      .sequences = options.sequences,
      .pages = divide_up(context, page_tokens) + options.sequences,
      .adjustments = Service::adjustments_for(options.reply, context) + request_adjustments,
      .caches_prompts = true};
  return place(model.program, registry, options.load.engine, capacity);
}

/// Without -c, the context shrinks until it fits.
Placement place_model(const ServeOptions& options, const Model& model, DeviceRegistry& registry) {
  if (options.context) {
    warn_if_untrained(*options.context, model.trained_context, options.load);
    return place_with(options, model, registry,
                      options.context == 0 ? model.trained_context : *options.context);
  }
  for (int context = std::min(default_server_context, model.trained_context);; context /= 2) {
    try {
      return place_with(options, model, registry, context);
    } catch (const ResourceError&) {
      if (context / 2 < least_default_context) {
        throw;
      }
      log::warning("a context of {} does not fit in memory; trying half of it", context);
    }
  }
}

/// A file that holds a JSON object is a request's body. Any other holds a system prompt, or the
/// start of a raw prompt if the model has no template.
Prompt read_warm_prompt(const std::string& path, const server::ServedModel& model) {
  using server::Object;
  const std::string text = read_prompt(path);
  const server::Array messages{Object{{"role", "system"}, {"content", text}},
                               Object{{"role", "user"}, {"content", ""}}};
  const std::size_t start = text.find_first_not_of(" \t\n");
  const bool is_request = start != std::string::npos && text[start] == '{';
  if (!is_request && model.chat_template.empty()) {
    return MarkedText(text, Origin::markup);
  }
  const std::string body = is_request ? text : Object{{"messages", messages}}.text();
  const server::Call call{model, server::Field::parse(body)};
  return call.body["system"] ? server::anthropic::read_conversation(call)
                             : server::openai::read_chat(call);
}

void warm(const ServeOptions& options, const server::ServedModel& model) {
  if (options.warm_up) {
    model.service.warm_up();
  }
  for (const std::string& path : options.warm_prompt_files) {
    try {
      const Usage usage = model.service.warm_prompt(read_warm_prompt(path, model));
      log::info("the {} tokens of {} are cached", usage.prompt_tokens, path);
    } catch (const ArgumentError& error) {
      throw ArgumentError("--warm-prompt {}: {}", path, error.what());
    }
  }
}

/// A pooling type is what makes a decoder end in its hidden states, and not in logits. So with
/// --pooling the model is built as if its file had one, and the service pools as the flag says.
Model build_served_model(const GgufFile& file, const ServeOptions& options) {
  Metadata metadata = file.metadata();
  if (options.service.pooling) {
    constexpr std::uint32_t any_pooling = 1;
    metadata.set(metadata.get<std::string>("general.architecture") + ".pooling_type", any_pooling);
  }
  return build_model(metadata, file.tensors(), options.load.rope);
}

}  // namespace

LanguageModel::LanguageModel(const std::filesystem::path& path, ServeOptions& options)
    : options_(options), file_(GgufFile::open(path)), model_(build_served_model(file_, options)) {
  if (options.embeddings && !model_.embedding) {
    throw ArgumentError(
        "{} is not an embedding model by its own keys; say how it pools, as with --pooling last, "
        "or leave out --embeddings",
        path.string());
  }
  options.settle_sampling(file_.metadata());
  options.service.model_file = path;
}

const server::ServedModel& LanguageModel::load() {
  const Metadata& metadata = file_.metadata();
  const std::filesystem::path& path = options_.service.model_file;
  auto building = std::async(std::launch::async, [&] { return Tokenizer(metadata); });
  engine_.emplace(model_, place_model(options_, model_, registry_));
  tokenizer_.emplace(building.get());
  const std::optional<ChatTemplate> chat = options_.load_template(metadata, *tokenizer_);
  service_.emplace(*engine_, *tokenizer_, chat, options_.service);
  served_.emplace(server::ServedModel{
      .service = *service_,
      .tokenizer = *tokenizer_,
      .engine = *engine_,
      .name = options_.alias.empty() ? path.filename().string() : options_.alias,
      .path = path.string(),
      .chat_template = chat ? chat->source() : "",
      .defaults = options_.reply,
      .template_arguments = options_.template_arguments});
  warm(options_, *served_);
  log::info("{} is on {}, with a context of {} for up to {} requests at once",
            describe_model(model_, metadata), engine_->placement().describe(model_.program),
            engine_->limits().context, options_.sequences);
  return *served_;
}

}  // namespace kamerton::cli
