#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "hub/progress.h"
#include "hub/role.h"

namespace kamerton::hub {

struct PullOptions {
  std::string model;     ///< `-hf`: "owner/name", "owner/name:Q4_K_M" or an address on the hub.
  std::string file;      ///< `-hff`: a GGUF file in the repository, in place of a file type.
  std::string token;     ///< `-hft`. Empty: HF_TOKEN, or the one that `hf auth login` stored.
  bool offline = false;  ///< `--offline`: uses only the cache, as HF_HUB_OFFLINE=1 does.
  ProgressCallback progress;
  /// Hashes what is cached and replaces what is damaged, and downloads deleted weights to renew an
  /// outdated conversion. That takes too long to do whenever a model starts.
  bool repair = false;
  /// If this is set, and the repository keeps the model's MTP head in a file of its own, that is
  /// fetched too and its path passed here. Failing to fetch it costs a warning.
  std::function<void(const std::filesystem::path&)> take_draft_head;
  /// The same for the model's projector, which is converted if the model is.
  std::function<void(const std::filesystem::path&)> take_projector;
  Role role = Role::model;
};

/// Returns the path of a Hugging Face model's GGUF file (its first shard, if it has several),
/// having downloaded what the cache lacks. A repository with only safetensors weights is converted
/// once for each version of the converter. Several processes may pull one model at the same time.
std::filesystem::path pull_model(const PullOptions& options);

}  // namespace kamerton::hub
