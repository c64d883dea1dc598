#include "service/generation.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

/// More than ordinary tokens hold, so that text buffers do not grow during a reply.
constexpr std::size_t usual_piece_bytes = 1024;

}  // namespace

Generation::Generation(ReplyOptions options, const Setup& setup,
                       std::optional<ToolCallParser> tools, Listener listener)
    : shared_options_(std::make_shared<const ReplyOptions>(std::move(options))),
      options_(*shared_options_),
      tokenizer_(setup.tokenizer),
      matchers_(setup.matchers),
      context_(setup.context),
      listener_(std::move(listener)),
      sampler_(options_.sampling, tokenizer_.size(), context_, &tokenizer_),
      first_token_(setup.prompt.front()),
      unscored_tokens_(options_.scores_prompt ? static_cast<int>(setup.prompt.size()) - 1 : 0),
      tools_(std::move(tools)),
      stops_(options_.stops),
      usage_{.prompt_tokens = static_cast<int>(setup.prompt.size())} {
  if (options_.grammar) {
    matcher_ = matchers_.take(*options_.grammar, options_.cache_scope);
  }
  if (setup.is_chat) {
    splitter_.emplace(tokenizer_, setup.prompt, setup.continues_reasoning);
    splitter_->show_calls(tools_.has_value());
  }
  if (options_.reasoning_budget && !options_.budget_message.empty()) {
    budget_message_ = tokenizer_.encode({options_.budget_message, Origin::user}, Framing::none);
  }
  if (options_.probabilities) {
    scorer_.emplace(*options_.probabilities, options_.post_sampling);
  }
  if (options_.speech) {
    spoken_.emplace(options_, *setup.vocoder);
  }
  decoded_.reserve(usual_piece_bytes);
  released_.reserve(usual_piece_bytes);
}

void Generation::start() {
  if (spoken_) {
    spoken_->detokenized = 0;
  }
  if (lap_start_) {
    return;
  }
  lap_start_ = Clock::now();
  if (options_.scores_prompt) {
    listener_(TokenChosen{.chosen = {first_token_, std::numeric_limits<float>::quiet_NaN()}});
  }
}

void Generation::score_prompt_token(Token token, const Prediction& prediction) {
  listener_(scorer_.value().score_given(token, prediction));
  --unscored_tokens_;
}

bool Generation::set_cached_tokens(int count) {
  if (std::exchange(knows_cached_tokens_, true)) {
    return false;
  }
  usage_.cached_tokens = count;
  return true;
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
  return for_device(selection);
}

std::optional<Selection> Generation::foresee(std::span<const Token> history,
                                             std::span<const Token> drafts) {
  if (tokenizer_.ends_generation(drafts.back())) {
    return std::nullopt;
  }
  Selection selection = sampler_.selection(history, drafts);
  if (matcher_ && !reasoning()) {
    selection.allowed = matcher_->allowed_after(drafts);
    if (selection.allowed.empty()) {
      return std::nullopt;
    }
  }
  return for_device(selection);
}

Selection Generation::for_device(const Selection& wanted) {
  // While it reasons, the reply may be made to take the closing token.
  return scorer_
             ? scorer_->selection(wanted, reasoning() && (options_.reasoning_budget || matcher_))
             : wanted;
}

int Generation::room_for_drafts() const {
  const int most =
      std::min(options_.max_tokens.value_or(context_), context_ - usage_.prompt_tokens + 1);
  return usage_.generated_tokens > 0 && !spoken_ ? most - usage_.generated_tokens - 1 : 0;
}

void Generation::count_drafts(int drafted, int accepted) {
  usage_.drafted_tokens += drafted;
  usage_.accepted_drafts += accepted;
  ++usage_.drafting_steps;
  for (int& count : std::span(usage_.accepted_by_position).first(accepted)) {
    ++count;
  }
}

std::optional<FinishReason> Generation::begin_output() {
  if (const std::optional<FinishReason> reason = report_text()) {
    return reason;
  }
  if (!std::exchange(prompt_done_, true)) {
    usage_.prompt_seconds = lap_seconds();
    listener_(
        PromptDone{.prompt_tokens = usage_.prompt_tokens, .cached_tokens = usage_.cached_tokens});
  }
  return options_.max_tokens == 0 ? std::optional(FinishReason::max_tokens) : std::nullopt;
}

