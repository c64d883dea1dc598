#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "service/request.h"
#include "text/chat/chat_template.h"

namespace kamerton::cli {

/// The flags that shape replies, for `run` and `serve`.
struct ReplySettings {
  std::string template_file;
  std::string template_arguments;

  /// All but the sampling settings, whose defaults depend on the model.
  ReplyOptions reply;
  std::vector<std::function<void(SamplingOptions&)>> sampling_changes;

  void add_reply_flags(Flags& flags);
  /// Sets `reply.sampling` to the model's defaults, as the flags change them.
  void settle_sampling(const Metadata& metadata);
  [[nodiscard]] std::optional<ChatTemplate> load_template(const Metadata& metadata,
                                                          const Tokenizer& tokenizer) const;
};

}  // namespace kamerton::cli
