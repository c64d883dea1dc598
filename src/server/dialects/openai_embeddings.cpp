#include <algorithm>
#include <bit>
#include <cmath>

#include "server/base64.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "server/reply.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::server {
namespace {

constexpr std::size_t max_inputs = 2048;

std::string floats_in_base64(std::span<const float> values) {
  static_assert(std::endian::native == std::endian::little);
  return to_base64({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

/// Some clients tokenize their texts for OpenAI's models, whatever model they talk to. Such ids
/// would embed as nonsense. They show by lacking the tokens that this model puts around a text.
void refuse_foreign_ids(const Field& input, const Tokenizer& tokenizer) {
  const std::vector<Field> ids = input.is_list() ? input.items() : std::vector<Field>();
  if (std::ranges::none_of(ids, &Field::is_number)) {
    return;
  }
  const auto refuse = [&](const std::string& sign) {
    input.reject(fmt::format(
        "{}, so its ids seem to be another tokenizer's; send text instead, which LangChain's "
        "OpenAIEmbeddings does with check_embedding_ctx_length=False",
        sign));
  };
  if (std::ranges::any_of(ids, [&](const Field& id) {
        return id.is_number() && id.integer(0) >= tokenizer.size();
      })) {
    refuse(fmt::format("has a token outside the model's vocabulary of {}", tokenizer.size()));
  }
  const auto is = [](const Field& id, Token token) {
    return id.is_number() && id.integer(0) == token;
  };
  const std::vector<Token> frame = tokenizer.encode({}, Framing::document);
  const std::size_t opening = tokenizer.adds_bos() ? 1 : 0;
  // Text at the start of a list is given its opening token.
  if (opening > 0 && !ids.front().is_text() && !is(ids.front(), frame.front())) {
    refuse(fmt::format("does not start with token {}, as this model's texts do", frame.front()));
  }
  if (frame.size() > opening && !is(ids.back(), frame.back())) {
    refuse(fmt::format("does not end with token {}, as this model's texts do", frame.back()));
  }
}

EmbeddingInputs read_inputs(const Call& call, const Field& input) {
  refuse_foreign_ids(input, call.model.tokenizer);
  if (input.is_list()) {
    for (const Field& item : input.items()) {
      refuse_foreign_ids(item, call.model.tokenizer);
    }
  }
  std::vector<Prompt> prompts = read_prompts(call, input);
  if (prompts.size() > max_inputs) {
    input.reject(fmt::format("may hold {} texts; split it", max_inputs));
  }
  EmbeddingInputs inputs{.truncate = call.body["truncate"].boolean_or(false)};
  for (Prompt& prompt : prompts) {
    if (auto* text = std::get_if<MarkedText>(&prompt)) {
      inputs.inputs.emplace_back(std::move(*text));
    } else if (auto* tokens = std::get_if<std::vector<Token>>(&prompt)) {
      inputs.inputs.emplace_back(std::move(*tokens));
    } else {
      input.reject("has `multimodal_data`, but only text is embedded");
    }
  }
  return inputs;
}

/// llama.cpp's `embd_normalize`: the p of a p-norm, or one of these.
enum Norm { unscaled = -1, fits_int16 = 0, euclidean = 2 };

std::vector<float> scaled_to(int norm, std::vector<float> values) {
  if (norm == unscaled || norm == euclidean) {
    return values;  // The service has seen to it.
  }
  constexpr double int16_range = 32760;
  double largest = 0;
  for (const float value : values) {
    largest = std::max<double>(largest, std::abs(value));
  }
  if (largest == 0) {
    return values;
  }
  double sum = 0;
  for (const float value : values) {
    sum += std::pow(std::abs(value) / largest, norm);
  }
  const double size = largest * (norm == fits_int16 ? 1 / int16_range : std::pow(sum, 1.0 / norm));
  for (float& value : values) {
    value = static_cast<float>(value / size);
  }
  return values;
}

class EmbeddingWriter final : public Writer {
 public:
  struct Format {
    bool bare_list = false;  ///< llama.cpp's own, in which each text has a list of one vector.
    bool base64 = false;
    int norm = euclidean;
  };

  EmbeddingWriter(const ServedModel& model, Format format) : model_(model), format_(format) {}

  Json whole(Replies replies) override {
    Array data;
    int index = 0;
    for (const std::vector<float>& embedding : replies.front().embeddings) {
      const std::vector<float> values = scaled_to(format_.norm, embedding);
      const Json vector = format_.base64 ? Json(floats_in_base64(values)) : Array::of(values);
      Object entry{{"index", index++}};
      data.add(format_.bare_list ? entry.add("embedding", Array().add(vector))
                                 : entry.add("object", "embedding").add("embedding", vector));
    }
    if (format_.bare_list) {
      return data;
    }
    const int tokens = replies.front().usage.prompt_tokens;
    return Object{{"object", "list"},
                  {"model", model_.name},
                  {"data", data},
                  {"usage", Object{{"prompt_tokens", tokens}, {"total_tokens", tokens}}}};
  }

 private:
  const ServedModel& model_;
  Format format_;
};

void embed(const Call& call, const Field& input, bool bare_list) {
  const Field& body = call.body;
  if (body["stream"].boolean_or(false)) {
    body["stream"].reject("does not apply to embeddings");
  }
  EmbeddingInputs inputs = read_inputs(call, input);
  if (const Field dimensions = body["dimensions"]) {
    inputs.dimensions = dimensions.count(1);
  }
  EmbeddingWriter::Format format{.bare_list = bare_list};
  if (const Field encoding = body["encoding_format"]) {
    format.base64 = encoding.word({"float", "base64"}) == "base64";
  }
  const Field norm = body["embd_normalize"];
  format.norm = norm ? norm.count(unscaled) : call.model.routes.embedding_norm;
  inputs.normalize = format.norm == euclidean;
  const Request request{std::move(inputs), {.adapters = read_adapters(call.body["lora"])}};
  answer(call, {&request, 1}, std::make_unique<EmbeddingWriter>(call.model, format));
}

}  // namespace

void openai::embeddings(const Call& call) {
  embed(call, call.body["input"], /*bare_list=*/false);
}

void llama::embeddings(const Call& call) {
  embed(call, call.body.first_of({"content", "input"}), /*bare_list=*/true);
}

}  // namespace kamerton::server
