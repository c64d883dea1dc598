#include "text/grammar/json_number.h"

#include <algorithm>
#include <string>

#include "text/grammar/regex.h"

namespace kamerton::grammar {
namespace {

constexpr int whole_digits = 20;
constexpr int fraction_digits = 15;

__int128 power_of_ten(int exponent) {
  __int128 power = 1;
  for (; exponent > 0; --exponent) {
    power *= 10;
  }
  return power;
}

std::string digits_of(__int128 number, int count) {
  std::string digits;
  for (; count > 0; --count, number /= 10) {
    digits.insert(digits.begin(), static_cast<char>('0' + static_cast<int>(number % 10)));
  }
  return digits;
}

/// The digit strings from `least` to `most`, which are equally long. The last `places` digits
/// follow a point, and may be left off where they would be zeros.
Pattern digits_between(std::string_view least, std::string_view most, std::size_t places) {
  if (least.empty()) {
    return sequence();
  }
  const Pattern digit = code_point_between('0', '9');
  const auto fraction = static_cast<std::uint32_t>(places);
  const auto remaining = static_cast<std::uint32_t>(least.size() - 1);
  const std::string zeros(remaining, '0');
  const std::string nines(remaining, '9');
  // What follows a first digit that is strictly between those of the bounds.
  const Pattern any_rest =
      remaining < fraction ? repeat(digit, 0, remaining)
                           : sequence(repeat(digit, remaining - fraction, remaining - fraction),
                                      maybe(sequence(literal("."), repeat(digit, 1, fraction))));
  const auto starting = [&](char first, std::string_view low, std::string_view high) {
    return sequence(literal({&first, 1}), digits_between(low, high, places));
  };

  Pattern options = choice();
  char low = least.front();
  char high = most.front();
  if (least.substr(1) != zeros) {
    options.parts.push_back(starting(low, least.substr(1), low == high ? most.substr(1) : nines));
    ++low;
  }
  if (most.substr(1) != nines && low <= high) {
    options.parts.push_back(starting(high--, zeros, most.substr(1)));
  }
  if (low <= high) {
    options.parts.push_back(sequence(
        code_point_between(static_cast<char32_t>(low), static_cast<char32_t>(high)), any_rest));
  }
  if (least.size() == places) {
    options = sequence(literal("."), std::move(options));
  }
  const bool may_stop = least.size() <= places && least.find_first_not_of('0') == std::string::npos;
  return may_stop ? maybe(std::move(options)) : options;
}

}  // namespace

NumberRange::NumberRange(bool integers)
    : places_(integers ? 0 : fraction_digits),
      most_(power_of_ten(whole_digits + places_) - 1),
      least_(-most_) {}

void NumberRange::limit(Side side, std::string_view number, bool exclusive) {
  limited_ = true;
  const bool negative = number.starts_with('-');
  number.remove_prefix(negative ? 1 : 0);
  const std::size_t mark = number.find_first_of("eE");
  std::string digits(number.substr(0, mark));
  int kept = static_cast<int>(std::min(digits.find('.'), digits.size())) + places_;
  kept += mark == std::string_view::npos ? 0 : std::stoi(std::string(number.substr(mark + 1)));
  std::erase(digits, '.');

  const auto whole = static_cast<std::size_t>(std::max(kept, 0));
  const bool exact = digits.find_first_not_of('0', whole) == std::string::npos;
  digits.resize(whole, '0');
  Steps steps = 0;
  for (const char digit : digits) {
    steps = std::min(steps * 10 + (digit - '0'), power_of_ten(whole_digits + places_));
  }
  const Steps floor = negative ? -steps - (exact ? 0 : 1) : steps;
  if (side == Side::lower) {
    least_ = std::max(least_, exact && !exclusive ? floor : floor + 1);
  } else {
    most_ = std::min(most_, exact && exclusive ? floor - 1 : floor);
  }
}

Pattern NumberRange::pattern() const {
  if (!limited_) {
    return read_regex(places_ == 0 ? R"(^(0|-?[1-9]\d{0,19})$)"
                                   : R"(^-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?\d\d?)?$)");
  }
  return choice(magnitudes(std::max<Steps>(least_, 0), most_),
                sequence(literal("-"), magnitudes(std::max<Steps>(-most_, 1), -least_)));
}

Pattern NumberRange::magnitudes(Steps least, Steps most) const {
  Pattern options = choice();
  for (int count = places_ + 1; count <= places_ + whole_digits; ++count) {
    const Steps low = std::max(least, count == places_ + 1 ? 0 : power_of_ten(count - 1));
    const Steps high = std::min(most, power_of_ten(count) - 1);
    if (low <= high) {
      options.parts.push_back(digits_between(digits_of(low, count), digits_of(high, count),
                                             static_cast<std::size_t>(places_)));
    }
  }
  return options;
}

}  // namespace kamerton::grammar
