#include <mutex>
#include <variant>

#include "base/overloaded.h"
#include "server/reply.h"
#include "service/service.h"

namespace kamerton::server {
namespace {

struct Ending {
  FinishReason reason;
  Usage usage;
  std::exception_ptr error;
  std::string stop_string;
};

/// An event that owns its data.
using Update = std::variant<PromptDone, ScoredToken, Part, std::vector<float>, Ending>;

Update copy_of(const Event& event) {
  return std::visit(
      Overloaded{
          [](const PromptDone& done) -> Update { return done; },
          [](const TokenChosen& token) -> Update {
            return ScoredToken{token.chosen, {token.likeliest.begin(), token.likeliest.end()}};
          },
          [](const TextDelta& delta) -> Update {
            return Part{delta.reasoning ? Part::Kind::reasoning : Part::Kind::content,
                        std::string(delta.text)};
          },
          [](const ToolCallDelta& delta) -> Update {
            return Part{Part::Kind::tool_call, std::string(delta.arguments), delta.index,
                        std::string(delta.id), std::string(delta.name)};
          },
          [](const Embedded& embedded) -> Update {
            return std::vector(embedded.values.begin(), embedded.values.end());
          },
          [](const Finished& end) -> Update {
            return Ending{end.reason, end.usage, end.error, std::string(end.stop_string)};
          }},
      event);
}

/// Takes events from the engine's thread, for which every request waits, to the network's, where
/// they are put into words.
class Relay : public std::enable_shared_from_this<Relay> {
 public:
  Relay(const Call& call, std::size_t count, std::unique_ptr<Writer> writer)
      : service_(call.model.service),
        exchange_(call.exchange),
        streams_(call.body["stream"].boolean_or(false)),
        writer_(std::move(writer)),
        replies_(count) {}

  void start(std::span<const Request> requests) {
    const auto self = shared_from_this();
    try {
      for (const Request& request : requests) {
        const auto index = static_cast<int>(requests_.size());
        replies_[index].index = index;
        requests_.push_back(service_.submit(
            request, [self, index](const Event& event) { self->receive(index, event); }));
      }
    } catch (...) {
      cancel();
      throw;
    }
    exchange_->defer([self] {
      self->exchange_->on_abandon([self] { self->cancel(); });
      self->deliver();
    });
  }

 private:
  void cancel() {
    for (const RequestId id : requests_) {
      service_.cancel(id);
    }
  }

  void receive(int index, const Event& event) {
    const std::scoped_lock lock(mutex_);
    inbox_.emplace_back(index, copy_of(event));
    const bool urgent = streams_ || std::holds_alternative<Finished>(event);
    if (urgent && !std::exchange(delivery_due_, true)) {
      exchange_->defer([self = shared_from_this()] { self->deliver(); });
    }
  }

  void deliver() {
    std::vector<std::pair<int, Update>> updates;
    {
      const std::scoped_lock lock(mutex_);
      updates.swap(inbox_);
      delivery_due_ = false;
    }
    for (auto& [index, update] : updates) {
      Reply& reply = replies_[index];
      if (!over_) {
        std::visit([&](auto& content) { apply(reply, content); }, update);
      }
    }
    if (streams_) {
      exchange_->stream(std::exchange(events_, {}));
      if (over_) {
        exchange_->end_stream();
      }
    }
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
      reply.streamed_tokens = reply.tokens.size();
    }
  }

  void apply(Reply& reply, Ending& ending) {
    if (ending.error) {
      fail(fault_from(ending.error));
      return;
    }
    reply.reason = ending.reason;
    reply.usage = ending.usage;
    reply.stop_string = std::move(ending.stop_string);
    close_part(reply);
    write(&Writer::finish, reply);
    over_ = ++finished_ == replies_.size();
    if (over_ && streams_) {
      write(&Writer::end, replies_);
    } else if (over_) {
      exchange_->respond({.body = writer_->whole(replies_).text()});
    }
  }

  void close_part(const Reply& reply) {
    if (!reply.parts.empty()) {
      write(&Writer::close, reply);
    }
  }

  void fail(const http::Fault& fault) {
    over_ = true;
    cancel();
    write(&Writer::fail, fault);
    if (!streams_) {
      exchange_->respond(fault.response());
    }
  }

  Service& service_;
  std::shared_ptr<http::Exchange> exchange_;
  bool streams_;
  std::unique_ptr<Writer> writer_;
  std::vector<RequestId> requests_;

  std::mutex mutex_;
  std::vector<std::pair<int, Update>> inbox_;
  bool delivery_due_ = true;  ///< So that nothing is sent until every request has been accepted.

  std::vector<Reply> replies_;
  std::size_t finished_ = 0;
  bool over_ = false;
  std::string events_;
};

}  // namespace

void answer(const Call& call, std::span<const Request> requests, std::unique_ptr<Writer> writer) {
  std::make_shared<Relay>(call, requests.size(), std::move(writer))->start(requests);
}

}  // namespace kamerton::server
