#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

#include "backends/gpu/context.h"

namespace kamerton::gpu {

/// Runs commands in order, as far as their buffers can tell. They only start work, so host memory
/// that they name must last until `finish`.
class Queue {
 public:
  explicit Queue(Context& context) : commands_(context.create_queue()) {}

  /// Allocates nothing, and tells the driver only of the arguments that have changed.
  template <typename... Arguments>
  void launch(const Kernel& kernel, Grid grid, const Arguments&... arguments) {
    static_assert((sizeof(identity_of(arguments)) + ...) <= argument_bytes);
    Position position;
    (set_argument(kernel, position, arguments), ...);
    commands_->launch(kernel.function_, grid);
  }

  /// The next launch writes other parts of the last one's buffers, and so need not wait for it.
  void allow_overlap() { commands_->allow_overlap(); }

  void write(const Buffer& buffer, std::size_t offset, std::span<const std::byte> bytes);
  void read(const Buffer& buffer, std::size_t offset, std::span<std::byte> bytes);
  /// The two parts must not overlap.
  void copy(const Buffer& buffer, std::size_t from, std::size_t to, std::size_t bytes);
  void clear(const Buffer& buffer, std::size_t bytes);
  void flush() { commands_->flush(); }
  void finish() { commands_->finish(); }
  /// Waits as `finish` does, and only logs a failure.
  void drain();

 private:
  struct Position {
    std::uint32_t index = 0;
    std::size_t offset = 0;  ///< In Kernel::arguments_.
  };

  template <typename Value>
  static auto identity_of(const Value& value) {
    if constexpr (std::is_base_of_v<Memory, Value>) {
      return value.serial();
    } else {
      static_assert(alignof(Value) == 4, "kernels take ints, floats and structs of them");
      return value;
    }
  }

  template <typename Value>
  void set_argument(const Kernel& kernel, Position& position, const Value& value) {
    const auto identity = identity_of(value);
    const auto bytes = std::as_bytes(std::span(&identity, 1));
    std::byte* held = kernel.arguments_.data() + position.offset;
    position.offset += bytes.size();
    if (position.offset > kernel.known_bytes_ ||
        std::memcmp(held, bytes.data(), bytes.size()) != 0) {
      if constexpr (std::is_base_of_v<Memory, Value>) {
        void* const memory = value.get();
        commands_->set_argument(kernel.function_, position.index,
                                std::as_bytes(std::span(&memory, 1)));
      } else {
        commands_->set_argument(kernel.function_, position.index, bytes);
      }
      std::memcpy(held, bytes.data(), bytes.size());
      kernel.known_bytes_ = std::max(kernel.known_bytes_, position.offset);
    }
    ++position.index;
  }

  std::unique_ptr<Commands> commands_;
};

}  // namespace kamerton::gpu
