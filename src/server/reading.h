#pragma once

#include <vector>

#include "server/reply.h"

/// The parts of a request that several dialects share. All throw ArgumentError, naming the field.
namespace kamerton::server {

/// Sampling, limits, stop strings and llama.cpp's `grammar` and `json_schema`, over the server's
/// defaults. Every dialect takes them, under any dialect's names. The options also say who asks:
/// they name the call as their caller, and its key and `cache_salt` as their cache's scope.
ReplyOptions read_options(const Call& call);

/// A list of adapters' ids with their scales, which may be absent.
std::vector<AdapterScale> read_adapters(const Field& list);

/// How many alternatives to show beside each token.
int read_alternative_count(const Field& field);

/// A prompt of text, token ids or both, or llama.cpp's object of text and files; or a list of such
/// prompts.
std::vector<Prompt> read_prompts(const Call& call, const Field& prompt);
std::vector<Token> read_tokens(const Call& call, const Field& list);

/// A request for each prompt, with as many replies to each as the body's `n` asks for.
Requests make_requests(const Call& call, std::vector<Prompt> prompts, const ReplyOptions& options);

}  // namespace kamerton::server
