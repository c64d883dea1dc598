#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "service/embedder.h"
#include "service/generation.h"
#include "service/prompts.h"

namespace kamerton {

struct ReplyJob {
  std::unique_ptr<Generation> generation;
  std::vector<Token> prompt;
};

using PreparedJob = std::variant<ReplyJob, EmbeddingJob>;

/// Does all the work on a request that needs no device, and every check that can refuse it, so that
/// the engine's thread is spared both. Any number of threads may share one.
class Preparer {
 public:
  /// Reads only what never changes in the engine.
  Preparer(const Engine& engine, const Tokenizer& tokenizer,
           std::optional<ChatTemplate> chat_template);

  [[nodiscard]] const PromptEncoder& encoder() const { return encoder_; }
  [[nodiscard]] int embedding_width() const;
  /// Throws as Service::submit does.
  PreparedJob prepare(const Request& request, Listener listener);

 private:
  ReplyJob prepare_reply(const Request& request, Listener listener);
  [[nodiscard]] EmbeddingJob prepare_embeddings(const EmbeddingInputs& request,
                                                Listener listener) const;
  void check_prompt(std::span<const Token> tokens) const;
  [[nodiscard]] ReplyOptions checked_options(ReplyOptions options) const;

  const Engine& engine_;
  const Tokenizer& tokenizer_;
  PromptEncoder encoder_;
  MatcherPool matchers_;
};

}  // namespace kamerton
