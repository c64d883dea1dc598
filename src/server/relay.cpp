#include <algorithm>
#include <mutex>
#include <variant>

#include "base/overloaded.h"
#include "server/reply.h"
#include "service/service.h"
#include "voice/wave.h"

namespace kamerton::server {
namespace {

/// The most scores of likeliest tokens that a call may hold unsent: about 80 MB of JSON.
constexpr std::size_t max_held_scores = std::size_t{1} << 20;
/// Without a stream, events are gathered until there are this many.
constexpr std::size_t events_per_delivery = 1024;

struct Ending {
  FinishReason reason;
  Usage usage;
  std::exception_ptr error;
  std::string stop_string;
};

struct Sound {
  std::string pcm;
};

/// An event that owns its data.
using Update = std::variant<PromptDone, ScoredToken, Part, Sound, std::vector<float>, Ending>;

Update copy_of(const Event& event) {
  return std::visit(
      Overloaded{
          [](const PromptDone& done) -> Update { return done; },
          [](const TokenChosen& token) -> Update {
            return ScoredToken{token.chosen,
                               {token.likeliest.begin(), token.likeliest.end()},
                               token.post_sampling};
          },
          [](const TextDelta& delta) -> Update {
            return Part{delta.reasoning ? Part::Kind::reasoning : Part::Kind::content,
                        std::string(delta.text)};
          },
          [](const ToolCallDelta& delta) -> Update {
            return Part{Part::Kind::tool_call, std::string(delta.arguments), delta.index,
                        std::string(delta.id), std::string(delta.name)};
          },
          [](const SoundDelta& delta) -> Update { return Sound{voice::to_pcm(delta.samples)}; },
          [](const Embedded& embedded) -> Update {
            return std::vector(embedded.values.begin(), embedded.values.end());
          },
          [](const Finished& end) -> Update {
            return Ending{end.reason, end.usage, end.error, std::string(end.stop_string)};
          }},
      event);
}

/// Takes events from the engine's thread, for which every request waits, to another, where they are
/// put into words. A stream of plain text is quick to word, and goes straight to the network's
/// thread. Whole replies and scores go to a worker. One delivery runs at a time.
class Relay : public std::enable_shared_from_this<Relay> {
 public:
  Relay(const Call& call, std::unique_ptr<Writer> writer)
      : service_(call.model.service),
        exchange_(call.exchange),
        streams_(call.body["stream"].boolean_or(false)),
        writer_(std::move(writer)) {}

  void start(std::span<const Request> requests, int replies_each) {
    const auto self = shared_from_this();
    is_quick_ = streams_ && std::ranges::none_of(requests, [](const Request& request) {
                  return request.reply.probabilities > 0;
                });
    try {
      for (const Request& request : requests) {
        std::vector<Listener> listeners;
        for (int count = 0; count < replies_each; ++count) {
          const auto index = static_cast<int>(replies_.size());
          replies_.push_back({.index = index});
          listeners.emplace_back(
              [self, index](const Event& event) { self->receive(index, event); });
        }
        const std::vector<RequestId> ids = service_.submit_several(request, std::move(listeners));
        requests_.insert(requests_.end(), ids.begin(), ids.end());
      }
      exchange_->on_abandon([self] { self->cancel(); });
      schedule();
    } catch (...) {
      cancel();
      throw;
    }
  }

 private:
  using Updates = std::vector<std::pair<int, Update>>;

  void cancel() {
    for (const RequestId id : requests_) {
      service_.cancel(id);
    }
  }

  void receive(int index, const Event& event) {
    const std::scoped_lock lock(mutex_);
    if (failure_) {
      return;
    }
    try {
      if (const auto* token = std::get_if<TokenChosen>(&event)) {
        hold_scores(token->likeliest.size());
      }
      inbox_.emplace_back(index, copy_of(event));
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      inbox_ = Updates();
    }
    urgent_ = urgent_ || streams_ || failure_ || inbox_.size() >= events_per_delivery ||
              std::holds_alternative<Finished>(event);
    if (urgent_ && !std::exchange(delivering_, true)) {
      schedule();
    }
  }

  void hold_scores(std::size_t count) {
    held_scores_ += count;
    if (held_scores_ > max_held_scores) {
      throw ArgumentError(
          "the replies hold over {} scores of likely tokens that are not yet sent; ask for fewer "
          "of those, or for fewer or shorter replies{}",
          max_held_scores, streams_ ? "" : ", or for a stream");
    }
  }

  void schedule() {
    auto task = [self = shared_from_this()] { self->deliver(); };
    is_quick_ ? exchange_->defer(std::move(task)) : exchange_->offload(std::move(task));
  }

