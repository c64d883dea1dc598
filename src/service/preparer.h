#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "service/adapter_scales.h"
#include "service/embedder.h"
#include "service/generation.h"
#include "service/prompts.h"

namespace kamerton {

struct ReplyJob {
  std::unique_ptr<Generation> generation;
  EncodedPrompt prompt;
};

using PreparedJob = std::variant<ReplyJob, EmbeddingJob>;

/// Does all the work on a request that needs no device, and every check that can refuse it, so that
/// the engine's thread is spared both. Any number of threads may share one.
class Preparer {
 public:
  /// Reads only what never changes in the engine.
  Preparer(const Engine& engine, const Tokenizer& tokenizer,
           std::optional<ChatTemplate> chat_template, const OpenedProjector* projector,
           const voice::Vocoder* vocoder);

  [[nodiscard]] const PromptEncoder& encoder() const { return encoder_; }
  [[nodiscard]] AdapterScales& adapter_scales() { return adapter_scales_; }
  [[nodiscard]] int embedding_width() const;
  [[nodiscard]] bool speaks() const { return vocoder_ != nullptr; }
  /// A job for each listener. Throws as Service::submit does.
  std::vector<PreparedJob> prepare(const Request& request, std::vector<Listener> listeners);

 private:
  /// Renders, tokenizes and checks the prompt of a request for replies.
  [[nodiscard]] EncodedPrompt prepare_prompt(const Request& request) const;
  /// `index` counts the request's replies.
  ReplyJob prepare_reply(const Request& request, const EncodedPrompt& encoded, int index,
                         Listener listener);
  [[nodiscard]] EmbeddingJob prepare_embeddings(const EmbeddingInputs& request,
                                                std::span<const AdapterScale> adapters,
                                                Listener listener) const;
  [[nodiscard]] EmbeddingJob prepare_ranking(const RankingInputs& request,
                                             std::span<const AdapterScale> adapters,
                                             Listener listener) const;
  /// Throws UnsupportedError, which names the kind of model that is `able`, or else its own route.
  [[noreturn]] void refuse_task(std::string_view lack, std::string_view able = {}) const;
  /// `name` is how a message refers to the tokens.
  void check_prompt(std::span<const Token> tokens, std::string_view name,
                    const MediaSpans& spans = {}) const;
  [[nodiscard]] ReplyOptions checked_options(ReplyOptions options) const;

  const Engine& engine_;
  const Tokenizer& tokenizer_;
  const voice::Vocoder* vocoder_;  ///< Null if the model cannot speak.
  PromptEncoder encoder_;
  MatcherPool matchers_;
  AdapterScales adapter_scales_;
};

}  // namespace kamerton
