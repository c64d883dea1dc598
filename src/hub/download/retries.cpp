#include "hub/download/retries.h"

#include <thread>

#include "base/log.h"

namespace kamerton::hub {

void Retries::wait_after(const TransientError& error) {
  constexpr int most_attempts = 4;
  constexpr std::chrono::milliseconds first_pause(200);
  if (++failures_ == most_attempts || error.retry_after > patience_) {
    throw TransientError(error);
  }
  if (error.retry_after.count() > 0) {
    log::info("the hub is busy, and asks for a wait of {} s", error.retry_after.count());
    std::this_thread::sleep_for(error.retry_after);
  } else {
    log::debug("{}", error.what());
    std::this_thread::sleep_for(first_pause * (1 << (failures_ - 1)));
  }
}

}  // namespace kamerton::hub
