#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "base/storage.h"

namespace kamerton::speech {

/// Bytes that come in order, perhaps as they are recorded.
class Pipe {
 public:
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  /// Waits for at least one byte, and returns how many it wrote. That is 0 only at the end.
  virtual std::size_t read(std::span<char> bytes) = 0;
  /// From any thread. From now on, a `read` that would wait throws instead.
  virtual void interrupt() = 0;
};

/// Whether a recording that starts so is decoded as a pipe brings it, and not only once it is
/// whole.
bool can_arrive_live(std::string_view start);
/// Whether such a recording's header gives its length, which a recorder cannot know yet.
bool is_finished_recording(std::string_view start);

/// A recording's encoded bytes, in a file, a pipe or a storage. Of a pipe, at least the last
/// mebibyte that was read can be read again. Throws FileError.
class AudioInput {
 public:
  /// The path "-" is stdin.
  static AudioInput open(const std::string& path);
  /// `bytes` lie in `storage`, and are not copied. `name` is what messages call them.
  static AudioInput within(std::shared_ptr<const Storage> storage, std::string_view bytes,
                           std::string name);
  /// What the pipe throws passes through.
  static AudioInput piped(std::shared_ptr<Pipe> pipe, std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Unknown for a pipe.
  [[nodiscard]] std::optional<std::uint64_t> size() const { return size_; }
  /// Null for any other input.
  [[nodiscard]] const std::shared_ptr<Pipe>& pipe() const { return pipe_; }

  /// Waits for at least one byte, and returns how many it wrote. That is 0 only past the end.
  std::size_t read(std::uint64_t offset, std::span<char> bytes);
  /// `count` bytes, or as many as there are.
  std::string peek(std::uint64_t offset, std::size_t count);
  /// Moves a pipe whose start can still be read into a nameless file in the temporary folder, for a
  /// demuxer that seeks. Does nothing to other inputs.
  void spool();

 private:
  AudioInput(std::string name, Descriptor file, std::optional<std::uint64_t> size);

  /// Adds to `recent_`. False at the pipe's end.
  bool pull();

  std::string name_;
  Descriptor file_;
  std::shared_ptr<Pipe> pipe_;
  std::optional<std::uint64_t> size_;
  std::shared_ptr<const Storage> storage_;
  std::string_view stored_;
  std::string recent_;  ///< A pipe's bytes, from `recent_offset_` on.
  std::uint64_t recent_offset_ = 0;
};

}  // namespace kamerton::speech
