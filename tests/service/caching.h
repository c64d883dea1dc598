#pragma once

#include <algorithm>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/entry_file.h"
#include "engine/cache/parked_cache.h"
#include "service/fixture.h"
#include "support/files.h"

/// The fixture of the tests of the prompt cache and of scheduling.
namespace kamerton::test {

inline constexpr int reply_tokens = 6;
inline constexpr int slots = 3;
inline constexpr int window = 150;

inline Tokens noise(int count, unsigned seed) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  std::ranges::generate(tokens, [&] { return static_cast<Token>('0' + random() % 64); });
  return tokens;
}

/// The fake model's reply depends on every token that its cache pages hold.
inline Token letter_after(std::span<const Token> history) {
  return 'a' + digest(history) % 26;
}

inline std::string right_reply(Tokens tokens, int length) {
  std::string text;
  while (std::ssize(text) < length) {
    tokens.push_back(letter_after(tokens));
    text += static_cast<char>(tokens.back());
  }
  return text;
}

enum class Kind { attention, recurrent, recurrent_with_slots, windowed };

/// Runs each test on a model with attention alone, and on one with recurrent state too, whose
/// devices have slots for a few snapshots or for none. A fourth has a window in one layer, and a
/// device that works while the engine's thread goes on.
class Caching : public testing::TestWithParam<Kind> {
 protected:
  Caching() {
    if (recurrent()) {
      add_recurrent_op(model_.program);
    }
    if (windowed()) {
      add_window(model_.program, window);
      device_.queue_depth = 2;
    }
    options_.cache_secret = directory_.path() / "secret";
    device_.predict = [](auto history, const Selection&) { return letter_after(history); };
    device_.observe = [this](const Batch& batch) {
      rows_ += batch.rows();
      ++steps_;
    };
    start();
  }

  static bool windowed() { return GetParam() == Kind::windowed; }
  static bool recurrent() { return GetParam() != Kind::attention && !windowed(); }
  [[nodiscard]] std::size_t slot_bytes(CacheGroup group) const {
    return engine_->layout().slot_bytes(group);
  }

  /// Starts afresh, but for what is on disk.
  void start() {
    if (service_) {
      service_->drain();
      service_->run();
    }
    service_.reset();
    Placement placement = place(model_.program, device_, {}, engine_options_, capacity_);
    placement.options.limits.states += GetParam() == Kind::recurrent_with_slots ? slots : 0;
    engine_.emplace(model_, std::move(placement));
    service_.emplace(
        *engine_, tokenizer_,
        ChatTemplate("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}reply:", "test",
                     tokenizer_),
        options_);
  }

  /// Starts afresh, with what the cache has parked. Returns the bytes of that.
  std::uint64_t swap() {
    service_->drain();
    service_->run();
    const ParkedCache parked = service_->park_cache();
    start();
    service_->unpark_cache(parked);
    return parked.bytes;
  }

  void use_disk() {
    options_.cache_folder = directory_.path() / "prompts";
    start();
  }

  /// Checks the reply, and that what was not cached is exactly what ran. Returns the cached tokens.
  int ask(const Prompt& prompt, ReplyOptions options = {.max_tokens = reply_tokens}) {
    const Tokens tokens = service_->encode(prompt);
    rows_ = 0;
    steps_ = 0;
    const Reply reply = answer(*service_, {prompt, options});
    EXPECT_EQ(reply.content, right_reply(tokens, *options.max_tokens));
    EXPECT_EQ(rows_, std::ssize(tokens) - reply.cached() + *options.max_tokens - 1);
    expect_no_leak();
    return reply.cached();
  }

  void expect_no_leak() {
    const ServiceCounters counters = service_->counters();
    EXPECT_EQ(counters.free_pages + counters.cached_pages, counters.pages);
    EXPECT_LE(counters.cache_ram_bytes, options_.cache.ram_bytes + options_.cache.snapshot_bytes);
  }

  [[nodiscard]] std::vector<EntryFile> files() const {
    std::vector<EntryFile> all;
    for (const CachedModel& model : list_cached_models(options_.cache_folder)) {
      all.insert(all.end(), model.files.begin(), model.files.end());
    }
    std::ranges::sort(all, std::greater(), &EntryFile::used);
    return all;
  }

  TemporaryDirectory directory_;
  TinyModel file_;
  Model model_ = file_.build();
  Tokenizer tokenizer_{file_.metadata};
  FakeDevice device_;
  EngineOptions engine_options_{.step_rows = 100};
  Capacity capacity_{.context = 1024, .sequences = 4, .pages = 16};
  ServiceOptions options_;
  std::optional<Engine> engine_;
  std::optional<Service> service_;
  int rows_ = 0;
  int steps_ = 0;
};

}  // namespace kamerton::test