  void deliver() {
    try {
      for (auto& [index, update] : take_updates()) {
        std::visit([this, &reply = replies_[index]](auto& content) { apply(reply, content); },
                   update);
      }
      if (streams_) {
        exchange_->stream(std::exchange(events_, {}));
      }
      if (finished_ == replies_.size()) {
        complete();
        return;
      }
    } catch (const std::exception&) {
      fail(std::current_exception());
      return;
    }
    const std::scoped_lock lock(mutex_);
    held_scores_ -= std::exchange(sent_scores_, 0);
    delivering_ = urgent_;
    if (delivering_) {
      schedule();
    }
  }

  /// Throws what made the call fail, if anything has.
  Updates take_updates() {
    const std::scoped_lock lock(mutex_);
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    urgent_ = false;
    return std::exchange(inbox_, {});
  }

  template <typename Method, typename... Arguments>
  void write(Method method, const Arguments&... arguments) {
    if (streams_) {
      events_ += ((*writer_).*method)(arguments...);
    }
  }

  void apply(Reply& reply, PromptDone& done) {
    reply.usage = {.prompt_tokens = done.prompt_tokens, .cached_tokens = done.cached_tokens};
    write(&Writer::begin, reply);
    forget_sent_scores(reply);
  }

  static void apply(Reply& reply, ScoredToken& token) { reply.tokens.push_back(std::move(token)); }

  static void apply(Reply& reply, std::vector<float>& embedding) {
    reply.embeddings.push_back(std::move(embedding));
  }

  void apply(Reply& reply, Part& delta) {
    const std::string text = std::exchange(delta.text, {});
    if (reply.parts.empty() || reply.parts.back().kind != delta.kind ||
        reply.parts.back().call_index != delta.call_index) {
      close_part(reply);
      reply.parts.push_back(std::move(delta));
      write(&Writer::open, reply);
    }
    if (!text.empty()) {
      reply.parts.back().text += text;
      write(&Writer::extend, reply, text);
      forget_sent_scores(reply);
    }
  }

  void apply(Reply& reply, Sound& sound) {
    if (!streams_) {
      reply.sound += sound.pcm;
    } else if (!sound.pcm.empty()) {
      write(&Writer::speak, reply, sound.pcm);
    }
  }

  void forget_sent_scores(Reply& reply) {
    for (; streams_ && reply.streamed_tokens < reply.tokens.size(); ++reply.streamed_tokens) {
      sent_scores_ += std::exchange(reply.tokens[reply.streamed_tokens].likeliest, {}).size();
    }
  }

  void apply(Reply& reply, Ending& ending) {
    if (ending.error) {
      std::rethrow_exception(ending.error);
    }
    reply.reason = ending.reason;
    reply.usage = ending.usage;
    reply.stop_string = std::move(ending.stop_string);
    close_part(reply);
    write(&Writer::finish, reply);
    forget_sent_scores(reply);
    ++finished_;
  }

  void close_part(const Reply& reply) {
    if (!reply.parts.empty()) {
      write(&Writer::close, reply);
    }
  }

  void complete() {
    if (streams_) {
      exchange_->stream(writer_->end(replies_));
      exchange_->end_stream();
    } else {
      exchange_->respond({.body = writer_->whole(replies_).text()});
    }
  }

  /// Lets go of the replies first, since memory may be what ran out.
  void fail(const std::exception_ptr& error) {
    {
      const std::scoped_lock lock(mutex_);
      failure_ = error;
      inbox_ = Updates();
    }
    replies_.clear();
    cancel();
    const http::Fault fault = fault_from(error);
    if (streams_) {
      exchange_->stream(std::move(events_) + writer_->fail(fault));
      exchange_->end_stream();
    } else {
      exchange_->respond(fault.response());
    }
  }

  Service& service_;
  std::shared_ptr<http::Exchange> exchange_;
  bool streams_;
  bool is_quick_ = false;
  std::vector<RequestId> requests_;

  std::mutex mutex_;  ///< Guards this group.
  Updates inbox_;
  std::size_t held_scores_ = 0;
  std::exception_ptr failure_;
  bool urgent_ = false;  ///< The inbox holds what must not wait for more events.
  /// A delivery is due or running. It starts true, so that nothing is sent until every request has
  /// been accepted, and stays so after the last.
  bool delivering_ = true;

  // For the delivery that is running.
  std::unique_ptr<Writer> writer_;
  std::vector<Reply> replies_;
  std::size_t finished_ = 0;
  std::size_t sent_scores_ = 0;
  std::string events_;
};

}  // namespace

void answer(const Call& call, const Requests& requests, std::unique_ptr<Writer> writer) {
  std::make_shared<Relay>(call, std::move(writer))->start(requests.list, requests.replies_each);
}

void answer(const Call& call, std::span<const Request> requests, std::unique_ptr<Writer> writer) {
  std::make_shared<Relay>(call, std::move(writer))->start(requests, 1);
}

}  // namespace kamerton::server
