// The JSON body of each route, from the router through the service to a fake device and back.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <ranges>
#include <sstream>

#include "engine/fake_device.h"
#include "fuzz/target.h"
#include "models/tiny_model.h"
#include "server/router.h"
#include "service/service.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::fuzz {
namespace {

namespace http = server::http;
using test::TinyModel;

struct Route {
  std::string_view path;
  std::string_view body;
};

constexpr std::array routes{
    Route{"/v1/chat/completions",
          R"({"messages":[{"role":"system","content":[{"type":"text","text":"a"}]},)"
          R"({"role":"assistant","reasoning_content":"b","tool_calls":[{"id":"1","function":)"
          R"({"name":"f","arguments":"{}"}}]},{"role":"tool","tool_call_id":"1","content":"c"}],)"
          R"("tools":[{"type":"function","function":{"name":"f","parameters":{"type":"object"}}}],)"
          R"("tool_choice":"required","parallel_tool_calls":false,"reasoning_effort":"low",)"
          R"("stream":true,"stream_options":{"include_usage":true}})"},
    Route{"/v1/chat/completions",
          R"({"messages":[{"role":"user","content":"é"}],"n":2,"seed":-1,"max_tokens":9,)"
          R"("logprobs":true,"top_logprobs":1,"logit_bias":{"65":-2,"a":false},"stop":["x"],)"
          R"("response_format":{"type":"json_schema","json_schema":{"schema":{"type":"object"}}},)"
          R"("chat_template_kwargs":{"a":[1]},"reasoning_format":"none","reasoning_budget":1})"},
    Route{"/v1/completions",
          R"({"prompt":["a",[1,"b"]],"echo":true,"logprobs":1,"best_of":1,"temperature":0.5,)"
          R"("top_k":4,"top_p":0.9,"min_p":0.1,"presence_penalty":1,"frequency_penalty":-1,)"
          R"("repeat_penalty":1.1,"repeat_last_n":8,"max_tokens":4,"stream":true})"},
    Route{
        "/v1/responses",
        R"({"instructions":"a","input":[{"role":"user","content":[{"type":"input_text","text":"b"}]},)"
        R"({"type":"function_call","call_id":"1","name":"f","arguments":"{}"},)"
        R"({"type":"function_call_output","call_id":"1","output":"c"}],)"
        R"("tools":[{"type":"function","name":"f"}],"reasoning":{"effort":"none"},)"
        R"("text":{"format":{"type":"text"}},"max_output_tokens":60,"stream":true})"},
    Route{
        "/v1/messages",
        R"({"system":"a","max_tokens":60,"messages":[{"role":"assistant","content":[)"
        R"({"type":"thinking","thinking":"b"},{"type":"tool_use","id":"1","name":"f","input":{}}]},)"
        R"({"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"c",)"
        R"("is_error":true}]}],"tools":[{"name":"f","input_schema":{"type":"object"}}],)"
        R"("tool_choice":{"type":"tool","name":"f"},"stop_sequences":["x"],)"
        R"("thinking":{"type":"enabled","budget_tokens":4},"stream":false})"},
    Route{"/v1/messages/count_tokens", R"({"messages":[{"role":"user","content":"a"}]})"},
    Route{
        "/completion",
        R"({"prompt":[1,"a"],"n_predict":8,"n_probs":2,"grammar":"root ::= [a-z]+","ignore_eos":false,)"
        R"("logit_bias":[[65,1.5]],"post_sampling_probs":true,"cache_salt":"a",)"
        R"("return_tokens":true,"cache_prompt":false,"t_max_predict_ms":0})"},
    Route{"/completion",
          R"({"prompt":"abab","n_predict":8,"samplers":"xtyesdpmka","top_k":0,"typical_p":0.9,)"
          R"("xtc_probability":0.5,"xtc_threshold":0.1,"top_n_sigma":2,"min_keep":2,"mirostat":0,)"
          R"("dynatemp_range":1,"dry_multiplier":1,"dry_base":2,"dry_allowed_length":1,)"
          R"("dry_sequence_breakers":["ba"],"adaptive_target":0.5,"adaptive_decay":0.5})"},
    Route{"/embedding", R"({"content":"a","embd_normalize":1})"},
    Route{"/v1/rerank",
          R"({"query":"a","documents":["b",{"text":"c"}],"top_n":1,"return_documents":true})"},
    Route{"/infill",
          R"({"input_prefix":"a","input_suffix":"b","prompt":"c","n_predict":4,"stream":true,)"
          R"("input_extra":[{"filename":"d","text":"e"}]})"},
    Route{"/v1/embeddings", R"({"input":["a",[1,2]],"dimensions":8,"encoding_format":"base64"})"},
    Route{
        "/tokenize",
        R"({"content":"é<|im_end|>","add_special":true,"parse_special":false,"with_pieces":true})"},
    Route{"/detokenize", R"({"tokens":[195,256,65]})"},
    Route{"/apply-template",
          R"({"messages":[{"role":"assistant","content":"a"}],"continue_final_message":true})"},
    Route{
        "/api/chat",
        R"({"model":"a","messages":[{"role":"assistant","thinking":"b","tool_calls":[{"function":)"
        R"({"name":"f","arguments":{}}}]},{"role":"tool","tool_name":"f","content":"c"}],)"
        R"("tools":[{"function":{"name":"f"}}],"think":"low","keep_alive":"1h2.5m",)"
        R"("logprobs":true,"options":{"num_predict":9,"stop":["x"],"seed":1}})"},
    Route{"/api/generate", R"({"prompt":"a","system":"b","format":"json","think":false,)"
                           R"("stream":false,"keep_alive":-1,"options":{"num_predict":9}})"},
    Route{"/api/embed", R"({"input":["a","b"],"truncate":true,"dimensions":2})"}};

