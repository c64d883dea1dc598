#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/error.h"

namespace kamerton::jinja {

/// What went wrong in a template. Template adds the name and the line.
class Fault : public Error {
  using Error::Error;
};

/// Of brackets and blocks in a template, and of lists and dicts in a value.
inline constexpr int most_nesting = 100;

/// The time and memory that one rendering may take, since templates come with downloaded files.
/// While a Budget lives, every value made on its thread is charged to it, and must not outlive it.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  /// A step is about one operation on a value. Throws Fault.
  static void spend(std::uint64_t steps);
  /// For copying or searching text.
  static void spend_on_bytes(std::size_t bytes) { spend(1 + bytes / 32); }

 private:
  friend class Allocation;

  std::uint64_t steps_ = 0;
  std::size_t bytes_ = 0;
};

/// Memory that counts against the thread's Budget, if it has one, until this is destroyed.
class Allocation {
 public:
  Allocation();
  Allocation(Allocation&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  Allocation& operator=(Allocation&&) = delete;
  ~Allocation();

  /// Throws Fault.
  void grow(std::size_t bytes);

 private:
  Budget* budget_;
  std::size_t bytes_ = 0;
};

/// Counts one level of recursion for as long as it lives.
class Descent {
 public:
  Descent(int& depth, int limit) : depth_(&depth) {
    if (depth >= limit) {
      throw Fault("the template nests more than {} levels deep", limit);
    }
    ++depth;
  }
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() { --*depth_; }

 private:
  int* depth_;
};

}  // namespace kamerton::jinja
