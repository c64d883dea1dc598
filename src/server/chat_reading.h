#pragma once

#include <initializer_list>
#include <string_view>

#include "server/call.h"

/// The parts of a chat request that the dialects share. All throw ArgumentError, naming the field.
namespace kamerton::server {

/// Holds a reply to the format {"type": "text" | "json_object" | "json_schema"}, if there is one.
/// With no type, a format is its schema if it has one, and else text.
void read_format(const Field& format, ReplyOptions& options);

/// As `read_options`, with `format`, and the budget for reasoning under any dialect's name.
ReplyOptions read_chat_options(const Call& call, const Field& format);

Role read_role(const Field& role);

/// Completes a conversation whose messages and tools have been read.
void complete_conversation(const Call& call, Conversation& conversation);

/// Refuses any of these fields that asks for something: one that is not false or an empty list.
void refuse_fields(const Field& object, std::initializer_list<std::string_view> keys,
                   std::string_view reason);

}  // namespace kamerton::server
