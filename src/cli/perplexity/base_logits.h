#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "base/atomic_file.h"
#include "base/storage.h"
#include "base/token.h"

/// llama-perplexity's --kl-divergence-base file. It holds "_logits_"; the context, the vocabulary's
/// size and the chunk count, as 32-bit integers; every chunk's tokens; then a row for each scored
/// token. A row is a float step and a float floor, then for each token a 16-bit count of steps from
/// the floor up to its log-probability, padded to four bytes.
namespace kamerton::cli {

/// A text cut into chunks that are evaluated apart. The second half of each is scored.
struct ChunkedText {
  int context = 0;
  std::vector<Token> tokens;  ///< Whole chunks.

  [[nodiscard]] int chunks() const { return static_cast<int>(tokens.size()) / context; }
  [[nodiscard]] int scored_per_chunk() const { return context - 1 - context / 2; }
};

class BaseLogitsWriter {
 public:
  BaseLogitsWriter(const std::filesystem::path& path, const ChunkedText& text, int vocabulary);

  void write_row(std::span<const float> log_probabilities);
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  std::vector<std::uint16_t> row_;
};

class BaseLogitsReader {
 public:
  /// Throws FileError for a damaged file, or one made with a vocabulary of another size.
  BaseLogitsReader(const std::filesystem::path& path, int vocabulary);

  [[nodiscard]] const ChunkedText& text() const { return text_; }
  /// The next row's log-probabilities, valid until the next call.
  std::span<const float> read_row();

 private:
  void read(std::span<std::byte> into);

  std::shared_ptr<const Storage> storage_;
  std::span<const std::byte> unread_;
  ChunkedText text_;
  std::vector<std::uint16_t> row_;
  std::vector<float> log_probabilities_;
};

}  // namespace kamerton::cli
