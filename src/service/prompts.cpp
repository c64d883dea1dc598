#include "service/prompts.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/log.h"
#include "base/overloaded.h"
#include "text/chat/attachments.h"
#include "text/chat/named_templates.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tools/plain_tools.h"

namespace kamerton {
namespace {

using Tokens = std::vector<Token>;

/// Claude Code opens its system prompt with this line, and changes a value in it for each request.
constexpr std::string_view billing_header = "x-anthropic-billing-header:";

constexpr std::string_view chatml_turn_end = "<|im_end|>";

struct InfillSpellings {
  std::string_view prefix;
  std::string_view suffix;
  std::string_view middle;
  std::string_view repository;
  std::string_view file;
};

constexpr std::array<InfillSpellings, 6> infill_spellings{{
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"},
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"},
    {"<fim-prefix>", "<fim-suffix>", "<fim-middle>", "<fim-repo>", "<fim-file>"},
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "", ""},
    {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "", ""},
    {" <PRE>", " <SUF>", " <MID>", "", ""},
}};

/// The bytes of the billing header that a conversation opens with, line breaks included.
std::size_t billing_header_length(const Conversation& conversation) {
  if (conversation.messages.empty() || conversation.messages.front().role != Role::system) {
    return 0;
  }
  const std::string& text = conversation.messages.front().content;
  return text.starts_with(billing_header)
             ? std::min(text.find_first_not_of('\n', text.find('\n')), text.size())
             : 0;
}

}  // namespace

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template,
                             const OpenedProjector* projector)
    : tokenizer_(tokenizer),
      lacks_template_(!chat_template),
      chat_template_(chat_template ? std::move(*chat_template)
                                   : ChatTemplate(find_chat_format("chatml").value().source(),
                                                  "ChatML", tokenizer)) {
  if (projector != nullptr) {
    media_.emplace(*projector, tokenizer);
  }
}

void PromptEncoder::check_kinds(std::span<const Attachment* const> attachments) const {
  for (const Attachment* attachment : attachments) {
    if (!takes(attachment->kind)) {
      throw UnsupportedError("{} is {}, which this model cannot take: {}", attachment->name,
                             attachment->kind == MediaKind::image ? "an image" : "a recording",
                             media_ ? "its projector is for another kind of input"
                                    : "it was loaded with no projector (an mmproj file)");
    }
  }
}

std::vector<std::string> PromptEncoder::turn_ends(const Prompt& prompt) const {
  if (lacks_template_ && std::holds_alternative<Conversation>(prompt)) {
    return {std::string(chatml_turn_end)};
  }
  return {};
}

MarkedText PromptEncoder::render(const Conversation& conversation) const {
  if (lacks_template_) {
    std::call_once(lack_logged_, [] {
      log::warning("the model has no chat template, so chats are written in ChatML");
    });
  }
  const std::size_t header = billing_header_length(conversation);
  const std::vector<const Attachment*> attachments = attachments_of(conversation.messages);
  check_kinds(attachments);
  if (attachments.empty() && header == 0) {
    return render_with_tools(chat_template_, conversation);
  }
  Conversation changed = conversation;
  ChatMessage& first = changed.messages.front();
  first.content.erase(0, header);
  for (Attachment& attachment : first.attachments) {
    attachment.offset -= std::min(attachment.offset, header);
  }
  changed.placeholder = media_ ? media_->description().placeholder : "";
  return render_with_tools(chat_template_, changed);
}

ToolFormat PromptEncoder::tool_format() const {
  return tool_format_of(chat_template_);
}

