#include "cli/projector_flags.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/log.h"
#include "cli/values.h"

namespace kamerton::cli {

void ProjectorFlags::add_flags(Flags& flags) {
  using Value = const std::string&;
  const auto add_tokens = [&](const char* name, const char* help, int& target) {
    // As in llama.cpp, -1 leaves it to the model.
    flags.add({name, "N", help}, [&target](Value value) {
      constexpr int most = 1 << 16;
      target = std::max(static_cast<int>(parse_integer(value, -1, most)), 0);
    });
  };
  flags.section("Images and sound");
  flags.add_text(
      {"-mm,--mmproj", "FILE", "The model's projector (default: the one that -hf finds)"}, named_);
  flags.add({.names = "--mmproj-auto",
             .help = "Look for a projector beside -m too, or use none",
             .opposites = "--no-mmproj,--no-mmproj-auto"},
            [this](Value value) { automatic_ = parse_bool(value); });
  flags.add_toggle("--mmproj-offload", "--no-mmproj-offload",
                   "Run it where the model runs (default), or on the CPU", offloads_);
  flags.add({"-mmdev,--mmproj-device", "NAME", "Run it on this device"},
            [this](Value value) { devices_ = {value == "none" ? "CPU" : value}; });
  add_tokens("--image-min-tokens", "Enlarge an image to this many (default: the model's)",
             options_.least_image_tokens);
  add_tokens("--image-max-tokens", "Shrink an image to this many (default: the model's)",
             options_.most_image_tokens);
}

void ProjectorFlags::set_needed(bool needed) {
  if (named_.empty() && !automatic_) {
    automatic_ = needed;
  }
}

void ProjectorFlags::ask(Companions& companions) {
  if (options_.most_image_tokens > 0 && options_.least_image_tokens > options_.most_image_tokens) {
    throw ArgumentError("--image-min-tokens is more than --image-max-tokens");
  }
  if (automatic_ != false && file().empty()) {
    companions.projector = &found_;
    companions.searches_folder = automatic_.has_value();
  }
}

std::filesystem::path ProjectorFlags::file() const {
  if (automatic_ == false) {
    return {};
  }
  return named_.empty() ? found_ : std::filesystem::path(named_);
}

void ProjectorFlags::apply(const OpenedModel& model, LoadOptions& load) const {
  std::filesystem::path path = file();
  if (named_.empty() && model.model.embeds()) {
    path.clear();
  }
  if (named_.empty() && !path.empty()) {
    try {
      const GgufFile file = GgufFile::open_projector(path);
      std::ignore =
          open_projector(file.metadata(), file.tensors(), model.file.metadata(), options_);
    } catch (const ArgumentError&) {
      throw;  // It is about a flag.
    } catch (const Error& error) {
      log::warning("the model takes only text, since {}; --no-mmproj skips its projector",
                   error.what());
      path.clear();
    }
  }
  if (path.empty() && !named_.empty()) {
    notice("--mmproj has no effect beside --no-mmproj");
  } else if (path.empty() && (options_.least_image_tokens > 0 || options_.most_image_tokens > 0 ||
                              !devices_.empty())) {
    notice("the flags for images have no effect, since there is no projector; see --mmproj");
  }
  load.projector_file = path;
  load.projector = options_;
  load.projector_devices = offloads_ ? devices_ : std::vector<std::string>{"CPU"};
}

}  // namespace kamerton::cli
