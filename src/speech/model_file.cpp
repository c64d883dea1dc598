#include "speech/model_file.h"

#include <utility>

#include "base/error.h"
#include "formats/gguf/reader.h"
#include "formats/whisper_bin.h"
#include "speech/transcriber.h"

namespace kamerton::speech {
namespace {

ModelFile build(const Metadata& metadata, std::span<const Tensor> tensors) {
  WhisperModel model = build_whisper(metadata, tensors);
  const int vocabulary = model.vocabulary;
  return {std::move(model), Lexicon(metadata, vocabulary),
          metadata.get<std::int32_t>("general.file_type", 0)};
}

}  // namespace

ModelFile ModelFile::open(const std::filesystem::path& path) {
  if (WhisperBin::recognizes(path)) {
    const WhisperBin file = WhisperBin::open(path);
    return build(file.metadata, file.tensors.all());
  }
  const GgufFile file = GgufFile::open(path);
  return build(file.metadata(), file.tensors());
}

bool is_speech_model(const std::filesystem::path& path) {
  try {
    return WhisperBin::recognizes(path) ||
           GgufFile::read_metadata(path).get<std::string_view>("general.architecture") == "whisper";
  } catch (const Error&) {
    return false;
  }
}

}  // namespace kamerton::speech
