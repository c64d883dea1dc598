#include "service/service.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "service/generation.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

/// Vocabularies have a handful.
constexpr int max_end_tokens = 64;

}  // namespace

Service::Service(Engine& engine, const Tokenizer& tokenizer,
                 std::optional<ChatTemplate> chat_template, ServiceOptions /*options*/)
    : engine_(engine),
      tokenizer_(tokenizer),
      chat_template_(std::move(chat_template)),
      slots_(engine.limits().segments) {
  KAMERTON_ASSERT(tokenizer.size() == engine.model().vocabulary);
  for (std::size_t count = 0; count < slots_.size(); ++count) {
    const SequenceId sequence = engine.create();
    slots_.at(sequence).sequence = sequence;
  }
}

Service::~Service() {
  for (const Slot& slot : slots_) {
    engine_.release(slot.sequence);
  }
}

int Service::adjustments_for(const ReplyOptions& options, int context) {
  return options.sampling.max_adjustments(context) + (options.ignore_end ? max_end_tokens : 0);
}

RequestId Service::submit(const Request& request, Listener listener) {
  const std::vector<Token> prompt = encode(request);
  ReplyOptions options = checked_options(request.reply);
  if (options.grammar && !trie_) {
    trie_.emplace(tokenizer_);
  }
  Slot& slot = choose_slot(prompt);
  // The last token always runs, since its prediction is not cached.
  const int cached = std::min(shared_length(slot, prompt), static_cast<int>(prompt.size()) - 1);
  auto generation = std::make_unique<Generation>(
      std::move(options),
      Generation::Setup{.tokenizer = tokenizer_,
                        .trie = trie_ ? &*trie_ : nullptr,
                        .context = engine_.limits().context,
                        .prompt = prompt,
                        .cached_tokens = cached,
                        .is_chat = std::holds_alternative<Conversation>(request.prompt)},
      std::move(listener));
  const Selection selection = generation->selection(prompt, {});
  engine_.truncate(slot.sequence, cached);
  engine_.submit(slot.sequence, std::span(prompt).subspan(cached), selection);
  slot.generation = std::move(generation);
  slot.request = ++latest_request_;
  return slot.request;
}

void Service::cancel(RequestId id) {
  const auto slot = std::ranges::find(slots_, id, &Slot::request);
  if (slot != slots_.end() && slot->generation) {
    finish(*slot, FinishReason::cancelled);
  }
}

bool Service::idle() const {
  return engine_.idle();
}

void Service::step() {
  for (const Output& output : engine_.step()) {
    Slot& slot = slots_[output.sequence];
    std::optional<FinishReason> reason;
    std::exception_ptr error;
    try {
      reason = advance(slot, output.prediction);
    } catch (const Error&) {
      reason = FinishReason::failed;
      error = std::current_exception();
    }
    if (reason) {
      finish(slot, *reason, error);
    }
  }
}

std::vector<Token> Service::encode(const Request& request) const {
  const auto* conversation = std::get_if<Conversation>(&request.prompt);
  if (conversation != nullptr && !chat_template_) {
    throw ArgumentError("the model has no chat template; give one with --chat-template-file");
  }
  std::vector<Token> prompt =
      tokenizer_.encode(conversation != nullptr ? chat_template_->render(*conversation)
                                                : std::get<MarkedText>(request.prompt),
                        Framing::prompt);
  if (prompt.empty()) {
    throw ArgumentError("the prompt is empty; give the model some text");
  }
  if (std::ssize(prompt) > engine_.limits().context) {
    throw ArgumentError(
        "the prompt of {} tokens exceeds the available context size of {}; shorten it, or raise -c "
        "(the model takes {})",
        prompt.size(), engine_.limits().context, engine_.model().trained_context);
  }
  return prompt;
}

ReplyOptions Service::checked_options(ReplyOptions options) const {
  if (options.ignore_end) {
    if (options.grammar) {
      throw ArgumentError("a grammar needs the end of text, which --ignore-eos bans; drop one");
    }
    for (const Token token : tokenizer_.end_tokens()) {
      options.sampling.biases.push_back({token, -std::numeric_limits<float>::infinity()});
    }
  }
  const StageLimits& limits = engine_.limits();
  if (const int needed = options.sampling.max_adjustments(limits.context);
      needed > limits.adjustments) {
    throw ArgumentError(
        "penalties and biases may touch {} tokens, but the model was loaded for {}; lower "
        "--repeat-last-n, or bias fewer tokens",
        needed, limits.adjustments);
  }
  return options;
}

int Service::shared_length(const Slot& slot, std::span<const Token> prompt) const {
  const auto end = std::ranges::mismatch(prompt, engine_.tokens(slot.sequence)).in1;
  return static_cast<int>(end - prompt.begin());
}

/// The idle slot that holds most of the prompt, or else the one idle for longest. A slot that would
/// lose more than it gives does not count, so a short request spares a long conversation.
Service::Slot& Service::choose_slot(std::span<const Token> prompt) {
  Slot& best = *std::ranges::max_element(slots_, {}, [&](const Slot& slot) {
    const int shared = shared_length(slot, prompt);
    const int worth = 2 * shared >= std::ssize(engine_.tokens(slot.sequence)) ? shared : 0;
    return std::pair(slot.generation ? -1 : worth, -slot.request);
  });
  if (best.generation) {
    throw ResourceError("all {} sequences are busy; wait for a reply to finish", slots_.size());
  }
  return best;
}

std::optional<FinishReason> Service::advance(Slot& slot, const Prediction& prediction) {
  const auto next = slot.generation->advance(prediction);
  if (const auto* reason = std::get_if<FinishReason>(&next)) {
    return *reason;
  }
  const std::span<const Token> token(&std::get<Token>(next), 1);
  engine_.submit(slot.sequence, token,
                 slot.generation->selection(engine_.tokens(slot.sequence), token));
  return std::nullopt;
}

void Service::finish(Slot& slot, FinishReason reason, std::exception_ptr error) {
  // Drops what has not run, so that a slot's tokens are exactly what is cached.
  engine_.truncate(slot.sequence, engine_.limits().context);
  std::exchange(slot.generation, nullptr)->finish(reason, std::move(error));
}

}  // namespace kamerton
