#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

// Errors cross the boundary between the core and its back-end modules.
#pragma GCC visibility push(default)

namespace kamerton {

/// Base of everything Kamerton throws. A message is one line for the user: it names the file, the
/// key or field, the value and the remedy.
class Error : public std::runtime_error {
 public:
  template <typename... Arguments>
  explicit Error(fmt::format_string<Arguments...> format, Arguments&&... arguments)
      : std::runtime_error(fmt::format(format, std::forward<Arguments>(arguments)...)) {}
};

/// A flag, setting or request that the caller must change.
class ArgumentError : public Error {
  using Error::Error;
};

/// A file that is missing, unreadable, unwritable, truncated or corrupt.
class FileError : public Error {
  using Error::Error;
};

/// Valid input that asks for something Kamerton does not implement.
class UnsupportedError : public Error {
  using Error::Error;
};

/// Too little memory or disk.
class ResourceError : public Error {
  using Error::Error;
};

/// A device or its driver is absent or failed.
class DeviceError : public Error {
  using Error::Error;
};

/// A download failed.
class NetworkError : public Error {
  using Error::Error;
};

/// A broken invariant: a bug in Kamerton, never the user's mistake.
class InternalError : public Error {
  using Error::Error;
};

}  // namespace kamerton

#pragma GCC visibility pop

namespace kamerton {

/// The system's wording for an `errno` value.
std::string system_message(int error_number);

[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

}  // namespace kamerton

/// Checks one of our own invariants, in every build type. Throws InternalError.
#define KAMERTON_ASSERT(condition) \
  ((condition) ? void() : ::kamerton::fail_assertion(#condition, __FILE__, __LINE__))
