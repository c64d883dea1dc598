#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "service/request.h"
#include "text/chat/chat_template.h"
#include "text/grammar/token_trie.h"

namespace kamerton {

class Generation;
class Tokenizer;

using RequestId = std::int64_t;

/// One request in, one stream of events out. It runs as many requests at a time as the engine has
/// sequences. A finished request's tokens stay cached, and a later prompt that starts the same way
/// takes them over. One thread at a time may use it.
class Service {
 public:
  /// Takes all of the engine's sequences. The engine and the tokenizer must outlive the service.
  Service(Engine& engine, const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  /// A Capacity::adjustments that suffices for such replies, before the tokenizer is known.
  static int adjustments_for(const ReplyOptions& options, int context);

  /// Starts a request, whose events come during later steps. Throws ArgumentError for a request
  /// that cannot run, such as a prompt longer than the context, and ResourceError if all sequences
  /// are busy; there are then no events.
  RequestId submit(const Request& request, Listener listener);
  /// Finishes a request now, unless it has finished. What it has evaluated stays cached.
  void cancel(RequestId id);

  [[nodiscard]] bool idle() const { return engine_.idle(); }
  /// Runs one batch and delivers its events. One request's failure ends that request alone.
  void step();

 private:
  struct Slot {
    SequenceId sequence = 0;
    RequestId request = 0;  ///< The latest, so a lower one has been idle for longer.
    std::unique_ptr<Generation> generation;  ///< Null while idle.
  };

  [[nodiscard]] std::vector<Token> encode(const Request& request) const;
  [[nodiscard]] ReplyOptions checked_options(ReplyOptions options) const;
  [[nodiscard]] int shared_length(const Slot& slot, std::span<const Token> prompt) const;
  Slot& choose_slot(std::span<const Token> prompt);
  std::optional<FinishReason> advance(Slot& slot, const Prediction& prediction);
  void finish(Slot& slot, FinishReason reason, std::exception_ptr error = nullptr);

  Engine& engine_;
  const Tokenizer& tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  std::optional<TokenTrie> trie_;  ///< Built for the first grammar.
  std::vector<Slot> slots_;        ///< By sequence.
  RequestId latest_request_ = 0;
};

}  // namespace kamerton
