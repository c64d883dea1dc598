#pragma once

#include <optional>
#include <string>

#include "cli/flags.h"
#include "cli/projector_flags.h"
#include "cli/sampling_flags.h"
#include "cli/speculation_flags.h"
#include "service/request.h"
#include "text/chat/chat_template.h"
#include "text/chat/template_arguments.h"

namespace kamerton::cli {

/// The flags that shape replies, for `run` and `serve`.
struct ReplySettings {
  std::string template_file;
  std::string template_source;  ///< In place of that: Jinja, from --chat-template.
  /// What `reasoning` says, and over that `given_arguments`. The flags keep it so.
  std::string template_arguments;
  std::string given_arguments;
  ReasoningSettings reasoning;

  /// All but the sampling settings, whose defaults depend on the model.
  ReplyOptions reply;
  bool legacy_reasoning = false;  ///< A streamed reply keeps its reasoning in the content.
  SamplingFlags sampling;
  SpeculationFlags speculation;
  ProjectorFlags projector;

  void add_reply_flags(Flags& flags);
  /// The model's own file. Its MTP head and its projector come too, if they are wanted.
  [[nodiscard]] std::filesystem::path resolve_model(const ModelSource& source);
  /// Sets `reply.sampling` to the model's defaults, as the flags change them.
  void settle_sampling(const Metadata& metadata);
  [[nodiscard]] std::optional<ChatTemplate> load_template(const Metadata& metadata,
                                                          const Tokenizer& tokenizer) const;
};

}  // namespace kamerton::cli
