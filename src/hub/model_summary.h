#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace kamerton::hub {

enum class ModelKind { chat, embedding, reranker, speech };

/// "chat".
std::string_view name_of(ModelKind kind);

/// What a list shows of a model. Whatever its file does not say is empty or 0.
struct ModelSummary {
  ModelKind kind = ModelKind::chat;
  std::string family;     ///< "qwen3".
  std::string size;       ///< "8B".
  std::string file_type;  ///< "Q4_K_M".
  std::int64_t trained_context = 0;
  std::int64_t width = 0;
};

/// Reads only the first few kilobytes of a file. A damaged one gets an empty summary: loading it
/// will say what is wrong.
ModelSummary summarize(const std::filesystem::path& path);

struct ProjectorSummary {
  bool sees = false;
  bool hears = false;
};

/// The same for an `mmproj` file, or a model's that holds a tower. An empty path gets an empty
/// summary too.
ProjectorSummary summarize_projector(const std::filesystem::path& path);

/// llama.cpp's name for a value of `general.file_type`. Empty if there is none.
std::string_view file_type_name(std::int64_t id);

}  // namespace kamerton::hub
