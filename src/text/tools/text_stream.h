#pragma once

#include <algorithm>
#include <coroutine>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

/// Lets a parser of text that is still arriving be written as plain recursive descent: where it
/// needs more than has come, it sleeps.
namespace kamerton::tools {

/// A parsing function, which starts when it is awaited and says whether it found what it reads.
class [[nodiscard]] Parse {
 public:
  // The language names these members.
  // NOLINTBEGIN(readability-identifier-naming,readability-convert-member-functions-to-static)
  struct promise_type {
    struct Return : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> done) noexcept {
        // A function that never slept returns through `Parse::await_suspend`, which keeps the stack
        // flat.
        return done.promise().slept ? done.promise().caller : std::noop_coroutine();
      }
    };

    Parse get_return_object() { return Parse(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    Return final_suspend() noexcept { return {}; }
    void return_value(bool value) { found = value; }
    void unhandled_exception() { error = std::current_exception(); }

    std::coroutine_handle<> caller;
    bool slept = false;
    bool found = false;
    std::exception_ptr error;
  };
  // NOLINTEND(readability-identifier-naming,readability-convert-member-functions-to-static)

  Parse(Parse&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Parse& operator=(Parse&&) = delete;
  ~Parse() {
    if (handle_) {
      handle_.destroy();
    }
  }

  [[nodiscard]] bool await_ready() const { return handle_.done(); }
  bool await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    handle_.resume();
    handle_.promise().slept = !handle_.done();
    return handle_.promise().slept;
  }
  /// Throws what the function threw.
  bool await_resume() const {  // NOLINT(modernize-use-nodiscard)
    if (handle_.promise().error) {
      std::rethrow_exception(handle_.promise().error);
    }
    return handle_.promise().found;
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Parse(Handle handle) : handle_(handle) {}

  Handle handle_;
};

class TextStream {
 public:
  static constexpr int end = -1;

  void append(std::string_view text) {
    text_ += text;
    wake();
  }
  void close() {
    closed_ = true;
    wake();
  }

  /// Awaits the next byte, or `end`, without taking it.
  [[nodiscard]] auto peek() {
    struct Peek : Wait {
      [[nodiscard]] int await_resume() const {
        return stream.rest().empty() ? end : static_cast<unsigned char>(stream.rest().front());
      }
    };
    return Peek{{*this, {}}};
  }

  /// Awaits whether `word` comes next, and if so takes it.
  [[nodiscard]] auto accept(std::string_view word) {
    struct Accept : Wait {
      bool await_resume() {
        const bool found = !word.empty() && stream.rest().starts_with(word);
        stream.position_ += found ? word.size() : 0;
        return found;
      }
    };
    return Accept{{*this, word}};
  }

  /// Takes a byte that `peek` has shown.
  char take() { return text_[position_++]; }

  [[nodiscard]] std::size_t position() const { return position_; }
  void rewind(std::size_t position) { position_ = position; }
  [[nodiscard]] std::string_view since(std::size_t position) const {
    return std::string_view(text_).substr(position, position_ - position);
  }

 private:
  struct Wait {
    TextStream& stream;
    std::string_view word;

    [[nodiscard]] bool await_ready() const { return stream.decides(word); }
    void await_suspend(std::coroutine_handle<> parser) const {
      stream.sleeper_ = parser;
      stream.awaited_ = word;
    }
  };

  [[nodiscard]] std::string_view rest() const { return std::string_view(text_).substr(position_); }

  [[nodiscard]] bool decides(std::string_view word) const {
    return closed_ || rest().size() >= std::max<std::size_t>(word.size(), 1) ||
           !word.starts_with(rest());
  }

  void wake() {
    if (sleeper_ && decides(awaited_)) {
      std::exchange(sleeper_, nullptr).resume();
    }
  }

  std::string text_;
  std::size_t position_ = 0;
  bool closed_ = false;
  std::coroutine_handle<> sleeper_;
  std::string_view awaited_;
};

}  // namespace kamerton::tools