constexpr std::string_view chat_template =
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}={% endif %}";

/// After the template's "=", the model says this as far as a grammar lets it, and then tries to
/// end.
Token predict(std::span<const Token> history, const Selection& selection) {
  constexpr std::string_view script = R"(é<tool_call>{"name": "f", "arguments": {}}</tool_call>)";
  const auto allowed = [&](Token token) {
    return selection.allowed.empty() || (selection.allowed[token / 32] >> (token % 32) & 1U) != 0;
  };
  const auto newest_first = std::views::reverse(history);
  const std::size_t said = std::ranges::find(newest_first, '=') - newest_first.begin();
  const Token next =
      said < script.size() ? static_cast<unsigned char>(script[said]) : Token{TinyModel::end};
  for (const Token token : std::initializer_list<Token>{next, TinyModel::end, '}', '"', ']'}) {
    if (allowed(token)) {
      return token;
    }
  }
  Token token = TinyModel::vocabulary;
  while (token > 0 && !allowed(token)) {
    --token;
  }
  return token;
}

struct LoadedModel {
  explicit LoadedModel(TinyModel tiny)
      : file(with_infill(std::move(tiny))), model(file.build()), tokenizer(file.metadata) {}

  /// Adds the tokens that /infill needs.
  static TinyModel with_infill(TinyModel tiny) {
    auto tokens = tiny.metadata.get_array<std::string>("tokenizer.ggml.tokens");
    auto kinds = tiny.metadata.get_array<std::int32_t>("tokenizer.ggml.token_type");
    tokens.insert(tokens.end(), {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"});
    kinds.resize(tokens.size(), static_cast<int>(TokenKind::control));
    tiny.metadata.set_array("tokenizer.ggml.tokens", tokens);
    tiny.metadata.set_array("tokenizer.ggml.token_type", kinds);
    tiny.metadata.set_array("tokenizer.ggml.scores", std::vector<float>(tokens.size()));
    tiny.set_tensor("token_embd.weight", {TinyModel::width, std::ssize(tokens)});
    return tiny;
  }

  TinyModel file;
  Model model;
  Tokenizer tokenizer;
  ChatTemplate chat{chat_template, "template", tokenizer};
};

TinyModel tiny_reranker() {
  TinyModel tiny("bert");
  tiny.metadata.set<std::int32_t>("tokenizer.ggml.bos_token_id", TinyModel::end);
  tiny.set_tensor("token_types.weight", {TinyModel::width, 2});
  tiny.set_tensor("cls.weight", {TinyModel::width, TinyModel::width});
  tiny.set_tensor("cls.output.weight", {TinyModel::width, 1});
  return tiny;
}

const LoadedModel& model_for(std::string_view path) {
  static const LoadedModel generator(TinyModel("llama"));
  static const LoadedModel embedder(TinyModel("bert"));
  static const LoadedModel reranker(tiny_reranker());
  if (path.ends_with("rerank")) {
    return reranker;
  }
  return path.find("embed") != std::string_view::npos ? embedder : generator;
}

class AlwaysLoaded : public server::HostedModel {
 public:
  explicit AlwaysLoaded(const server::ServedModel& model) : model_(model) {}

  Footprint shortfall(const Footprint& /*reclaimable*/) override { return {}; }
  server::Served load(const Loading& /*loading*/) override { return {.language = &model_}; }
  void unload(bool /*keeps_prompts*/) override {}
  [[nodiscard]] Footprint footprint() const override { return {}; }

 private:
  const server::ServedModel& model_;
};

/// A client that checks what it is sent.
class Client : public http::Exchange {
 public:
  void respond(http::Response response) override {
    require(!status_ && !streaming_, "a request has one answer");
    require(is_json(response.body), "an answer is JSON", response.body);
    require(response.status == http::Status::ok || response.status == http::Status::bad_request,
            "a client's mistake gets a 400", response.body);
    require(std::ranges::all_of(http::fit_for_log(response.complaint),
                                [](char letter) { return letter >= ' ' && letter <= '~'; }),
            "the log gets printable text");
    status_ = response.status;
  }

  void stream(std::string events) override {
    constexpr std::string_view data = "data: ";
    streaming_ = true;
    std::istringstream lines(events);
    for (std::string line; std::getline(lines, line);) {
      require(line.empty() || line.starts_with("event: ") || line == "data: [DONE]" ||
                  is_json(line) || (line.starts_with(data) && is_json(line.substr(data.size()))),
              "an event is JSON", line);
    }
  }

  void end_stream() override { status_ = http::Status::ok; }
  void stream_bytes(std::string /*type*/, std::string /*bytes*/) override {}
  void break_off() override { status_ = http::Status::internal_error; }
  void defer(std::function<void()> task) override { tasks_.push_back(std::move(task)); }
  void offload(std::function<void()> task) override { defer(std::move(task)); }
  void on_abandon(std::function<void()> task) override { leave_ = std::move(task); }

  /// Runs the service until the request is over, and leaves if that takes long.
  std::optional<http::Status> wait(Service& service) {
    constexpr int patience = 100;
    for (int step = 0; !tasks_.empty() || !service.idle(); ++step) {
      for (; !tasks_.empty(); tasks_.pop_front()) {
        tasks_.front()();
      }
      if (step == patience && leave_) {
        leave_();
      }
      if (!service.idle()) {
        service.step();
      }
    }
    leave_ = nullptr;  // It keeps this client alive.
    return status_;
  }

 private:
  std::optional<http::Status> status_;
  bool streaming_ = false;
  std::deque<std::function<void()>> tasks_;
  std::function<void()> leave_;
};

bool check_request(std::string_view input) {
  const std::string_view path = routes[take_choice(input, routes.size())].path;
  const LoadedModel& loaded = model_for(path);

  test::FakeDevice device;
  device.predict = predict;
  device.receive = [](ActivationId /*activation*/) {};
  Engine engine(loaded.model, place(loaded.model.program, device, {}, {.step_rows = 128},
                                    {.context = 256, .sequences = 2, .adjustments = 300}));
  Service service(engine, loaded.tokenizer, loaded.chat);
  const server::ServedModel model{service, loaded.tokenizer, engine, "tiny"};
  server::ModelPool models({{.host = [&] { return std::make_unique<AlwaysLoaded>(model); }}}, {});
  models.start();
  server::Router router({});
  router.open(models);

  const auto client = std::make_shared<Client>();
  router.handle({.method = "POST", .path = std::string(path), .body = std::string(input)}, client);
  const std::optional<http::Status> status = client->wait(service);
  require(status.has_value(), "a request is answered");
  const ServiceCounters counters = service.counters();
  require(counters.free_pages + counters.cached_pages == counters.pages, "no page is lost");
  require(!testing::Test::HasFailure(), "the device is given sound batches");
  return status == http::Status::ok;
}

Inputs request_seeds() {
  Inputs seeds;
  for (std::size_t index = 0; index < routes.size(); ++index) {
    seeds.push_back(with_choice(index, routes[index].body));
  }
  return seeds;
}

}  // namespace

const Target request_target{"request", check_request, request_seeds};

}  // namespace kamerton::fuzz
