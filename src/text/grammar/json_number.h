#pragma once

#include <string_view>

#include "text/grammar/pattern.h"

namespace kamerton::grammar {

/// The JSON numbers between two bounds, with up to 20 digits before the point and 15 after it.
class NumberRange {
 public:
  enum class Side { lower, upper };

  explicit NumberRange(bool integers);

  /// `number` is in JSON's notation.
  void limit(Side side, std::string_view number, bool exclusive);

  /// Exponents appear only if there is no bound.
  [[nodiscard]] Pattern pattern() const;

 private:
  /// A count of the smallest steps: ones for integers, else the last place after the point.
  using Steps = __int128;

  [[nodiscard]] Pattern magnitudes(Steps least, Steps most) const;

  int places_;
  bool limited_ = false;
  Steps most_;
  Steps least_;
};

}  // namespace kamerton::grammar
