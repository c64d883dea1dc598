#include "server/call.h"

#include <ctime>
#include <map>
#include <mutex>
#include <new>
#include <random>
#include <set>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "service/service.h"

namespace kamerton::server {

Field RawCall::json() const {
  if (request.method == "POST") {
    return Field::parse(request.body);
  }
  Object fields;
  for (const auto& [name, value] : std::map(request.query.begin(), request.query.end())) {
    if (name != "autoload") {
      fields.add(name, value);
    }
  }
  return Field::parse(fields.text());
}

Wish RawCall::wish(std::string name, Need need) const {
  Wish wish{name.empty() ? request.parameter("model").value_or("") : std::move(name), need};
  wish.is_live = request.inflow != nullptr;
  if (const std::optional<std::string> autoload = request.parameter("autoload")) {
    wish.autoload = autoload == "true" || autoload == "1";
  }
  return wish;
}

bool takes(const ModelStatus& status, MediaKind kind) {
  if (status.served) {
    return status.served->language != nullptr && status.served->language->service.takes(kind);
  }
  const hub::ProjectorSummary& projector = status.offer->projector;
  return kind == MediaKind::image ? projector.sees : projector.hears;
}

http::Fault fault_from(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Refusal& refusal) {
    return refusal.fault();
  } catch (const ContextOverflowError& overflow) {
    return {
        .message = overflow.what(),
        .code = "context_length_exceeded",
        .details = {{"n_prompt_tokens", overflow.prompt_tokens()}, {"n_ctx", overflow.context()}}};
  } catch (const ArgumentError& mistake) {
    return {.message = mistake.what()};
  } catch (const UnsupportedError& mistake) {
    return {.message = mistake.what(), .code = "unsupported"};
  } catch (const BusyError& busy) {
    return {http::Status::unavailable, busy.what()};
  } catch (const std::bad_alloc&) {
    return http::out_of_memory();
  } catch (const std::exception& failure) {
    log::error("a request failed: {}", http::fit_for_log(failure.what()));
    return {http::Status::internal_error, failure.what()};
  }
}

void note_unused(std::string_view kind, std::string_view name) {
  constexpr std::size_t max_notes = 100;
  static std::mutex mutex;
  static std::set<std::string> noted;
  const std::string note = fmt::format("{} {} has no effect", kind, quote(name));
  const std::scoped_lock lock(mutex);
  if (noted.size() < max_notes && noted.insert(note).second) {
    log::write(log::Level::info, note);
  }
}

void note_unread(const Field& body) {
  for (const std::string& key : body.unread()) {
    note_unused("the request field", key);
  }
}

std::string new_id(std::string_view prefix) {
  constexpr std::string_view letters = "0123456789abcdefghijklmnopqrstuvwxyz";
  constexpr int length = 24;
  thread_local std::mt19937_64 random(std::random_device{}() ^ (unix_time() << 32));
  std::string id(prefix);
  for (int count = 0; count < length; ++count) {
    id += letters[random() % letters.size()];
  }
  return id;
}

std::int64_t unix_time() {
  return std::time(nullptr);
}

}  // namespace kamerton::server
