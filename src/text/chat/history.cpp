#include "text/chat/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string_view>
#include <utility>

#include "text/chat/attachments.h"

namespace kamerton {
namespace {

using Messages = std::vector<ChatMessage>;

constexpr std::string_view id_letters =
    "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
constexpr std::size_t id_length = 9;
constexpr std::string_view user_filler = "Continue.";

enum class Turn { system, user, reply, empty_reply, call, two_calls, result };

/// Whether a history of these turns renders, with every text and call in its place.
bool renders_whole(const TrialRenderer& render, std::initializer_list<Turn> turns,
                   std::string_view id_prefix = "probe000") {
  std::vector<std::string> marks;
  const auto mark = [&] { return marks.emplace_back(fmt::format("Mark{}", marks.size())); };
  int calls = 0;
  int results = 0;
  Messages messages;
  for (const Turn turn : turns) {
    ChatMessage& message = messages.emplace_back(ChatMessage{.role = Role::assistant});
    if (turn == Turn::call || turn == Turn::two_calls) {
      message.tool_calls.resize(turn == Turn::call ? 1 : 2);
      for (ToolCall& call : message.tool_calls) {
        call = {fmt::format("{}{}", id_prefix, calls++), "probe",
                fmt::format(R"({{"text": "{}"}})", mark())};
      }
    } else if (turn == Turn::result) {
      message = {.role = Role::tool,
                 .content = mark(),
                 .tool_call_id = fmt::format("{}{}", id_prefix, results++),
                 .name = "probe"};
    } else if (turn == Turn::reply) {
      message.content = mark();
    } else if (turn != Turn::empty_reply) {
      message = {turn == Turn::user ? Role::user : Role::system, mark()};
    }
  }
  const std::string prompt = render(messages).value_or("");
  std::size_t position = 0;
  for (const std::string& each : marks) {
    position = prompt.find(each, position);
  }
  return position != std::string::npos;
}

bool instructs(const ChatMessage& message) {
  return message.role == Role::system || message.role == Role::developer;
}

/// Whether a tool's result may come next.
bool awaits_results(const Messages& messages) {
  return !messages.empty() &&
         (messages.back().role == Role::tool || !messages.back().tool_calls.empty());
}

/// Qwen's templates do not count a tool's result that a client sent in the user's name.
bool is_query(const ChatMessage& message) {
  return message.role == Role::user && !(message.content.starts_with("<tool_response>") &&
                                         message.content.ends_with("</tool_response>"));
}

/// Always the same for one id, so that a history renders alike from turn to turn.
std::string short_id(std::string_view id) {
  if (id.size() == id_length && id.find_first_not_of(id_letters) == std::string_view::npos) {
    return std::string(id);
  }
  std::uint64_t hash = 0xCBF29CE484222325;  // FNV-1a
  for (const char byte : id) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  }
  std::string letters;
  for (; letters.size() < id_length; hash /= id_letters.size()) {
    letters += id_letters[hash % id_letters.size()];
  }
  return letters;
}

/// Calls and results that have no id are paired in their order.
void shorten_ids(Messages& messages) {
  int unnamed = 0;
  std::deque<std::string> unanswered;
  for (ChatMessage& message : messages) {
    if (message.role != Role::tool) {
      unanswered.clear();
    } else if (message.tool_call_id.empty() && !unanswered.empty()) {
      message.tool_call_id = std::move(unanswered.front());
      unanswered.pop_front();
    } else {
      message.tool_call_id = short_id(message.tool_call_id);
    }
    for (ToolCall& call : message.tool_calls) {
      call.id = short_id(call.id.empty() ? std::to_string(unnamed++) : call.id);
      unanswered.push_back(call.id);
    }
  }
}

bool has_attachments(const ChatMessage& message) {
  return !message.attachments.empty();
}

/// Each call gets a message of its own, which its results follow. Attachments keep their order, so
/// where results have any, it is the calls that move.
void append_single_calls(ChatMessage message, std::span<ChatMessage> results, Messages& adapted) {
  std::vector<ToolCall> calls = std::exchange(message.tool_calls, {});
  const bool results_stay = std::ranges::any_of(results, has_attachments);
  if (results_stay) {
    std::ranges::stable_sort(calls, {}, [&](const ToolCall& call) {
      return std::ranges::find(results, call.id, &ChatMessage::tool_call_id) - results.begin();
    });
  }
  std::map<std::string, std::size_t> places;
  for (std::size_t index = 0; index < calls.size(); ++index) {
    places.emplace(calls[index].id, index);
  }
  std::vector<Messages> answers(calls.size());
  for (std::size_t index = 0, call = 0; index < results.size(); ++index) {
    const auto place = places.find(results[index].tool_call_id);
    const bool named = place != places.end() && places.size() == calls.size();
    call = std::max(named ? place->second : std::min(index, calls.size() - 1),
                    results_stay ? call : 0);
    answers[call].push_back(std::move(results[index]));
  }
  for (std::size_t index = 0; index < calls.size(); ++index) {
    adapted.push_back(std::exchange(message, {.role = Role::assistant}));
    adapted.back().tool_calls.push_back(std::move(calls[index]));
    std::ranges::move(answers[index], std::back_inserter(adapted));
  }
}

Messages with_single_calls(Messages messages) {
  Messages adapted;
  for (auto next = messages.begin(); next != messages.end();) {
    ChatMessage& message = *next++;
    if (message.tool_calls.size() <= 1) {
      adapted.push_back(std::move(message));
      continue;
    }
    const auto results = next;
    next = std::find_if(next, messages.end(),
                        [](const ChatMessage& later) { return later.role != Role::tool; });
    append_single_calls(std::move(message), {results, next}, adapted);
  }
  return adapted;
}

/// A message whose role the template does not take where it stands becomes the user's words, or
/// joins the instructions that open the history.
Messages with_taken_roles(Messages messages, const TemplateQuirks& quirks) {
  const bool lacks_leading_system =
      quirks.lacks_leading_system || (quirks.needs_user_last_for_system && !messages.empty() &&
                                      messages.back().role != Role::user);
  Messages adapted;
  bool last_was_folded = false;
  for (ChatMessage& message : messages) {
    if (message.role == Role::developer && quirks.lacks_developer) {
      message.role = Role::system;
    }
    bool folded = false;
    if (instructs(message) && (adapted.empty() ? lacks_leading_system : quirks.lacks_late_system)) {
      const bool leading = adapted.size() == 1 && instructs(adapted.front());
      message.role = leading ? adapted.front().role : Role::user;
      folded = true;
    } else if (message.role == Role::tool && quirks.needs_call_before_result &&
               !awaits_results(adapted)) {
      message = {.content = std::move(message.content),
                 .attachments = std::move(message.attachments)};
      enclose_content(message, "A tool's result:\n", "");
      folded = true;
    }
    if ((folded || last_was_folded) && !adapted.empty() && adapted.back().role == message.role) {
      append_content(adapted.back(), message);
    } else {
      adapted.push_back(std::move(message));
    }
    last_was_folded = folded;
  }
  return adapted;
}

/// An agent that compacts its history may keep none of the user's messages.
void open_with_user(Messages& messages, const TemplateQuirks& quirks) {
  const auto first = std::ranges::find_if_not(messages, instructs);
  const Role role = first == messages.end() ? Role::user : first->role;
  if (role == Role::tool || (role != Role::user && quirks.needs_user_first) ||
      (quirks.needs_user && std::ranges::none_of(messages, is_query))) {
    messages.insert(first, {Role::user, std::string(user_filler)});
  }
}

/// Calls and their results are part of the assistant's turn, which ends with a reply.
Messages with_turns(Messages messages) {
  Messages adapted;
  for (ChatMessage& message : messages) {
    if (message.role == Role::user && awaits_results(adapted)) {
      adapted.push_back({Role::assistant, "OK."});
    } else if (!message.tool_calls.empty() && !adapted.empty() && !awaits_results(adapted) &&
               adapted.back().role == Role::assistant) {
      // Joined to the calls, the reply's text would be lost by some of these templates.
      adapted.push_back({Role::user, std::string(user_filler)});
    }
    if (!adapted.empty() && adapted.back().role == message.role && !awaits_results(adapted)) {
      append_content(adapted.back(), message);
      append_paragraph(adapted.back().reasoning, message.reasoning);
    } else {
      adapted.push_back(std::move(message));
    }
  }
  return adapted;
}

}  // namespace

