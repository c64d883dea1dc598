#include "engine/cache/transfer.h"

#include <new>
#include <utility>

#include "base/error.h"

namespace kamerton {

Transfer::Transfer(std::function<bool()> copy) : copy_(std::move(copy)) {}

void Transfer::cancel() {
  settle(false);
  wait();
}

bool Transfer::over(std::chrono::milliseconds patience) const {
  return outcome_.wait_for(patience) == std::future_status::ready;
}

void Transfer::settle(bool wanted) {
  if (claimed_.exchange(true)) {
    return;
  }
  // What the copy holds is freed here, on the thread that ran it.
  const std::function<bool()> copy = std::exchange(copy_, nullptr);
  try {
    promise_.set_value(!wanted ? Outcome::cancelled : (copy() ? Outcome::done : Outcome::damaged));
  } catch (const std::bad_alloc&) {
    promise_.set_value(Outcome::starved);
  } catch (const ResourceError&) {
    promise_.set_value(Outcome::starved);
  } catch (...) {
    promise_.set_exception(std::current_exception());
  }
}

TransferQueue::TransferQueue() : thread_([this] { work(); }) {}

TransferQueue::~TransferQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

std::shared_ptr<Transfer> TransferQueue::add(std::function<bool()> copy) {
  auto transfer = std::make_shared<Transfer>(std::move(copy));
  {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(transfer);
  }
  changed_.notify_one();
  return transfer;
}

void TransferQueue::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !waiting_.empty(); });
    if (waiting_.empty()) {
      return;
    }
    const std::shared_ptr<Transfer> transfer = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    transfer->run();
  }
}

}  // namespace kamerton
