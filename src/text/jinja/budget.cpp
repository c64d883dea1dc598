#include "text/jinja/budget.h"

#include "base/units.h"

namespace kamerton::jinja {
namespace {

// Some templates take steps by the square of the number of messages.
constexpr std::uint64_t most_steps = 100'000'000;
constexpr std::size_t most_bytes = std::size_t{128} << 20U;

Budget*& current_budget() {
  thread_local Budget* budget = nullptr;
  return budget;
}

}  // namespace

Budget::Budget() {
  KAMERTON_ASSERT(current_budget() == nullptr);
  current_budget() = this;
}

Budget::~Budget() {
  current_budget() = nullptr;
}

void Budget::spend(std::uint64_t steps) {
  Budget* const budget = current_budget();
  if (budget == nullptr) {
    return;
  }
  if (steps > most_steps - budget->steps_) {
    throw Fault("rendering takes more than {} steps; shorten the conversation or mend the template",
                most_steps);
  }
  budget->steps_ += steps;
}

Allocation::Allocation() : budget_(current_budget()) {}

Allocation::~Allocation() {
  if (budget_ != nullptr) {
    budget_->bytes_ -= bytes_;
  }
}

void Allocation::grow(std::size_t bytes) {
  if (budget_ == nullptr) {
    return;
  }
  if (bytes > most_bytes - budget_->bytes_) {
    throw Fault("rendering needs more than {}; shorten the conversation or mend the template",
                format_bytes(most_bytes));
  }
  Budget::spend_on_bytes(bytes);
  budget_->bytes_ += bytes;
  bytes_ += bytes;
}

}  // namespace kamerton::jinja
