#include "service/generation.h"

#include <utility>

#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

/// More than ordinary tokens hold, so that text buffers do not grow during a reply.
constexpr std::size_t usual_piece_bytes = 1024;

}  // namespace

Generation::Generation(ReplyOptions options, const Setup& setup, Listener listener)
    : options_(std::move(options)),
      tokenizer_(setup.tokenizer),
      context_(setup.context),
      listener_(std::move(listener)),
      sampler_(options_.sampling, tokenizer_.size(), context_),
      stops_(options_.stops),
      usage_{.prompt_tokens = static_cast<int>(setup.prompt.size()),
             .cached_tokens = setup.cached_tokens} {
  if (options_.grammar) {
    matcher_.emplace(*options_.grammar, *setup.trie);
  }
  if (setup.is_chat) {
    splitter_.emplace(tokenizer_, setup.prompt);
  }
  letters_.reserve(usual_piece_bytes);
  released_.reserve(usual_piece_bytes);
}

Selection Generation::selection(std::span<const Token> history, std::span<const Token> pending) {
  Selection selection = sampler_.selection(history, pending);
  if (matcher_ && !reasoning()) {
    selection.allowed = matcher_->allowed();
    if (const auto opening = opening_token()) {
      first_mask_.assign(selection.allowed.begin(), selection.allowed.end());
      first_mask_[*opening / 32] |= 1U << (*opening % 32);
      selection.allowed = first_mask_;
    }
  }
  return selection;
}

std::variant<Token, FinishReason> Generation::advance(const Prediction& prediction) {
  if (!std::exchange(prompt_done_, true)) {
    usage_.prompt_seconds = lap_seconds();
    listener_(PromptDone{});
  }
  if (options_.max_tokens == 0) {
    return FinishReason::max_tokens;
  }
  const Token token = choose(prediction);
  ++usage_.generated_tokens;
  if (tokenizer_.ends_generation(token)) {
    return FinishReason::end_token;
  }

  const ReplyPiece piece = piece_of(token);
  if (piece.reasoning != decoding_reasoning_) {
    decoder_.finish(letters_);
    report_letters();
    decoding_reasoning_ = piece.reasoning;
  }
  decoder_.push(piece.bytes, letters_);
  if (report_letters()) {
    return FinishReason::stop_string;
  }
  if (options_.max_tokens == usage_.generated_tokens) {
    return FinishReason::max_tokens;
  }
  if (usage_.prompt_tokens + usage_.generated_tokens > context_) {
    return FinishReason::context_full;
  }
  return token;
}

void Generation::finish(FinishReason reason, std::exception_ptr error) {
  (prompt_done_ ? usage_.generation_seconds : usage_.prompt_seconds) = lap_seconds();
  if (reason != FinishReason::stop_string && !error) {
    decoder_.finish(letters_);
    report_letters();
    stops_.finish(letters_);
    report(letters_, false);
  }
  listener_(Finished{.reason = reason, .usage = usage_, .error = std::move(error)});
}

std::optional<Token> Generation::opening_token() const {
  const bool may_reason = splitter_ && options_.split_reasoning && usage_.generated_tokens == 0;
  return may_reason ? splitter_->opening_token() : std::nullopt;
}

Token Generation::choose(const Prediction& prediction) {
  const Token token = sampler_.sample(prediction);
  if (reasoning()) {
    const bool spent = options_.reasoning_budget == reasoning_tokens_++;
    return spent ? splitter_->closing_token().value_or(token) : token;
  }
  if (matcher_ && token != opening_token()) {
    matcher_->accept(token);
  }
  return token;
}

ReplyPiece Generation::piece_of(Token token) {
  if (splitter_) {
    const bool was_reasoning = reasoning();
    const ReplyPiece piece = splitter_->push(token);
    if (options_.split_reasoning) {
      return piece;
    }
    if (was_reasoning != reasoning()) {
      // The tag itself, which some vocabularies count as a control token.
      return {.bytes = tokenizer_.piece(token)};
    }
  }
  return {.bytes = tokenizer_.is_control(token) ? "" : tokenizer_.piece(token)};
}

bool Generation::report_letters() {
  released_.clear();
  const bool stopped = !decoding_reasoning_ && stops_.push(letters_, released_);
  report(decoding_reasoning_ ? letters_ : released_, decoding_reasoning_);
  letters_.clear();
  return stopped;
}

void Generation::report(std::string_view text, bool is_reasoning) const {
  if (!text.empty()) {
    listener_(TextDelta{.text = text, .reasoning = is_reasoning});
  }
}

double Generation::lap_seconds() {
  const Clock::time_point start = std::exchange(lap_start_, Clock::now());
  return std::chrono::duration<double>(lap_start_ - start).count();
}

}  // namespace kamerton
