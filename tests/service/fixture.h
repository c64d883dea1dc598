#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/fake_device.h"
#include "models/tiny_model.h"
#include "service/service.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::test {

using Tokens = std::vector<Token>;

inline Tokens operator+(Tokens left, const Tokens& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

inline Conversation say(std::string content) {
  return {.messages = {{.content = std::move(content)}}};
}

/// Gathers a request's events.
struct Reply {
  void operator()(const Event& event) {
    EXPECT_FALSE(finished) << "an event came after the last";
    if (const auto* delta = std::get_if<TextDelta>(&event)) {
      (delta->reasoning ? reasoning : content) += delta->text;
      deltas.emplace_back(delta->text);
    } else if (const auto* call = std::get_if<ToolCallDelta>(&event)) {
      calls.resize(call->index + 1);
      calls.back().id += call->id;
      calls.back().name += call->name;
      calls.back().arguments += call->arguments;
    } else if (const auto* token = std::get_if<TokenChosen>(&event)) {
      chosen.push_back(token->chosen);
      likeliest.emplace_back(token->likeliest.begin(), token->likeliest.end());
    } else if (const auto* embedded = std::get_if<Embedded>(&event)) {
      EXPECT_EQ(embedded->index, std::ssize(embeddings));
      embeddings.emplace_back(embedded->values.begin(), embedded->values.end());
    } else if (const auto* last = std::get_if<Finished>(&event)) {
      finished = *last;
      stop_string = last->stop_string;
    }
  }

  [[nodiscard]] int cached() const { return finished.value().usage.cached_tokens; }

  std::string content;
  std::string reasoning;
  std::vector<std::string> deltas;
  std::vector<ToolCall> calls;
  std::vector<TokenProbability> chosen;
  std::vector<std::vector<TokenProbability>> likeliest;
  std::vector<std::vector<float>> embeddings;
  std::optional<Finished> finished;
  std::string stop_string;
};

inline void finish_all(Service& service) {
  while (!service.idle()) {
    service.step();
  }
}

inline Reply answer(Service& service, const Request& request) {
  Reply reply;
  service.submit(request, std::ref(reply));
  finish_all(service);
  return reply;
}

}  // namespace kamerton::test
