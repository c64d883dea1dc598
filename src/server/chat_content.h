#pragma once

#include <string>

#include "server/call.h"
#include "text/chat/conversation.h"

/// The content of messages, in the parts of any chat dialect. All throw ArgumentError, naming the
/// field.
namespace kamerton::server {

/// A string, nothing, or a list of parts that all hold text.
std::string read_text(const Field& content);

/// Adds to a message a string, nothing, or a list of parts that the model can read.
void read_content(const Call& call, const Field& content, ChatMessage& message);
/// Adds one such part.
void read_part(const Call& call, const Field& part, ChatMessage& message);

/// Adds what a tool returned, with a note in place of each part that the model cannot read. The
/// client did not choose those, and will send them again with every turn.
void read_tool_result(const Call& call, const Field& content, ChatMessage& message);

/// Adds a list of images, each a string of base64.
void read_images(const Call& call, const Field& list, ChatMessage& message);

/// A list of strings of base64, which are images or recordings, whichever the model takes.
std::vector<Attachment> read_media(const Call& call, const Field& list);

}  // namespace kamerton::server