std::variant<Token, FinishReason> Generation::advance(const Prediction& prediction) {
  if (const std::optional<FinishReason> reason = begin_output()) {
    return *reason;
  }
  const Token token = choose(scorer_ ? scorer_->for_sampler(prediction) : prediction);
  ++usage_.generated_tokens;
  const bool ends = tokenizer_.ends_generation(token);
  // Evaluation harnesses drop the last score as the reply's, so there must be one.
  if (scorer_ && (!ends || options_.scores_prompt)) {
    listener_(scorer_->score(token, prediction, sampler_));
  }
  if (ends) {
    if (options_.shows_control) {
      unreported_ = ReplyPiece{.bytes = tokenizer_.piece(token)};
    }
    return FinishReason::end_token;
  }

  if (spoken_) {
    spoken_->turns.pass_token(token);
  }
  const bool is_cue = spoken_ && !options_.shows_control && voice::passes_turn(token);
  unreported_ = is_cue ? ReplyPiece() : piece_of(token);
  if (const std::optional<FinishReason> limit = find_limit(unreported_->bytes)) {
    return report_text().value_or(*limit);
  }
  return token;
}

SpokenReply* Generation::speech_next() {
  return spoken_ && spoken_->turns.speaks_next() ? &*spoken_ : nullptr;
}

std::optional<FinishReason> Generation::advance(const voice::Frame& frame,
                                                std::span<const float> spectra) {
  if (const std::optional<FinishReason> reason = begin_output()) {
    return reason;
  }
  ++usage_.generated_tokens;
  ++usage_.speech_frames;
  SpokenReply& spoken = spoken_.value();
  const bool ends = frame.front() == voice::end_code;
  SoundDelta delta{.codes = frame};
  if (ends || !spectra.empty()) {
    delta.samples = ends ? spoken.waveform.finish() : spoken.waveform.push(spectra);
  }
  listener_(delta);
  spoken.turns.pass_frame(ends);
  return ends && options_.speech.value().mode == voice::Mode::reading ? FinishReason::end_token
                                                                      : find_limit({});
}

std::optional<FinishReason> Generation::report_text() {
  if (const std::optional<ReplyPiece> piece = std::exchange(unreported_, std::nullopt)) {
    if (piece->reasoning != decoding_reasoning_) {
      decoder_.finish(decoded_);
      report_decoded();
      decoding_reasoning_ = piece->reasoning;
    }
    decoder_.push(piece->bytes, decoded_);
    if (report_decoded()) {
      ended_by_text_ = FinishReason::stop_string;
    } else if (tools_ && !options_.tool_choice.parallel && tools_->complete_calls() > 0) {
      ended_by_text_ = FinishReason::tool_calls;
    }
  }
  return ended_by_text_;
}

std::optional<FinishReason> Generation::find_limit(std::string_view latest) const {
  if (options_.max_tokens == usage_.generated_tokens) {
    return FinishReason::max_tokens;
  }
  if (usage_.prompt_tokens + usage_.generated_tokens > context_) {
    return FinishReason::context_full;
  }
  return out_of_time(latest) ? std::optional(FinishReason::time_limit) : std::nullopt;
}

void Generation::finish(FinishReason reason, std::exception_ptr error) {
  if (!error) {
    reason = report_text().value_or(reason);
  }
  (prompt_done_ ? usage_.generation_seconds : usage_.prompt_seconds) = lap_seconds();
  if (reason != FinishReason::stop_string && !error) {
    decoder_.finish(decoded_);
    if (report_decoded() || (tools_ && report_pieces(tools_->finish()))) {
      reason = FinishReason::stop_string;
    } else if (reason == FinishReason::end_token && tools_ && tools_->complete_calls() > 0) {
      reason = FinishReason::tool_calls;
    }
    stops_.finish(decoded_);
    report(decoded_, false);
  }
  if (spoken_ && !error) {
    listener_(SoundDelta{.samples = spoken_->waveform.finish()});
  }
  if (matcher_ && !error) {
    matchers_.give_back(std::move(*matcher_), options_.cache_scope);
    matcher_.reset();
  }
  listener_(Finished{.reason = reason,
                     .usage = usage_,
                     .error = std::move(error),
                     .stop_string = stops_.matched()});
}

