#include "service/loaded_model.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/storage.h"
#include "base/units.h"
#include "service/speculation/model_drafters.h"

namespace kamerton {
namespace {

/// The context to try if this one does not fit.
std::optional<int> next_context(const LoadOptions& options, int context) {
  return context / 2 >= options.least_context.value_or(context) ? std::optional(context / 2)
                                                                : std::nullopt;
}

Capacity capacity_for(const OpenedModel& opened, const LoadOptions& options, int context) {
  const MetadataEntry* suppressed = opened.file.metadata().entry(Tokenizer::suppressed_key);
  const auto bans = static_cast<int>(std::min<std::uint64_t>(
      suppressed != nullptr ? suppressed->count : 0, opened.model.vocabulary));
  std::optional<int> least;
  while (const std::optional<int> next = next_context(options, least.value_or(context))) {
    least = next;
  }
  // Each sequence may leave a page part filled.
  return {.context = context,
          .sequences = options.sequences,
          .pages = divide_up(context, page_tokens) + options.sequences,
          .adjustments = Service::adjustments_for(options.usual_reply, context) +
                         options.extra_adjustments + bans,
          .caches_prompts = options.caches_prompts,
          .scores_prompts = options.scores_prompts,
          .least_context = least};
}

/// Returns `attempt(context)` for the longest context that the options allow and that fits.
template <typename Attempt>
auto with_longest_context(const LoadOptions& options, const Attempt& attempt) {
  for (int context = options.context;; context /= 2) {
    try {
      return attempt(context);
    } catch (const ResourceError&) {
      if (!next_context(options, context)) {
        throw;
      }
      log::warning("a context of {} does not fit in memory; trying half of it", context);
    }
  }
}

/// A model, with its head or without, and whether its engine is to verify drafts.
struct Setup {
  const Model* model = nullptr;
  bool drafts = false;
};

/// From the fastest to the one with only what the user has asked for.
std::vector<Setup> list_setups(const Model& model, const DraftNetworks& networks,
                               const SpeculationOptions& options) {
  const Model& plain = networks.with_dflash ? *networks.with_dflash : model;
  std::vector<Setup> setups;
  if (networks.with_head) {
    setups.push_back({&*networks.with_head, true});
    if (networks.head_required) {
      return setups;
    }
  }
  const bool required =
      options.context == DrafterUse::required || networks.with_dflash || networks.draft_model;
  if (!plain.embeds() && (required || options.context == DrafterUse::automatic)) {
    setups.push_back({&plain, true});
  }
  if (!required || plain.embeds()) {
    setups.push_back({&plain, false});
  }
  return setups;
}

/// The first setup that leaves as much on each device as the last does. Throws ResourceError if
/// that one does not fit.
Setup choose_setup(std::span<const Setup> setups, const Device& host,
                   std::span<const Device* const> targets, const EngineOptions& options,
                   Capacity capacity) {
  const auto try_out = [&](const Setup& setup) {
    capacity.drafts = setup.drafts;
    return place(setup.model->program, host, targets, options, capacity);
  };
  // Further routes are those on which prompts send the CPU's weights to a card.
  const auto outline = [](const Setup& setup, const Placement& placement) {
    return std::pair(placement.describe(setup.model->program), placement.routes.size());
  };
  const auto least = outline(setups.back(), try_out(setups.back()));
  for (const Setup& setup : setups.first(setups.size() - 1)) {
    try {
      if (outline(setup, try_out(setup)) == least) {
        return setup;
      }
    } catch (const ResourceError& error) {
      log::debug("with drafts, {}", error.what());
    }
    log::info("there is no room for {}; a smaller -c makes some",
              setup.model->has_draft_head() ? "the MTP head" : "drafts");
  }
  return setups.back();
}

ServiceOptions for_file(ServiceOptions options, const std::filesystem::path& path) {
  options.model_file = path;
  return options;
}

}  // namespace

LoadedModel::LoadedModel(OpenedModel opened, const LoadOptions& options, DeviceRegistry registry)
    : opened_(std::move(opened).for_context(options.context)),
      drafters_(open_draft_networks(opened_, options.service.speculation)),
      building_text_(
          std::async(std::launch::async, [&] { return TextParts(metadata(), options); })),
      registry_(std::move(registry)),
      targets_(choose_devices(opened_.model.program, registry_, options.engine)),
      projector_(load_projector(options)),
      speaker_(load_speaker(options)),
      draft_engine_(load_draft_model(options)),
      engine_(load_model(options)),
      text_(building_text_.get()),
      service_(engine_, text_.tokenizer, text_.chat_template, for_file(options.service, path()),
               draft_engine_.get(), projector_.get(), speaker_.get()) {}

Footprint LoadedModel::footprint() const {
  Footprint footprint = footprint_of(engine_.placement());
  const auto add = [&](const Placement* placement) {
    for (const auto& [device, bytes] : footprint_of(*placement)) {
      footprint[device] += bytes;
    }
  };
  if (projector_) {
    add(&projector_->tower.placement());
  }
  if (speaker_) {
    std::ranges::for_each(speaker_->placements(), add);
  }
  return footprint;
}

Footprint LoadedModel::shortfall(const OpenedModel& opened, DeviceRegistry& registry,
                                 const LoadOptions& options, const Footprint& reclaimable) {
  std::vector<Capacity> capacities{capacity_for(opened, options, options.context)};
  while (const std::optional<int> context = next_context(options, capacities.back().context)) {
    capacities.push_back(capacity_for(opened, options, *context));
  }
  // A drafter's cache, or a tower's activations, are taken to be as large as its weights.
  std::uint64_t other_bytes = 0;
  const SpeculationOptions& speculation = options.service.speculation;
  for (const std::filesystem::path& file : {speculation.draft_file, speculation.head_file,
                                            options.voice.vocoder, options.voice.detokenizer}) {
    other_bytes += file.empty() ? 0 : 2 * Storage::map(file)->bytes().size();
  }
  if (!options.projector_file.empty()) {  // It may be a part of the model's file.
    const GgufFile projector = GgufFile::open_projector(options.projector_file);
    for (const Tensor& tensor : projector.tensors()) {
      other_bytes += 2 * tensor.bytes.size();
    }
  }
  return find_shortfall(opened.model.program, registry, options.engine, capacities, reclaimable,
                        other_bytes);
}

std::vector<const Device*> LoadedModel::devices_beside_model(const EngineOptions& options) const {
  if (options.gpu_layers == 0) {
    return {};
  }
  const auto main = std::min<std::ptrdiff_t>(options.main_device, std::ssize(targets_));
  return {targets_.begin() + main, targets_.end()};
}

std::unique_ptr<Speaker> LoadedModel::load_speaker(const LoadOptions& options) {
  if (options.voice.empty()) {
    return nullptr;
  }
  return std::make_unique<Speaker>(open_vocoder(options.voice, opened_.model), options.sequences,
                                   options.context, registry_.cpu(),
                                   devices_beside_model(options.engine), options.engine);
}

std::unique_ptr<LoadedProjector> LoadedModel::load_projector(const LoadOptions& options) {
  if (options.projector_file.empty()) {
    return nullptr;
  }
  OpenedProjector opened =
      OpenedProjector::open(options.projector_file, opened_, options.projector);
  const std::vector<const Device*> targets =
      options.projector_devices.empty()
          ? devices_beside_model(options.engine)
          : find_targets(registry_, {.devices = options.projector_devices});
  Placement placement = opened.place(registry_.cpu(), targets, options.engine);
  const StagePlan& stage = placement.stages.back();
  log::write(targets.empty() ? log::Level::debug : log::Level::info,
             fmt::format("the projector takes {} on {}", format_bytes(stage.memory.total()),
                         stage.device->info().name));
  return std::make_unique<LoadedProjector>(std::move(opened), std::move(placement));
}

std::unique_ptr<Engine> LoadedModel::load_draft_model(const LoadOptions& options) {
  if (!drafters_.draft_model) {
    return nullptr;
  }
  const SpeculationOptions& speculation = options.service.speculation;
  const Model& model = *drafters_.draft_model;
  const bool names_devices = !speculation.draft_devices.empty();
  const bool placed_apart = names_devices || speculation.draft_gpu_layers;
  EngineOptions own = options.engine;
  own.devices = names_devices ? speculation.draft_devices : own.devices;
  own.main_device = placed_apart && !names_devices ? own.main_device : 0;
  own.gpu_layers = speculation.draft_gpu_layers;
  own.cpu_expert_layers.reset();
  own.overrides.clear();
  own.tensor_split.clear();
  const std::vector<const Device*> targets = placed_apart
                                                 ? choose_devices(model.program, registry_, own)
                                                 : devices_beside_model(options.engine);
  if (placed_apart || targets != targets_) {
    own.stage.picks = {};  // They are for the model's devices.
  }
  return std::make_unique<Engine>(
      model, with_longest_context(options, [&](int context) {
        return settle(model.program, registry_.cpu(), targets, own,
                      ModelDrafter::capacity_for(capacity_for(opened_, options, context)));
      }));
}

Engine LoadedModel::load_model(const LoadOptions& options) {
  if (drafters_.with_head) {
    opened_.adapters.attach_to(*drafters_.with_head);
  }
  int longest_span = 0;
  if (projector_ || speaker_) {
    const MediaUse use = projector_ ? projector_->description().use : speaker_->vocoder().use();
    add_media_input(opened_.model, use);
    for (std::optional<Model>* other : {&drafters_.with_head, &drafters_.with_dflash}) {
      if (*other) {
        add_media_input(**other, use);
      }
    }
    longest_span = use.longest_span;
  }
  const std::vector<Setup> setups =
      list_setups(opened_.model, drafters_, options.service.speculation);
  auto [model, placed] = with_longest_context(options, [&](int context) {
    Capacity capacity = capacity_for(opened_, options, context);
    if (longest_span > 0) {  // It runs whole, beside the rows that are generating.
      capacity.least_rows = longest_span + std::max(options.sequences, max_decode_rows);
    }
    const Setup setup = choose_setup(setups, registry_.cpu(), targets_, options.engine, capacity);
    capacity.drafts = setup.drafts;
    Placement placement =
        settle(setup.model->program, registry_.cpu(), targets_, options.engine, capacity);
    if (setup.model->has_draft_head()) {
      log::info("the model's MTP head drafts for it; --spec-type none turns that off");
    }
    return std::pair(setup.model, std::move(placement));
  });
  return {*model, std::move(placed)};
}

LoadedModel::~LoadedModel() {
  if (running_.valid()) {
    service_.drain();
    running_.wait();
  }
}

void LoadedModel::start(std::function<void(std::exception_ptr)> on_failure) {
  running_ = std::async(std::launch::async, [this, on_failure = std::move(on_failure)] {
    try {
      service_.run();
    } catch (...) {
      if (on_failure) {
        on_failure(std::current_exception());
      }
      throw;
    }
  });
}

}  // namespace kamerton
