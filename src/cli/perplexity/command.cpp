#include <algorithm>
#include <optional>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "cli/peer_flags.h"
#include "cli/perplexity/base_logits.h"
#include "cli/perplexity/scores.h"
#include "cli/text_input.h"
#include "engine/engine.h"
#include "engine/sampler.h"
#include "formats/gguf/reader.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::cli {
namespace {

constexpr int default_chunk_tokens = 512;
/// Bounds the memory for one step's logits.
constexpr int max_scored_per_step = 256;

class Perplexity {
 public:
  void add_flags(Flags& flags) {
    source_.add_flags(flags);
    flags.section("Text");
    flags.add({"-f,--file", "FILE", "The text, or - for stdin"}, [this](const std::string& path) {
      text_ = read_prompt(path);
      inputs_.emplace_back(path);
    });
    flags.add({"-bf,--binary-file", "FILE", "A file whose bytes are taken exactly as they are"},
              [this](const std::string& path) {
                text_ = read_bytes(path);
                inputs_.emplace_back(path);
              });
    flags.add_number({"-c,--ctx-size", "N", "Tokens in a chunk (default: 512)"}, context_, 3);
    flags.add_number({"--chunks", "N", "Stop after this many chunks"}, max_chunks_, -1);
    flags.add_text({"--kl-divergence-base,--save-all-logits", "FILE",
                    "Save the text and its logits here, as llama-perplexity does"},
                   base_path_);
    flags.add_switch("--kl-divergence", "Compare with that file instead of writing it", compare_);
    add_load_flags(flags, settings_);
    add_peer_flags(flags, Peer::llama_perplexity);
  }

  void run() {
    if (settings_.list_devices) {
      devices_command({});
      return;
    }
    if (compare_ ? base_path_.empty() : !text_) {
      throw ArgumentError("there is no text; give {}",
                          compare_ ? "--kl-divergence-base FILE" : "-f FILE");
    }
    const GgufFile file = settings_.open_file(source_.resolve());
    const bool saves = !compare_ && !base_path_.empty();
    if (saves) {
      inputs_.insert(inputs_.end(), file.paths().begin(), file.paths().end());
      for (const AdapterFile& adapter : settings_.adapters.files()) {
        inputs_.push_back(adapter.path);
      }
      require_not_input(base_path_, inputs_);
    }
    Model model = build(file);
    if (model.embeds()) {
      throw ArgumentError("this {} model makes embeddings, and predicts no tokens; use another",
                          model.family);
    }
    const Tokenizer tokenizer(file.metadata());
    ChunkedText text = compare_ ? open_base(model) : tokenize(tokenizer);
    if (rope_depends_on_context(file.tensors())) {
      settings_.rope.context = text.context;
      model = build(file);
    }
    if (max_chunks_ > 0 && max_chunks_ < text.chunks()) {
      text.tokens.resize(static_cast<std::size_t>(max_chunks_) * text.context);
    }
    if (saves) {
      writer_.emplace(base_path_, text, model.vocabulary);
    }

    warn_if_untrained(text.context, model.trained_context, settings_);
    DeviceRegistry registry;
    Engine engine(model,
                  place(model.program, registry, settings_.engine,
                        {.context = text.context,
                         .outputs = std::min(text.scored_per_chunk(), max_scored_per_step)}));
    log::info("{} chunks of {} tokens on {}", text.chunks(), text.context,
              engine.placement().describe(model.program));
    for (int index = 0; index < text.chunks(); ++index) {
      const auto first = text.tokens.begin() + std::ptrdiff_t{index} * text.context;
      std::vector<Token> chunk(first, first + text.context);
      if (tokenizer.adds_bos()) {
        chunk.front() = tokenizer.bos().value_or(chunk.front());
      }
      score_chunk(engine, chunk, text.scored_per_chunk());
      output("[{}]{:.4f},", index + 1, scores_.perplexity());
    }
    if (writer_) {
      writer_->commit();
    }
    output("\n{}", scores_.summary());
  }

 private:
  [[nodiscard]] Model build(const GgufFile& file) const {
    return with_adapters(build_model(file.metadata(), file.tensors(), settings_.rope),
                         settings_.adapters.files());
  }

  ChunkedText open_base(const Model& model) {
    const ChunkedText& text = reader_.emplace(base_path_, model.vocabulary).text();
    if (context_ != 0 && context_ != text.context) {
      throw ArgumentError("-c is {}, but {} was written with {}; leave -c out", context_,
                          base_path_, text.context);
    }
    if (text_) {
      log::info("-f has no effect: the text comes from {}", base_path_);
    }
    return text;
  }

  [[nodiscard]] ChunkedText tokenize(const Tokenizer& tokenizer) const {
    ChunkedText text{
        .context = context_ != 0 ? context_ : default_chunk_tokens,
        .tokens = tokenizer.encode({text_.value_or(""), Origin::user}, Framing::prompt)};
    if (text.chunks() == 0) {
      throw ArgumentError("the text has {} tokens, less than a chunk of {}; lower -c, or add text",
                          text.tokens.size(), text.context);
    }
    text.tokens.resize(static_cast<std::size_t>(text.chunks()) * text.context);
    return text;
  }

  void score_chunk(Engine& engine, std::span<const Token> chunk, int scored) {
    std::vector<float> log_probabilities(engine.model().vocabulary);
    const SequenceId sequence = engine.create();
    engine.submit(sequence, chunk.first(chunk.size() - 1), {.logits_from = 0}, scored);
    while (!engine.idle()) {
      for (const Output& result : engine.step()) {
        check_finite(result.prediction);
        log_softmax(result.prediction.logits, log_probabilities);
        const Token actual = chunk[result.position + 1];
        scores_.add(log_probabilities, actual);
        if (writer_) {
          writer_->write_row(log_probabilities);
        }
        if (reader_) {
          scores_.compare(log_probabilities, reader_->read_row(), actual);
        }
      }
    }
    engine.release(sequence);
  }

  ModelSource source_;
  LoadSettings settings_;
  std::optional<std::string> text_;
  std::vector<std::filesystem::path> inputs_;
  int context_ = 0;
  int max_chunks_ = 0;
  std::string base_path_;
  bool compare_ = false;

  std::optional<BaseLogitsWriter> writer_;
  std::optional<BaseLogitsReader> reader_;
  Scores scores_;
};

}  // namespace

void perplexity_command(Arguments arguments) {
  Flags flags("perplexity", "Measures perplexity, and divergence from saved logits.");
  Perplexity perplexity;
  perplexity.add_flags(flags);
  if (flags.parse(arguments)) {
    perplexity.run();
  }
}

}  // namespace kamerton::cli