std::optional<Token> Generation::opening_token() const {
  const bool may_reason = splitter_ && options_.split_reasoning && usage_.generated_tokens == 0;
  return may_reason ? splitter_->opening_token() : std::nullopt;
}

Token Generation::choose(const Prediction& prediction) {
  const auto bans = [](const LogitBias& bias) { return std::isinf(bias.bias); };
  if (prediction.candidates.empty() && matcher_ &&
      std::ranges::any_of(options_.sampling.biases, bans)) {
    throw ArgumentError("the logit biases ban every token that the grammar allows next; drop one");
  }
  const Token token = sampler_.sample(prediction);
  if (reasoning() && is_tool_marker(token) && tokenizer_.piece(token) == tools_->markers().open) {
    splitter_->close();
  }
  if (reasoning()) {
    const int count = usage_.reasoning_tokens++;
    const int past_budget = options_.reasoning_budget ? count - *options_.reasoning_budget : -1;
    if (past_budget >= 0 && past_budget < std::ssize(budget_message_)) {
      return budget_message_[past_budget];
    }
    const bool spent = past_budget >= std::ssize(budget_message_);
    // A reply that ended inside its reasoning would never meet its grammar.
    const bool quits = matcher_ && tokenizer_.ends_generation(token);
    return spent || quits ? splitter_->closing_token().value_or(token) : token;
  }
  if (matcher_ && token != opening_token()) {
    matcher_->accept(token);
  }
  return token;
}

bool Generation::out_of_time(std::string_view latest) const {
  return options_.time_limit && latest.find('\n') != std::string_view::npos &&
         Clock::now() - lap_start_.value() >= *options_.time_limit;
}

ReplyPiece Generation::piece_of(Token token) {
  if (!reasoning() && is_tool_marker(token) && tokenizer_.is_control(token)) {
    // The splitter would hide it.
    splitter_->close();
    return {.bytes = tokenizer_.piece(token)};
  }
  if (splitter_) {
    const bool was_reasoning = reasoning();
    const ReplyPiece piece = splitter_->push(token);
    const bool is_tag = was_reasoning != reasoning();
    if (!is_tag && piece.bytes.empty() && options_.shows_control && tokenizer_.is_control(token)) {
      return {tokenizer_.piece(token), options_.split_reasoning && reasoning()};
    }
    if (options_.split_reasoning) {
      return piece;
    }
    if (is_tag) {
      return {.bytes = splitter_->latest_tag()};
    }
    if (splitter_->reads_headers()) {
      return {.bytes = piece.bytes};
    }
  }
  const bool is_hidden = tokenizer_.is_control(token) && !options_.shows_control;
  return {.bytes = is_hidden ? "" : tokenizer_.piece(token)};
}

bool Generation::is_tool_marker(Token token) const {
  return tools_ && tools_->markers().contains(tokenizer_.piece(token));
}

bool Generation::report_decoded() {
  bool stopped = false;
  if (decoding_reasoning_) {
    report(decoded_, true);
  } else {
    stopped = tools_ ? report_pieces(tools_->push(decoded_)) : report_content(decoded_);
  }
  decoded_.clear();
  return stopped;
}

bool Generation::report_pieces(const std::vector<ToolPiece>& pieces) {
  for (const ToolPiece& piece : pieces) {
    if (piece.call < 0) {
      if (report_content(piece.text)) {
        return true;
      }
    } else if (piece.call == 0 || options_.tool_choice.parallel) {
      released_.clear();
      stops_.finish(released_);
      report(released_, false);
      const std::string id = piece.name.empty() ? "" : make_tool_call_id();
      listener_(ToolCallDelta{
          .index = piece.call, .id = id, .name = piece.name, .arguments = piece.text});
    }
  }
  return false;
}

bool Generation::report_content(std::string_view text) {
  released_.clear();
  const bool stopped = stops_.push(text, released_);
  report(released_, false);
  return stopped;
}

void Generation::report(std::string_view text, bool is_reasoning) const {
  if (!text.empty()) {
    listener_(TextDelta{.text = text, .reasoning = is_reasoning});
  }
}

double Generation::lap_seconds() {
  const Clock::time_point now = Clock::now();
  return std::chrono::duration<double>(now - std::exchange(lap_start_, now).value_or(now)).count();
}

}  // namespace kamerton
