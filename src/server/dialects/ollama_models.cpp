#include <openssl/sha.h>

#include <fmt/ranges.h>

#include <array>

#include "engine/engine.h"
#include "formats/gguf/reader.h"
#include "server/dialects/ollama_call.h"
#include "server/dialects/routes.h"

namespace kamerton::server::ollama {
namespace {

/// The release of Ollama whose API this follows. Clients compare it with the least that they need.
constexpr std::string_view api_version = "0.33.0";
/// What Ollama shows for a model that stays loaded.
constexpr std::chrono::years for_ever{290};

/// Clients only compare digests, and hashing every file would take minutes.
std::string digest_of(const hub::LocalModel& model) {
  if (!model.modelfile.digest.empty()) {
    return model.modelfile.digest;
  }
  const std::string text =
      fmt::format("{} {} {}", model.path.string(), model.bytes, model.modified);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

Object describe_details(const hub::ModelSummary& summary) {
  return {{"parent_model", ""},
          {"format", "gguf"},
          {"family", summary.family},
          {"families", Array().add(summary.family)},
          {"parameter_size", summary.size},
          {"quantization_level", summary.file_type},
          {"context_length", summary.trained_context},
          {"embedding_length", summary.width}};
}

Object describe_offer(const Offer& offer, std::uint64_t bytes) {
  return {{"name", offer.model.name},
          {"model", offer.model.name},
          {"size", bytes},
          {"digest", digest_of(offer.model)},
          {"details", describe_details(offer.summary)}};
}

/// Lists are null, as in Ollama's short form.
Json describe_value(const Metadata& metadata, const MetadataEntry& entry) {
  if (entry.is_array) {
    return {};
  }
  switch (entry.type) {
    case ValueType::string:
      return metadata.get<std::string_view>(entry.key);
    case ValueType::boolean:
      return metadata.get<bool>(entry.key);
    case ValueType::float32:
      return metadata.get<float>(entry.key);
    case ValueType::float64:
      return metadata.get<double>(entry.key);
    case ValueType::uint64:
      return metadata.get<std::uint64_t>(entry.key);
    default:
      return metadata.get<std::int64_t>(entry.key);
  }
}

Array list_capabilities(const ModelStatus& status, const Metadata& metadata,
                        std::string_view source) {
  const Offer& offer = *status.offer;
  if (offer.summary.kind == hub::ModelKind::embedding) {
    return Array().add("embedding");
  }
  if (offer.summary.kind == hub::ModelKind::reranker) {
    return {};  // Ollama's API has no route for it.
  }
  Array capabilities;
  capabilities.add("completion");
  if (takes(status, MediaKind::image)) {
    capabilities.add("vision");
  }
  // A template that knows no tools is given them as plain text.
  if (!source.empty()) {
    capabilities.add("tools");
  }
  if (source.find("think") != std::string_view::npos) {
    capabilities.add("thinking");
  }
  if (metadata.contains("tokenizer.ggml.fim_pre_token_id") ||
      metadata.contains("tokenizer.ggml.prefix_token_id")) {
    capabilities.add("insert");
  }
  return capabilities;
}

/// As in a Modelfile: a name and a value on each line.
std::string describe_parameters(const std::string& parameters) {
  std::string text;
  for (const auto& [name, value] :
       Field::parse_own(parameters.empty() ? "{}" : parameters).members()) {
    for (const Field& item : value.is_list() ? value.items() : std::vector{value}) {
      text += fmt::format("{}{} {}", text.empty() ? "" : "\n", name, item.dump());
    }
  }
  return text;
}

}  // namespace

void version(const RawCall& call) {
  call.respond(Object{{"version", api_version}});
}

void tags(const RawCall& call) {
  call.models.refresh();
  Array list;
  for (const ModelStatus& status : call.models.list()) {
    if (const Offer& offer = *status.offer; !offer.is_speech()) {
      list.add(describe_offer(offer, offer.model.bytes)
                   .add("modified_at", timestamp(offer.model.modified)));
    }
  }
  call.respond(Object{{"models", list}});
}

void ps(const RawCall& call) {
  Array list;
  for (const ModelStatus& status : call.models.list()) {
    if (!status.served || status.served->language == nullptr) {
      continue;
    }
    std::uint64_t bytes = 0;
    std::uint64_t gpu_bytes = 0;
    for (const auto& [device, held] : status.footprint) {
      bytes += held;
      gpu_bytes += device == host_memory ? 0 : held;
    }
    const auto left = std::chrono::ceil<std::chrono::seconds>(status.time_left.value_or(for_ever));
    list.add(describe_offer(*status.offer, bytes)
                 .add("size_vram", gpu_bytes)
                 .add("expires_at", timestamp(unix_time() + left.count()))
                 .add("context_length", status.served->language->engine.limits().context));
  }
  call.respond(Object{{"models", list}});
}

void show(const RawCall& call) {
  const ModelStatus status = call.models.status(read_model_name(call.json()), Need::language);
  const Offer& offer = *status.offer;
  const ServedModel* loaded = status.served ? status.served->language : nullptr;
  if (loaded == nullptr && offer.model.path.empty()) {
    throw ArgumentError("{} is not downloaded; run `kamerton pull` for it", offer.model.name);
  }
  const Metadata metadata =
      GgufFile::read_metadata(loaded != nullptr ? loaded->path : offer.model.path.string());
  constexpr std::string_view template_key = "tokenizer.chat_template";
  const std::string source =
      loaded != nullptr ? loaded->chat_template : metadata.get<std::string>(template_key, "");
  Object keys;
  for (const MetadataEntry& entry : metadata.entries()) {
    if (!entry.key.starts_with(template_key)) {
      keys.add(entry.key, describe_value(metadata, entry));
    }
  }
  call.respond(Object{{"template", source},
                      {"system", offer.model.modelfile.system},
                      {"parameters", describe_parameters(offer.model.modelfile.parameters)},
                      {"details", describe_details(offer.summary)},
                      {"model_info", keys},
                      {"capabilities", list_capabilities(status, metadata, source)},
                      {"modified_at", timestamp(offer.model.modified)}});
}

}  // namespace kamerton::server::ollama
