#pragma once

#include <vector>

#include "cli/run/options.h"
#include "cli/run/session.h"

namespace kamerton::cli {

/// Takes messages and commands from the terminal until the user leaves. The options' prompt, if
/// there is one, is the first message, and is never read as a command. `attachments` go with the
/// first message.
void chat_on_terminal(Session& session, const RunOptions& options,
                      std::vector<Attachment> attachments);

}  // namespace kamerton::cli
