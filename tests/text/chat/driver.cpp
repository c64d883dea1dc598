// Usage: chat_driver VOCABULARY.gguf
// Each line of stdin has a "template" and either "variables" for Jinja alone or the fields of a
// Conversation. Each answer has the "text" and the parts of it that are the "user"'s.

#include "text/driver.h"

#include <map>

#include "text/chat/chat_template.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::test {
namespace {

Conversation read_conversation(const Json& request) {
  Conversation conversation{.tools = request.at("tools"),
                            .template_arguments = request.at("arguments"),
                            .end = request.at("end"),
                            .placeholder = request.value("placeholder", "")};
  for (const Json& fields : request.at("messages")) {
    ChatMessage message{.role = fields.at("role"),
                        .content = fields.at("content"),
                        .reasoning = fields.value("reasoning_content", ""),
                        .tool_call_id = fields.value("tool_call_id", ""),
                        .name = fields.value("name", "")};
    for (const Json& call : fields.at("tool_calls")) {
      message.tool_calls.push_back({call.at(0), call.at(1), call.at(2)});
    }
    for (const std::size_t offset : fields.value("images", std::vector<std::size_t>())) {
      message.attachments.push_back({.offset = offset});
    }
    conversation.messages.push_back(message);
  }
  return conversation;
}

MarkedText render(const Json& request, const Tokenizer& tokenizer) {
  const std::string source = request.at("template");
  if (!request.contains("variables")) {
    static std::map<std::string, ChatTemplate> templates;
    return templates.try_emplace(source, source, "template", tokenizer)
        .first->second.render(read_conversation(request));
  }
  const std::string variables = request.at("variables");
  return jinja::Template(source, "template")
      .render(jinja::parse_json(variables, Origin::user, "variables").as_dict());
}

}  // namespace

Answer make_answer(const Tokenizer& tokenizer) {
  return [&](const Json& request) {
    const MarkedText prompt = render(request, tokenizer);
    std::vector<std::string> user;
    for (const auto& [begin, end] : prompt.user_ranges()) {
      user.push_back(prompt.text().substr(begin, end - begin));
    }
    return Json{{"text", prompt.text()}, {"user", user}};
  };
}

}  // namespace kamerton::test