void append_paragraph(std::string& text, std::string_view more) {
  text.append(text.empty() || more.empty() ? "" : "\n\n").append(more);
}

TemplateQuirks find_quirks(const TrialRenderer& render) {
  using enum Turn;
  const auto loses = [&](std::initializer_list<Turn> turns) {
    return !renders_whole(render, turns);
  };
  if (loses({user})) {
    return {};
  }
  const bool takes_system = !loses({system, user});
  TemplateQuirks quirks{.lacks_leading_system = !takes_system,
                        .lacks_late_system = loses({user, reply, system, user}),
                        .needs_user_last_for_system = loses({system, user, reply}),
                        .needs_user = loses({reply}) || (takes_system && loses({system})),
                        .needs_user_first = loses({reply, user}),
                        .needs_turns = loses({user, user}),
                        .needs_reply_text = loses({user, empty_reply, user})};
  if (!loses({user, call, result})) {
    quirks.needs_user_first = quirks.needs_user_first || loses({call, result, reply, user});
    quirks.needs_single_calls = loses({user, two_calls, result, result});
    quirks.needs_call_before_result = loses({user, reply, result, reply});
    const ChatMessage wordy{
        Role::assistant, "Content", "Reasoning", {{"probe0000", "probe", "{}"}}};
    quirks.needs_one_text_before_call = !render({{Role::user, "Hello"}, wordy});
    quirks.needs_short_ids = !renders_whole(render, {user, call, result}, "call_with_a_long_id_");
  }
  return quirks;
}

Messages adapt_history(Messages messages, const TemplateQuirks& quirks) {
  if (quirks.needs_reply_text) {
    std::erase_if(messages, [](const ChatMessage& message) {
      return message.role == Role::assistant && message.content.empty() &&
             message.tool_calls.empty() && !has_attachments(message);
    });
  }
  for (ChatMessage& message : messages) {
    if (quirks.needs_one_text_before_call && !message.tool_calls.empty() &&
        !message.reasoning.empty()) {
      if (has_attachments(message)) {
        append_paragraph(message.content, std::exchange(message.reasoning, {}));
      } else {
        append_paragraph(message.reasoning, std::exchange(message.content, {}));
      }
    }
  }
  if (quirks.needs_short_ids) {
    shorten_ids(messages);
  }
  if (quirks.needs_single_calls) {
    messages = with_single_calls(std::move(messages));
  }
  messages = with_taken_roles(std::move(messages), quirks);
  open_with_user(messages, quirks);
  return quirks.needs_turns ? with_turns(std::move(messages)) : std::move(messages);
}

}  // namespace kamerton
