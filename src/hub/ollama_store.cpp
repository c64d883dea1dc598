#include "hub/ollama_store.h"

#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/json_view.h"
#include "hub/download/cached_repository.h"
#include "hub/download/revision.h"
#include "hub/model_summary.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// The default host and namespace go without saying.
std::string ollama_name(const fs::path& store, const fs::path& manifest) {
  std::string name = manifest.parent_path().lexically_relative(store / "manifests");
  for (const std::string_view usual : {"registry.ollama.ai/", "library/"}) {
    if (!name.starts_with(usual)) {
      break;
    }
    name.erase(0, usual.size());
  }
  return name + ":" + manifest.filename().string();
}

std::string layer_digest(const JsonView& layer) {
  constexpr std::string_view prefix = "sha256:";
  const std::string_view text = layer["digest"].text();
  if (!text.starts_with(prefix) || !is_hash(text.substr(prefix.size()), sha256_digits)) {
    layer["digest"].reject("a SHA-256 digest");
  }
  return std::string(text.substr(prefix.size()));
}

/// The path is empty if the manifest names no GGUF file.
LocalModel read_manifest(const fs::path& store, const fs::path& manifest) {
  fs::path weights;
  fs::path projector;
  Modelfile modelfile;
  for (const JsonView& layer : JsonView::read(manifest)["layers"].items()) {
    const std::string_view type = layer["mediaType"].text();
    const fs::path blob = store / "blobs" / ("sha256-" + layer_digest(layer));
    const auto content = [&] { return std::string(as_text(Storage::map(blob)->bytes())); };
    if (type == "application/vnd.ollama.image.model") {
      weights = blob;
      modelfile.digest = layer_digest(layer);
    } else if (type == "application/vnd.ollama.image.projector") {
      projector = blob;
    } else if (type == "application/vnd.ollama.image.system") {
      modelfile.system = content();
    } else if (type == "application/vnd.ollama.image.params") {
      modelfile.parameters = content();
      std::ignore = JsonView::parse(blob, modelfile.parameters).members();
    } else if (type == "application/vnd.ollama.image.adapter") {
      modelfile.adapters.push_back(blob);
    }
  }
  LocalModel model = LocalModel::of_file(ollama_name(store, manifest), Source::ollama, weights);
  model.projector = projector.empty() && summarize_projector(weights).sees ? weights : projector;
  model.modelfile = modelfile;
  return model;
}

}  // namespace

std::vector<LocalModel> list_ollama_store(const fs::path& store) {
  constexpr int parts_of_a_name = 4;
  std::vector<fs::path> paths{store / "manifests"};
  for (int part = 0; part < parts_of_a_name; ++part) {
    for (const fs::path& folder : std::exchange(paths, {})) {
      const std::vector<fs::path> inner = newest_first(folder);
      paths.insert(paths.end(), inner.begin(), inner.end());
    }
  }
  std::vector<LocalModel> models;
  for (const fs::path& manifest : paths) {
    try {
      if (LocalModel model = read_manifest(store, manifest); model.bytes > 0) {
        models.push_back(std::move(model));
      }
    } catch (const Error& error) {
      log::debug("an Ollama model is left out: {}", error.what());
    }
  }
  return models;
}

}  // namespace kamerton::hub
