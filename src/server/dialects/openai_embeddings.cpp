#include <openssl/evp.h>

#include <bit>

#include "server/dialects/routes.h"
#include "server/reading.h"
#include "server/reply.h"

namespace kamerton::server::openai {
namespace {

constexpr std::size_t max_inputs = 2048;

std::string to_base64(std::span<const float> values) {
  static_assert(std::endian::native == std::endian::little);
  std::string text((values.size_bytes() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(values.data()),
                  static_cast<int>(values.size_bytes()));
  return text;
}

class EmbeddingWriter final : public Writer {
 public:
  EmbeddingWriter(const ServedModel& model, bool base64) : model_(model), base64_(base64) {}

  Json whole(Replies replies) override {
    Array data;
    int index = 0;
    for (const std::vector<float>& values : replies.front().embeddings) {
      data.add(Object{{"object", "embedding"},
                      {"index", index++},
                      {"embedding", base64_ ? Json(to_base64(values)) : Array::of(values)}});
    }
    const int tokens = replies.front().usage.prompt_tokens;
    return Object{{"object", "list"},
                  {"model", model_.name},
                  {"data", data},
                  {"usage", Object{{"prompt_tokens", tokens}, {"total_tokens", tokens}}}};
  }

 private:
  const ServedModel& model_;
  bool base64_;
};

}  // namespace

void embeddings(const Call& call) {
  const Field& body = call.body;
  if (body["stream"].boolean_or(false)) {
    body["stream"].reject("does not apply to embeddings");
  }
  EmbeddingInputs inputs;
  for (Prompt& prompt : read_prompts(call, body["input"])) {
    if (const auto* text = std::get_if<MarkedText>(&prompt)) {
      inputs.inputs.emplace_back(MarkedText(text->text(), Origin::user));
    } else {
      inputs.inputs.emplace_back(std::get<std::vector<Token>>(std::move(prompt)));
    }
  }
  if (inputs.inputs.size() > max_inputs) {
    body["input"].reject(fmt::format("may hold {} texts; split it", max_inputs));
  }
  if (const Field dimensions = body["dimensions"]) {
    inputs.dimensions = dimensions.count(1);
  }
  const Field format = body["encoding_format"];
  const bool base64 = format && format.word({"float", "base64"}) == "base64";
  const Request request{.prompt = std::move(inputs)};
  answer(call, {&request, 1}, std::make_unique<EmbeddingWriter>(call.model, base64));
}

}  // namespace kamerton::server::openai
