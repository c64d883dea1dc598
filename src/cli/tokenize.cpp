#include <optional>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_source.h"
#include "cli/text_input.h"
#include "cli/values.h"
#include "formats/gguf/reader.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::cli {
namespace {

std::string format_ids(std::span<const Token> tokens) {
  std::string list;
  for (const Token token : tokens) {
    list.append(list.empty() ? "" : ", ").append(std::to_string(token));
  }
  return fmt::format("[{}]\n", list);
}

std::string format_pieces(std::span<const Token> tokens, const Tokenizer& tokenizer) {
  std::string lines;
  for (const Token token : tokens) {
    lines += fmt::format("{:>6} -> {}\n", token, json_string(tokenizer.piece(token)));
  }
  return lines;
}

}  // namespace

void tokenize_command(Arguments arguments) {
  Flags flags("tokenize", "Shows the tokens of a text, which is stdin unless a flag gives it.");
  ModelSource source;
  std::optional<std::string> prompt;
  std::optional<std::string> contents;
  bool escapes = true;
  bool ids_only = false;
  bool add_bos = true;
  bool parse_control = true;
  bool show_count = false;
  flags.add({"-p,--prompt", "TEXT", "The text"}, [&](const auto& text) { prompt = text; });
  flags.add({"-f,--file", "FILE", "A text file"},
            [&](const auto& path) { contents = read_text(path); });
  flags.add({"-bf,--binary-file", "FILE", "A file whose bytes are taken exactly as they are"},
            [&](const auto& path) { contents = read_bytes(path); });
  flags.add({"--stdin", "", ""}, [&](const auto&) { contents = read_text("-"); });
  add_escape_flags(flags, escapes);
  flags.add_switch("--ids", "Print only the ids, as a JSON list", ids_only);
  flags.add_switch("--no-bos", "Add no BOS token, even if the model wants one", add_bos, false);
  flags.add_switch("--no-parse-special", "Take control tokens' spellings as text", parse_control,
                   false);
  flags.add_switch("--show-count", "End with the number of tokens", show_count);
  source.add_flags(flags);
  if (!flags.parse(arguments)) {
    return;
  }
  if (prompt && contents) {
    throw ArgumentError("both -p and a file give a text; give one of them");
  }
  const Tokenizer tokenizer(GgufFile::read_metadata(source.resolve()));
  if (prompt) {
    contents = escapes ? expand_escapes(*prompt) : *prompt;
  }
  const std::vector<Token> tokens = tokenizer.encode(
      {contents ? *contents : read_text("-"), parse_control ? Origin::markup : Origin::user},
      add_bos ? Framing::prompt : Framing::none);
  write_output(ids_only ? format_ids(tokens) : format_pieces(tokens, tokenizer));
  if (show_count) {
    output("Total number of tokens: {}\n", tokens.size());
  }
}

}  // namespace kamerton::cli
