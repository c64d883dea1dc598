#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/log.h"
#include "cli/serve/options.h"

namespace kamerton::cli {
namespace {

constexpr std::string_view prefix = "LLAMA_ARG_";

/// The variables that are not named after their flags.
constexpr auto irregular = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"LLAMA_API_KEY", "api-key"},
    {"LLAMA_ARG_BATCH", "batch-size"},
    {"LLAMA_ARG_UBATCH", "ubatch-size"},
    {"LLAMA_ARG_N_PARALLEL", "parallel"},
    {"LLAMA_ARG_ROPE_SCALING_TYPE", "rope-scaling"},
    {"LLAMA_ARG_ENDPOINT_METRICS", "metrics"},
    {"LLAMA_ARG_THINK", "reasoning-format"},
    {"LLAMA_ARG_THINK_BUDGET", "reasoning-budget"},
    {"LLAMA_ARG_THINK_BUDGET_MESSAGE", "reasoning-budget-message"},
    {"LLAMA_ARG_ENDPOINT_SLOTS", "slots"},
    {"LLAMA_ARG_ENDPOINT_PROPS", "props"},
    {"LLAMA_ARG_STATIC_PATH", "path"},
    {"LLAMA_CHAT_TEMPLATE_KWARGS", "chat-template-kwargs"},
});

/// Without its dashes. Empty for a variable that is not llama.cpp's.
std::string flag_of(std::string_view variable) {
  for (const auto& [name, flag] : irregular) {
    if (name == variable) {
      return std::string(flag);
    }
  }
  std::string flag =
      variable.starts_with(prefix) ? server::http::lower_case(variable.substr(prefix.size())) : "";
  std::ranges::replace(flag, '_', '-');
  return flag;
}

bool is_off(std::string_view value) {
  return value == "0" || value == "false" || value == "off" || value == "disabled";
}

}  // namespace

std::vector<std::string> environment_arguments(const Flags& flags) {
  std::vector<std::string> words;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view variable = setting.substr(0, setting.find('='));
    const std::string flag = flag_of(variable);
    if (flag.empty() || variable.size() + 1 >= setting.size()) {
      continue;
    }
    const std::string_view value = setting.substr(variable.size() + 1);
    const FlagSyntax* syntax = flags.syntax_of("--" + flag);
    const bool has_opposite = flags.syntax_of("--no-" + flag) != nullptr;
    if (syntax == nullptr && !has_opposite) {
      log::warning("{} has no effect: there is no flag --{}", variable, flag);
    } else if (syntax != nullptr && !syntax->placeholder.empty()) {
      words.push_back(fmt::format("--{}={}", flag, value));
    } else if (const bool on = !is_off(value); on ? syntax != nullptr : has_opposite) {
      words.push_back((on ? "--" : "--no-") + flag);
    }
  }
  return words;
}

}  // namespace kamerton::cli
