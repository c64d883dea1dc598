#include "hub/pull.h"

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_source.h"

namespace kamerton::cli {

void pull_command(Arguments arguments) {
  Flags flags(
      "pull",
      "Downloads or repairs a Hugging Face model, converts it if need be, and prints its path.");
  const auto keep = [](const std::filesystem::path& /*path*/) {};
  hub::PullOptions options{.repair = true, .take_draft_head = keep, .take_projector = keep};
  flags.add_text({"MODEL", "TEXT", "OWNER/NAME, OWNER/NAME:TYPE such as :Q4_K_M, or a hub URL"},
                 options.model);
  flags.add_text({"-hf,-hfr,--hf-repo", "MODEL", ""}, options.model);
  add_pull_flags(flags, options);
  flags.add({"--no-mmproj", "", "Leave out its projector, for images or sound"},
            [&](const std::string& /*value*/) { options.take_projector = nullptr; });
  if (!flags.parse(arguments)) {
    return;
  }
  if (options.model.empty()) {
    throw ArgumentError("no model was named; run `kamerton pull OWNER/NAME`");
  }
  output("{}\n", hub::pull_model(options).string());
}

}  // namespace kamerton::cli
