#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace kamerton::speech {

/// A recording's encoded bytes, in a file, a pipe or memory. A pipe keeps its first mebibyte, so
/// that a header can be read twice; the rest of it can be read once, in order. Throws FileError.
class AudioInput {
 public:
  /// The path "-" is stdin.
  static AudioInput open(const std::string& path);
  /// `name` is what messages call it. Throws ResourceError if there is no room for the copy.
  static AudioInput copy_of(std::string_view bytes, std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Unknown for a pipe.
  [[nodiscard]] std::optional<std::uint64_t> size() const { return size_; }
  [[nodiscard]] const Descriptor& descriptor() const { return file_; }

  /// Fills `bytes` as far as the input reaches, and returns how many that is.
  std::size_t read(std::uint64_t offset, std::span<char> bytes);
  /// Up to `count` bytes, none of them beyond what a pipe keeps.
  std::string peek(std::uint64_t offset, std::size_t count);
  /// Moves a pipe that has only been peeked at into a nameless file in the temporary folder, for a
  /// decoder that must seek. Does nothing to a file.
  void spool();

 private:
  AudioInput(std::string name, Descriptor file, std::optional<std::uint64_t> size);

  std::size_t read_some(std::uint64_t offset, std::span<char> bytes);
  std::size_t read_next(std::span<char> bytes);

  std::string name_;
  Descriptor file_;
  std::optional<std::uint64_t> size_;
  std::string kept_;
  std::uint64_t consumed_ = 0;
};

/// A nameless file in memory. Throws ResourceError.
Descriptor create_memory_file();

/// Waits for some bytes of a pipe. Returns 0 at its end. Throws FileError, naming `source`.
std::size_t read_pipe(const Descriptor& pipe, std::span<char> bytes, std::string_view source);

}  // namespace kamerton::speech
