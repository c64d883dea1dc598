#include "cli/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/console.h"
#include "cli/values.h"
#include "formats/diagnosis.h"

namespace kamerton::cli {
namespace {

/// Prints the help as a table, from which the manual page and the shell completions are made. Each
/// line has a flag's names, placeholder, section and help, with tabs between them.
constexpr const char* list_flag = "--list-flags";

/// Shows a flag's own names, which its type name carries, in place of the one that CLI11 knows.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_option_name(const CLI::Option* option, bool /*positional*/) const override {
    return option->get_type_name();
  }
  std::string make_option_opts(const CLI::Option* /*option*/) const override { return {}; }
};

std::string label(const std::vector<std::string>& names, const std::string& placeholder) {
  std::string text = CLI::detail::join(names, ", ");
  return text.starts_with('-') ? text + " " + placeholder : text;
}

}  // namespace

Flags::Flags(std::string command, std::string description)
    : command_("kamerton " + std::move(command)), description_(std::move(description)) {
  add({"-v,--verbose", "", "Log more"}, [](const auto&) { log::set_level(log::Level::debug); });
  add({"--log-disable", "", "Log errors only"},
      [](const auto&) { log::set_level(log::Level::error); });
}

void Flags::section(std::string title) {
  section_ = std::move(title);
}

void Flags::add(FlagSyntax syntax, Handler handler) {
  std::vector<std::string> names = split(syntax.names, ",");
  flags_.push_back({.syntax = std::move(syntax),
                    .names = std::move(names),
                    .section = section_,
                    .handler = std::move(handler)});
}

void Flags::add_text(FlagSyntax syntax, std::string& target) {
  add(std::move(syntax),
      [&target, first = std::optional<std::string>()](const std::string& value) mutable {
        if (first && first != value) {
          throw ArgumentError("it was given another value already; give it once");
        }
        first = value;
        target = value;
      });
}

void Flags::add_number(FlagSyntax syntax, int& target, int minimum) {
  add(std::move(syntax),
      [&target, minimum](const std::string& value) { target = parse_int(value, minimum); });
}

void Flags::add_switch(std::string names, std::string help, bool& target, bool value) {
  add({.names = std::move(names), .help = std::move(help)},
      [&target, value](const auto&) { target = value; });
}

void Flags::add_inert(std::string names, std::string placeholder, std::string reason) {
  std::string message = fmt::format("{} has no effect: {}", split(names, ",").front(), reason);
  add({.names = std::move(names), .placeholder = std::move(placeholder)},
      [message = std::move(message)](const auto&) { log::info("{}", message); });
}

void Flags::add_refused(std::string names, std::string reason) {
  add({.names = std::move(names)}, {});
  flags_.back().refusal = std::move(reason);
}

bool Flags::parse(Arguments arguments) const {
  CLI::App app(description_, command_);
  app.formatter(std::make_shared<HelpFormatter>());
  app.get_formatter()->column_width(36);
  app.get_help_ptr()->type_name("-h, --help");
  app.set_help_all_flag(list_flag)->group("");
  for (const Flag& flag : flags_) {
    const auto handle = [&flag](const CLI::results_t& values) {
      for (const std::string& value : values) {
        try {
          flag.handler(value);
        } catch (const ArgumentError& error) {
          throw ArgumentError("{} {}: {}", flag.names.front(), quote(value), error.what());
        }
      }
      return true;
    };
    CLI::Option* option = app.add_option(flag.names.back(), handle, flag.syntax.help);
    option->type_name(label(flag.names, flag.syntax.placeholder));
    option->group(flag.syntax.help.empty() ? "" : flag.section);
    if (!option->get_positional()) {
      option->take_all();
    }
  }

  std::vector<std::string> words = rewrite(arguments);
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    write_output(app.help());
    return false;
  } catch (const CLI::CallForAllHelp&) {
    for (const Flag& flag : flags_) {
      if (!flag.syntax.help.empty()) {
        output("{}\t{}\t{}\t{}\n", flag.syntax.names, flag.syntax.placeholder, flag.section,
               flag.syntax.help);
      }
    }
    return false;
  } catch (const CLI::ParseError& error) {
    throw ArgumentError("{}; see `{} --help`", error.what(), command_);
  }
  return true;
}

const FlagSyntax* Flags::syntax_of(std::string_view name) const {
  const Flag* flag = search(name);
  return flag == nullptr ? nullptr : &flag->syntax;
}

bool Flags::is_given(std::string_view name, Arguments arguments) const {
  const Flag& wanted = find(name);
  const std::vector<std::string> words = rewrite(arguments);
  for (std::size_t index = 0; index < words.size(); ++index) {
    const Flag* flag = words[index].starts_with('-') ? search(words[index]) : nullptr;
    if (flag == &wanted) {
      return true;
    }
    index += flag != nullptr ? 1 : 0;  // Its value may look like a flag.
  }
  return false;
}

const Flags::Flag* Flags::search(std::string_view name) const {
  const auto flag = std::ranges::find_if(
      flags_, [&](const Flag& known) { return std::ranges::count(known.names, name) > 0; });
  return flag == flags_.end() ? nullptr : &*flag;
}

const Flags::Flag& Flags::find(std::string_view name) const {
  const Flag* flag = search(name);
  if (flag == nullptr) {
    throw ArgumentError("there is no flag {}; see `{} --help`", quote(name), command_);
  }
  if (!flag->refusal.empty()) {
    throw ArgumentError("{} is not supported: {}", name, flag->refusal);
  }
  return *flag;
}

/// CLI11 would read -ngl as -n with the value "gl". So each flag becomes two words: its last name
/// and a value.
std::vector<std::string> Flags::rewrite(Arguments arguments) const {
  const auto collector = std::ranges::find_if(
      flags_, [](const Flag& flag) { return flag.syntax.placeholder.ends_with("..."); });
  std::vector<std::string> words;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& word = *next++;
    if (collector != flags_.end() && (word == "-" || !word.starts_with('-'))) {
      words.insert(words.end(), {collector->names.back(), word});
      continue;
    }
    if (!word.starts_with('-') || word == "-h" || word == "--help" || word == list_flag) {
      words.push_back(word);
      continue;
    }
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const Flag& flag = find(name);
    const FlagSyntax& syntax = flag.syntax;
    words.push_back(flag.names.back());
    if (syntax.placeholder.empty()) {
      if (equals != std::string::npos) {
        throw ArgumentError("{} takes no value", name);
      }
      words.emplace_back("on");
    } else if (equals != std::string::npos) {
      words.push_back(word.substr(equals + 1));
    } else if (!syntax.bare_value.empty() && (next == arguments.end() || next->starts_with('-'))) {
      words.push_back(syntax.bare_value);
    } else if (next == arguments.end()) {
      throw ArgumentError("{} needs a value: {} {}", name, name, syntax.placeholder);
    } else {
      words.push_back(*next++);
    }
  }
  return words;
}

void add_escape_flags(Flags& flags, bool& escapes) {
  flags.add_switch("-e,--escape", "", escapes);
  flags.add_switch("--no-escape", R"(Leave \n, \t and \\ in a flag's text as they are)", escapes,
                   false);
}

}  // namespace kamerton::cli
