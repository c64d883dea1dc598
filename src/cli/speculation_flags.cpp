#include "cli/speculation_flags.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/load_flags.h"
#include "cli/values.h"
#include "service/speculation/drafter.h"

namespace kamerton::cli {
namespace {

/// For --spec-synth-len without --spec-draft-n-max, as in llama.cpp.
constexpr int usual_synthetic_drafts = 3;

/// Reads a value as the model's own flag of that name does.
EngineOptions parse_as(std::string_view name, const std::string& value) {
  LoadSettings settings;
  for (const LoadFlag& flag : load_flags()) {
    if (split(flag.syntax.names, ",").front() == name) {
      flag.apply(settings, value);
    }
  }
  return settings.engine;
}

/// Turns the chances of reaching each draft into those of getting there from the one before.
std::vector<double> parse_synthetic_rates(const std::string& list) {
  std::vector<double> rates;
  double before = 1;
  for (const std::string& item : split(list, ",")) {
    const double reached = parse_float(item, 0, 1);
    if (reached > before || std::ssize(rates) == max_drafts) {
      throw ArgumentError("it must be up to {} probabilities that never rise", max_drafts);
    }
    rates.push_back(reached > 0 ? reached / before : 0);
    before = reached;
  }
  return rates;
}

void add_inert_speculation_flags(Flags& flags) {
  for (const char* names : {"--spec-draft-threads,-td,--threads-draft",
                            "--spec-draft-threads-batch,-tbd,--threads-batch-draft"}) {
    flags.add_inert(names, "N", "a draft model takes the model's threads");
  }
  flags.add_inert("--spec-draft-p-split,--draft-p-split", "P", "drafts never branch");
  for (const char* drafter : {"mod", "simple", "map-k", "map-k4v"}) {
    const bool is_mod = std::string_view(drafter) == "mod";
    for (const char* setting : is_mod ? std::array{"n-min", "n-max", "n-match"}
                                      : std::array{"size-n", "size-m", "min-hits"}) {
      flags.add_inert(fmt::format("--spec-ngram-{}-{}", drafter, setting), "N",
                      "drafts from the context set their own length");
    }
  }
}

}  // namespace

void SpeculationFlags::add_flags(Flags& flags) {
  using Value = const std::string&;
  const auto parse_count = [](Value value) { return std::min(parse_int(value, 0), max_drafts); };
  flags.section("Speculative decoding (on by default; it never changes a reply)");
  flags.add({"--spec-type", "TYPES",
             "Only these: none, draft-dflash, draft-mtp, draft-simple, ngram-simple"},
            [this](Value list) { add_types(list); });
  flags.add_text(
      {"-md,--model-draft,--spec-draft-model", "FILE", "A draft model, DFlash drafter or MTP head"},
      file_);
  flags.add_text({"-hfd,-hfrd,--hf-repo-draft,--spec-draft-hf", "OWNER/NAME[:TYPE]",
                  "The same, from Hugging Face"},
                 repository_);
  flags.add({"-devd,--device-draft,--spec-draft-device", "NAMES", "As -dev, for the draft model"},
            [this](Value value) { options_.draft_devices = parse_as("-dev", value).devices; });
  flags.add(
      {"-ngld,--gpu-layers-draft,--n-gpu-layers-draft,--spec-draft-ngl", "N",
       "As -ngl, for the draft model"},
      [this](Value value) { options_.draft_gpu_layers = parse_as("-ngl", value).gpu_layers; });
  flags.add({"--spec-draft-n-max,--draft-max,--draft,--draft-n", "N",
             "The most drafts in a step (default: as many as pay)"},
            [=, this](Value value) { options_.most_drafts = parse_count(value); });
  flags.add({"--spec-draft-n-min,--draft-min,--draft-n-min", "N",
             "The fewest that are worth making (default: 0)"},
            [=, this](Value value) { options_.least_drafts = parse_count(value); });
  flags.add({"--spec-draft-p-min,--draft-p-min", "P",
             "A model stops drafting when less sure (default: 0)"},
            [this](Value value) { options_.least_probability = parse_float(value, 0, 1); });
  flags.add({"--spec-synth-len", "L", "For benchmarks: accept at random, for L tokens a step"},
            [this](Value value) { synthetic_length_ = parse_float(value, 1, max_decode_rows); });
  flags.add({"--spec-synth-rates", "P0,P1,...", ""},
            [this](Value list) { options_.synthetic_rates = parse_synthetic_rates(list); });
  add_inert_speculation_flags(flags);
}

void SpeculationFlags::add_types(const std::string& list) {
  if (!std::exchange(types_given_, true)) {
    options_.context = options_.head = DrafterUse::off;
  }
  for (const std::string& type : split(list, ",")) {
    if (type == "draft-mtp") {
      options_.head = DrafterUse::required;
    } else if (type == "draft-simple") {
      names_model_ = true;
    } else if (type == "draft-dflash") {
      options_.expects_dflash = true;
    } else if (type.starts_with("ngram-")) {
      options_.context = DrafterUse::required;
    } else if (type == "draft-eagle3" || type == "draft-dspark") {
      throw ArgumentError("Kamerton does not run {} drafters; leave it out for those that it does",
                          type);
    } else if (type != "none") {
      throw ArgumentError(
          "each must be one of: none, draft-dflash, draft-mtp, draft-simple, ngram-simple");
    }
  }
}

void SpeculationFlags::ask(Companions& companions) {
  const bool wants_head = options_.head != DrafterUse::off && file_.empty() && repository_.empty();
  companions.draft_head = wants_head ? &options_.head_file : nullptr;
}

SpeculationOptions SpeculationFlags::resolve(const ModelSource& source) const {
  if (!file_.empty() && !repository_.empty()) {
    throw ArgumentError("-md and -hfd both name the draft model; give one");
  }
  if (names_model_ && file_.empty() && repository_.empty()) {
    throw ArgumentError("--spec-type draft-simple needs a draft model; give -md or -hfd");
  }
  const bool named = !file_.empty() || !repository_.empty();
  if (options_.expects_dflash && !named && source.repository().empty()) {
    throw ArgumentError("--spec-type draft-dflash needs a DFlash drafter; give -md or -hfd");
  }
  if (options_.least_drafts > options_.most_drafts.value_or(max_drafts)) {
    throw ArgumentError("--spec-draft-n-min is more than --spec-draft-n-max");
  }
  SpeculationOptions options = options_;
  if (options.expects_dflash && !named) {
    options.draft_file = source.pull_other(source.repository(), hub::Role::models_dflash);
  } else if (!types_given_ || names_model_ || options.expects_dflash ||
             options.head != DrafterUse::off) {
    const hub::Role role = options.expects_dflash ? hub::Role::dflash : hub::Role::drafter;
    options.draft_file =
        repository_.empty() ? std::filesystem::path(file_) : source.pull_other(repository_, role);
  } else if (named) {
    log::warning(
        "the draft model is not used, since --spec-type lacks draft-simple and draft-dflash");
  }
  if (synthetic_length_) {
    options.synthetic_rates = synthetic_rates();
  }
  if (!options.synthetic_rates.empty()) {
    log::warning(
        "drafts are accepted at random, so replies are noise; this is for benchmarks only");
  }
  return options;
}

/// The one chance p for which 1 + p + p^2 + ... over the drafts is the length.
std::vector<double> SpeculationFlags::synthetic_rates() const {
  const int drafts = options_.most_drafts.value_or(usual_synthetic_drafts);
  const double length = synthetic_length_.value();
  if (length > drafts + 1) {
    throw ArgumentError(
        "--spec-synth-len is {}, but {} drafts yield at most {} tokens a step; raise "
        "--spec-draft-n-max",
        length, drafts, drafts + 1);
  }
  double chance = 0;
  for (int bit = 1; bit <= 30; ++bit) {
    const double trial = chance + std::ldexp(1, -bit);
    chance = (1 - std::pow(trial, drafts + 1)) / (1 - trial) <= length ? trial : chance;
  }
  std::vector<double> rates(drafts, chance);
  return rates;
}

}  // namespace kamerton::cli
