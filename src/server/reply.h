#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/call.h"

namespace kamerton::server {

/// A run of one kind of output.
struct Part {
  enum class Kind : std::uint8_t { reasoning, content, tool_call };

  Kind kind = Kind::content;
  std::string text;  ///< Of a tool call: its arguments.
  int call_index = 0;
  std::string call_id;
  std::string tool;
};

struct ScoredToken {
  TokenProbability chosen;
  std::vector<TokenProbability> likeliest;  ///< Dropped once it has been streamed.
  bool post_sampling = false;
};

/// What one of the service's requests has yielded so far.
struct Reply {
  int index = 0;  ///< Among the replies to one call.
  std::vector<Part> parts;
  std::vector<ScoredToken> tokens;
  std::size_t streamed_tokens = 0;
  std::vector<std::vector<float>> embeddings;
  std::string sound;  ///< As voice::to_pcm writes it. Empty if it is streamed.
  Usage usage;
  FinishReason reason = FinishReason::end_token;
  std::string stop_string;

  [[nodiscard]] std::string text_of(Part::Kind kind) const;
  /// The tokens that no streamed text has come with yet.
  [[nodiscard]] std::span<const ScoredToken> new_tokens() const {
    return std::span(tokens).subspan(streamed_tokens);
  }
  /// Whether a limit ended it.
  [[nodiscard]] bool cut_off() const;
};

using Replies = std::span<const Reply>;

/// How a dialect words its replies. All but `whole` return server-sent events for a stream, in the
/// order: for each reply `begin`, then `open`, `extend`... and `close` for each part, then
/// `finish`; and last `end`. The part is always the reply's last.
class Writer {
 public:
  virtual ~Writer() = default;

  virtual Json whole(Replies replies) = 0;

  /// The prompt has been evaluated.
  virtual std::string begin(const Reply& /*reply*/) { return {}; }
  virtual std::string open(const Reply& /*reply*/) { return {}; }
  virtual std::string extend(const Reply& /*reply*/, std::string_view /*text*/) { return {}; }
  virtual std::string close(const Reply& /*reply*/) { return {}; }
  /// More speech, at any point before `finish`.
  virtual std::string speak(const Reply& /*reply*/, std::string_view /*pcm*/) { return {}; }
  virtual std::string finish(const Reply& /*reply*/) { return {}; }
  virtual std::string end(Replies /*replies*/) { return {}; }
  /// Takes the place of all that is still to come.
  virtual std::string fail(const http::Fault& fault) { return http::event(fault.json()); }
};

/// What one call asks of the service. Its replies are numbered request by request.
struct Requests {
  std::vector<Request> list;
  int replies_each = 1;
};

/// Submits the requests, and later answers the call with their replies, as a stream if its body
/// asks for one. They are cancelled if the client leaves. Throws as Service::submit does, and has
/// then sent nothing.
void answer(const Call& call, const Requests& requests, std::unique_ptr<Writer> writer);
/// The same, with one reply to each.
void answer(const Call& call, std::span<const Request> requests, std::unique_ptr<Writer> writer);

Usage total_usage(Replies replies);
/// llama.cpp's `timings` object.
Json timings(const Usage& usage);
/// A token with its likeliest alternatives, as OpenAI's chat and llama.cpp both show them. Scores
/// after sampling are plain probabilities, under llama.cpp's names.
Json scored_tokens(std::span<const ScoredToken> tokens, const Tokenizer& tokenizer);
Json byte_list(std::string_view bytes);

}  // namespace kamerton::server