EncodedPrompt PromptEncoder::encode(const Prompt& prompt, const ReplyOptions& reply,
                                    int context) const {
  const int room = context - std::clamp(reply.max_tokens.value_or(context), 0, context / 4);
  const auto encode_text = [&](const MarkedText& text) {
    return EncodedPrompt{tokenizer_.encode(text, Framing::prompt)};
  };
  const auto encode_chat = [&](const Conversation& chat) {
    return media_ ? media_->encode(render(chat), media_->description().placeholder,
                                   attachments_of(chat.messages), reply, context)
                  : encode_text(render(chat));
  };
  return std::visit(
      Overloaded{encode_chat, encode_text,
                 [&](const MediaText& text) { return encode_media_text(text, reply, context); },
                 [&](const Tokens& tokens) { return EncodedPrompt{tokens}; },
                 [&](const Infill& infill) { return EncodedPrompt{encode_infill(infill, room)}; },
                 [](const EmbeddingInputs&) -> EncodedPrompt {
                   throw ArgumentError("inputs to embed are not one prompt");
                 },
                 [](const RankingInputs&) -> EncodedPrompt {
                   throw ArgumentError("documents to rank are not one prompt");
                 }},
      prompt);
}

EncodedPrompt PromptEncoder::encode_media_text(const MediaText& prompt, const ReplyOptions& reply,
                                               int context) const {
  std::vector<const Attachment*> attachments;
  attachments.reserve(prompt.attachments.size());
  for (const Attachment& attachment : prompt.attachments) {
    attachments.push_back(&attachment);
  }
  check_kinds(attachments);
  if (const std::size_t markers = find_placeholders(prompt.text, MediaText::marker).size();
      markers != attachments.size()) {
    throw ArgumentError(
        "the prompt needs one {} for each file, but has {} for {}; put one where each goes",
        MediaText::marker, markers, attachments.size());
  }
  return media_.value().encode(prompt.text, MediaText::marker, attachments, reply, context);
}

Tokens PromptEncoder::encode_infill(const Infill& infill, int room) const {
  const auto* spellings = std::ranges::find_if(infill_spellings, [&](const InfillSpellings& row) {
    return tokenizer_.find(row.prefix) && tokenizer_.find(row.suffix) &&
           tokenizer_.find(row.middle);
  });
  if (spellings == infill_spellings.end()) {
    throw UnsupportedError(
        "the model has no fill-in-the-middle tokens; use a code model, such as Qwen2.5-Coder");
  }
  const auto marker = [&](std::string_view spelling) {
    return spelling.empty() ? std::nullopt : tokenizer_.find(spelling);
  };
  const auto append = [&](Tokens& tokens, std::optional<Token> opening, std::string_view text) {
    if (opening) {
      tokens.push_back(*opening);
    }
    const Tokens more = tokenizer_.encode(MarkedText(text, Origin::user), Framing::none);
    tokens.insert(tokens.end(), more.begin(), more.end());
  };

  const std::optional<Token> separator = marker(spellings->file);
  Tokens head;
  Tokens gap;
  append(head, tokenizer_.adds_bos() ? tokenizer_.bos() : std::nullopt, "");
  if (separator && !infill.context.empty()) {
    if (const auto repository = marker(spellings->repository)) {
      append(head, repository, "project\n");
    }
    append(gap, separator, "current\n");
  }
  for (const bool is_suffix : {infill.suffix_first, !infill.suffix_first}) {
    append(gap, marker(is_suffix ? spellings->suffix : spellings->prefix),
           is_suffix ? infill.suffix : infill.prefix);
  }
  append(gap, marker(spellings->middle), infill.middle);

  std::vector<Tokens> files;
  std::ptrdiff_t length = std::ssize(head) + std::ssize(gap);
  for (const Infill::File& file : std::views::reverse(infill.context)) {
    Tokens tokens;
    append(tokens, separator, separator ? file.name + "\n" + file.text : file.text + "\n\n");
    length += std::ssize(tokens);
    if (length > room) {
      log::info("{} of an infill's {} other files do not fit in the context",
                infill.context.size() - files.size(), infill.context.size());
      break;
    }
    files.push_back(std::move(tokens));
  }
  for (const Tokens& tokens : std::views::reverse(files)) {
    head.insert(head.end(), tokens.begin(), tokens.end());
  }
  head.insert(head.end(), gap.begin(), gap.end());
  return head;
}

}  // namespace kamerton
