#include <algorithm>
#include <cstdlib>
#include <future>
#include <memory>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/serve/options.h"
#include "cli/text_input.h"
#include "formats/gguf/reader.h"
#include "server/dialects/routes.h"
#include "service/service.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::cli {
namespace {

/// A coding agent's instructions alone can take 20,000 tokens.
constexpr int default_context = 32768;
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
      .adjustments = Service::adjustments_for(options.reply, context) + request_adjustments};
  return place(model.program, registry, options.load.engine, capacity);
}

/// Without -c, the context shrinks until it fits.
Placement place_model(const ServeOptions& options, const Model& model, DeviceRegistry& registry) {
  if (options.context) {
    warn_if_untrained(*options.context, model.trained_context, options.load);
    return place_with(options, model, registry,
                      options.context == 0 ? model.trained_context : *options.context);
  }
  for (int context = std::min(default_context, model.trained_context);; context /= 2) {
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

/// A file that holds a JSON object is a request's body. Any other holds a system prompt.
Prompt read_warm_prompt(const std::string& path, const server::ServedModel& model) {
  using server::Object;
  const std::string text = read_prompt(path);
  if (model.chat_template.empty()) {
    return MarkedText(text, Origin::markup);
  }
  const server::Array messages{Object{{"role", "system"}, {"content", text}},
                               Object{{"role", "user"}, {"content", ""}}};
  const std::size_t start = text.find_first_not_of(" \t\n");
  const bool is_request = start != std::string::npos && text[start] == '{';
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

void check_template_arguments(const std::string& arguments) {
  try {
    server::Field::parse(arguments.empty() ? "{}" : arguments);
  } catch (const ArgumentError&) {
    throw ArgumentError(R"(--chat-template-kwargs must be a JSON object, such as {{"a": 1}})");
  }
}

void serve(ServeOptions& options) {
  check_template_arguments(options.template_arguments);
  const std::filesystem::path path = options.source.resolve();
  const GgufFile file = GgufFile::open(path);
  const Model model = build_model(file.metadata(), file.tensors(), options.load.rope);
  if ((options.embeddings || options.service.pooling) && !model.embedding) {
    throw ArgumentError("{} is not an embedding model; leave out --embeddings and --pooling",
                        path.string());
  }
  options.settle_sampling(file.metadata());
  options.service.model_file = path;
  options.http.access.is_public = server::Router::is_public;

  // Listening comes first, so that a taken port fails at once and /health can say "loading".
  server::Router router(options.routes);
  server::http::Server http(options.http, std::bind_front(&server::Router::handle, &router), [&] {
    if (router.model() == nullptr) {
      std::_Exit(EXIT_SUCCESS);  // Loading cannot be interrupted, and has nothing to save.
    }
    router.model()->service.drain();
  });

  auto building = std::async(std::launch::async, [&] { return Tokenizer(file.metadata()); });
  DeviceRegistry registry;
  Engine engine(model, place_model(options, model, registry));
  const Tokenizer tokenizer = building.get();
  const std::optional<ChatTemplate> chat = options.load_template(file.metadata(), tokenizer);
  Service service(engine, tokenizer, chat, options.service);
  const server::ServedModel served{
      .service = service,
      .tokenizer = tokenizer,
      .engine = engine,
      .name = options.alias.empty() ? path.filename().string() : options.alias,
      .path = path.string(),
      .chat_template = chat ? chat->source() : "",
      .defaults = options.reply,
      .template_arguments = options.template_arguments};
  warm(options, served);

  // The server's threads use all of the above, so they stop first, even if the engine throws.
  const std::unique_ptr<server::http::Server, void (*)(server::http::Server*)> stopper(
      &http, [](server::http::Server* running) { running->stop(); });
  router.open(served);
  log::info("{} is on {}, with a context of {} for up to {} requests at once",
            describe_model(model, file.metadata()), engine.placement().describe(model.program),
            engine.limits().context, options.sequences);
  log::info("listening on {}", http.url());
  service.run();
}

}  // namespace

void serve_command(Arguments arguments) {
  Flags flags("serve",
              "Serves the OpenAI, Anthropic and llama.cpp APIs. Takes llama-server's flags.");
  ServeOptions options;
  options.add_flags(flags);
  std::vector<std::string> words = environment_arguments(flags);
  words.insert(words.end(), arguments.begin(), arguments.end());
  if (!flags.parse(words)) {
    return;
  }
  if (options.load.list_devices) {
    devices_command({});
  } else {
    serve(options);
  }
}

}  // namespace kamerton::cli
