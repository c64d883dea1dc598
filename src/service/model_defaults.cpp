#include "service/model_defaults.h"

#include <cmath>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "formats/gguf/metadata.h"

namespace kamerton {

SamplingOptions sampling_defaults(const Metadata& metadata) {
  const auto key = [](std::string_view name) { return fmt::format("general.sampling.{}", name); };
  const auto read = [&](std::string_view name, float& value, bool must_be_positive = false) {
    value = metadata.get<float>(key(name), value);
    if (!std::isfinite(value) || (must_be_positive && value <= 0)) {
      throw_corrupt(metadata.source(), "{} cannot be {}", key(name), value);
    }
  };
  SamplingOptions options;
  read("temp", options.temperature);
  read("top_p", options.top_p);
  read("min_p", options.min_p);
  read("penalty_repeat", options.repeat_penalty, true);
  options.top_k = metadata.get<std::int32_t>(key("top_k"), options.top_k);
  options.penalty_window =
      metadata.get<std::int32_t>(key("penalty_last_n"), options.penalty_window);

  for (const std::string_view name : {"mirostat", "xtc_probability"}) {
    if (metadata.get<float>(key(name), 0) != 0) {
      log::warning("{} is not applied: Kamerton has no such sampler", key(name));
    }
  }
  if (metadata.contains(key("sequence"))) {
    log::warning("{} is not applied: Kamerton's samplers have a fixed order", key("sequence"));
  }
  return options;
}

}  // namespace kamerton
