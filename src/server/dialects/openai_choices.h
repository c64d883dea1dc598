#pragma once

#include <string>

#include "server/reply.h"

namespace kamerton::server::openai {

/// What chat and text completions share: each reply is a choice, in a list with the usage.
class ChoiceWriter : public Writer {
 public:
  struct Names {
    std::string_view id_prefix;
    std::string_view whole;
    std::string_view chunk;
  };

  ChoiceWriter(const Call& call, const Names& names, bool scores);

  Json whole(Replies replies) final;
  std::string finish(const Reply& reply) final;
  std::string end(Replies replies) final;

 protected:
  /// A choice's own members, for the whole reply and for a stream's last chunk.
  virtual Object whole_choice(const Reply& reply) = 0;
  virtual Object last_choice() = 0;
  /// The `logprobs` of the reply's tokens, from the one at `first`.
  virtual Json scores(const Reply& reply, std::size_t first) = 0;

  /// A chunk with one choice. With `has_text`, it carries the scores of the text's tokens.
  std::string chunk(const Reply& reply, Object choice, bool has_text);
  [[nodiscard]] const Tokenizer& tokenizer() const { return model_.tokenizer; }

 private:
  [[nodiscard]] Object envelope(std::string_view object, const Array& choices) const;
  Object& complete(Object& choice, const Reply& reply, std::size_t first_token, bool finished);

  const ServedModel& model_;
  Names names_;
  std::string id_;
  std::int64_t created_ = unix_time();
  bool scores_;
  bool include_usage_;
};

}  // namespace kamerton::server::openai
