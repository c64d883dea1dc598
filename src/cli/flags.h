#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton::cli {

using Arguments = std::span<const std::string>;

/// How a flag is typed and described.
struct FlagSyntax {
  std::string names;  ///< "-ngl,--gpu-layers". A name with no dash is a positional argument.
  /// "N". Empty for a flag that takes no value. With "...", the flag also takes every bare word.
  std::string placeholder;
  std::string help;        ///< Empty hides the flag.
  std::string bare_value;  ///< If not empty, the value may be left out, and is then this.
};

/// One command's flags. Names may be llama.cpp's, with several letters after one dash.
class Flags {
 public:
  /// Called once for each use of its flag. It may throw ArgumentError with what is wrong about the
  /// value; the flag and the value are put in front.
  using Handler = std::function<void(const std::string&)>;

  Flags(std::string command, std::string description);

  /// Later flags are listed under this title.
  void section(std::string title);
  void add(FlagSyntax syntax, Handler handler);
  /// A second, different value is refused. Other flags take their last, unless they collect them.
  void add_text(FlagSyntax syntax, std::string& target);
  void add_number(FlagSyntax syntax, int& target, int minimum);
  void add_switch(std::string names, std::string help, bool& target, bool value = true);
  /// A flag of llama.cpp that cannot change the result: using it logs one line with the reason.
  void add_inert(std::string names, std::string placeholder, std::string reason);
  /// A flag of llama.cpp that Kamerton cannot honour: using it is an error with the reason.
  void add_refused(std::string names, std::string reason);

  /// Null if there is no such flag.
  [[nodiscard]] const FlagSyntax* syntax_of(std::string_view name) const;

  /// Whether the arguments use the flag, under any of its names. Throws ArgumentError.
  [[nodiscard]] bool is_given(std::string_view name, Arguments arguments) const;

  /// Runs the handlers. Returns false if it printed the help instead. Throws ArgumentError.
  [[nodiscard]] bool parse(Arguments arguments) const;

 private:
  struct Flag {
    FlagSyntax syntax;
    std::vector<std::string> names;
    std::string section;
    Handler handler;
    std::string refusal;
  };

  [[nodiscard]] const Flag* search(std::string_view name) const;
  [[nodiscard]] const Flag& find(std::string_view name) const;
  [[nodiscard]] std::vector<std::string> rewrite(Arguments arguments) const;

  std::string command_;
  std::string description_;
  std::string section_ = "Options";
  std::vector<Flag> flags_;
};

/// The flags that say whether `expand_escapes` applies to text on the command line.
void add_escape_flags(Flags& flags, bool& escapes);

}  // namespace kamerton::cli
