#include "cli/serve/catalog.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/serve/language_model.h"
#include "cli/serve/speech_model.h"

namespace kamerton::cli {
namespace {

using hub::LocalModel;
using hub::Source;

server::Offer make_offer(LocalModel model, const ServeOptions& options, LocateModel locate) {
  server::Offer offer{.model = std::move(model),
                      .tags = options.on_demand.tags,
                      .keep_alive = options.on_demand.idle_time};
  offer.summary = hub::summarize(offer.model.path);
  ProjectorFlags projector = options.projector;
  projector.set_found(offer.model.projector);
  offer.projector = hub::summarize_projector(projector.file());
  if (options.service.pooling && offer.summary.kind == hub::ModelKind::chat) {
    offer.summary.kind = hub::ModelKind::embedding;
  }
  const bool embeds = offer.summary.kind != hub::ModelKind::chat;
  offer.has_voice =
      !offer.is_speech() && !options.voice.files_for(offer.model.path, embeds).empty();
  offer.host = [name = offer.model.name, is_speech = offer.is_speech(),
                locate = std::move(locate)] {
    return is_speech ? host_speech_model(name, locate) : host_language_model(name, locate);
  };
  return offer;
}

/// The flags that name a listed model's files.
std::vector<Setting> source_settings(const LocalModel& model) {
  // By its repository, so that an MTP head beside it is found.
  if (model.source == Source::cache) {
    return {{"hf-repo", model.repository}, {"hf-file", model.file}};
  }
  std::vector<Setting> settings{{"model", model.path}};
  std::string adapters;
  for (const std::filesystem::path& adapter : model.modelfile.adapters) {
    adapters += (adapters.empty() ? "" : ",") + adapter.string();
  }
  if (!adapters.empty()) {
    settings.push_back({"lora", adapters});
  }
  return settings;
}

/// The model that a section names with `model` or `hf-repo`, under the section's name.
LocalModel preset_model(const std::string& name, const ServeOptions& options,
                        const std::vector<LocalModel>& listed) {
  const std::string& given = options.source.name();
  if (!options.is_given("--hf-repo")) {
    LocalModel model = LocalModel::of_file(name, Source::preset, given);
    model.projector = hub::find_projector(given);
    return model;
  }
  const LocalModel* found = hub::find_model(listed, given);
  LocalModel model = LocalModel::of_file(name, Source::preset, found != nullptr ? found->path : "");
  model.projector = found != nullptr ? found->projector : "";
  return model;
}

}  // namespace

server::Offer pin_model(const std::filesystem::path& path, const ServeOptions& options,
                        bool takes_names) {
  LocalModel model = LocalModel::of_file(path.filename(), Source::flag, path);
  model.projector = options.projector.file();
  if (const std::vector<std::string>& names = options.on_demand.names;
      takes_names && !names.empty()) {
    model.name = names.front();
    model.aliases.assign(names.begin() + 1, names.end());
  }
  return make_offer(std::move(model), options, [path, options] {
    return LocatedModel{path, options};
  });
}

Catalog::Catalog(Arguments command_line, const ServeOptions& options)
    : command_line_(command_line.begin(), command_line.end()),
      options_(options),
      folders_(hub::ModelFolders::from_environment()) {
  folders_.own = options.on_demand.folders;
  if (!options.on_demand.names.empty()) {
    notice("-a has no effect without -m or -hf; give a model an alias in its preset");
  }
  read_presets();
}

void Catalog::read_presets() {
  const std::string& path = options_.on_demand.preset_file;
  Presets presets = path.empty() ? Presets() : Presets::read(path);
  std::vector<Section> sections;
  sections.push_back(parse_section(std::move(presets.common)));
  for (Preset& preset : presets.models) {
    sections.push_back(parse_section(std::move(preset)));
  }
  sections_ = std::move(sections);
}

Catalog::Section Catalog::parse_section(Preset preset) const {
  Section section{.preset = std::move(preset)};
  try {
    std::ignore = section.options.parse(command_line_, section.preset.settings);
  } catch (const Error& error) {
    throw ArgumentError("{}: [{}] {}", options_.on_demand.preset_file, section.preset.name,
                        error.what());
  }
  for (const std::string_view flag : {"--speech-model", "--speech-hf"}) {
    if (section.options.is_given(flag) && !options_.is_given(flag)) {
      notice(fmt::format("{} has no effect in a preset; give it on the command line", flag));
    }
  }
  return section;
}

std::vector<server::Offer> Catalog::list(bool rereads_presets) {
  if (rereads_presets) {
    read_presets();
  }
  const std::vector<LocalModel> listed = hub::list_models(folders_);
  std::vector<server::Offer> offers;
  const auto is_among = [](const LocalModel& model, std::span<const server::Offer> others) {
    return std::ranges::any_of(others, [&](const server::Offer& other) {
      return hub::is_same_name(other.model.name, model.name);
    });
  };
  for (const Section& section : std::span(sections_).subspan(1)) {
    const std::string& name = section.preset.name;
    const LocalModel* found = hub::find_model(listed, name);
    if (found == nullptr && section.options.source.empty()) {
      notice(fmt::format("the preset [{}] is for no model on this machine; pull it, or add `model`",
                         name));
      continue;
    }
    LocalModel model =
        section.options.source.empty() ? *found : preset_model(name, section.options, listed);
    if (is_among(model, offers)) {
      notice(
          fmt::format("the preset [{}] has no effect, since an earlier one is for {} too; give "
                      "it another name, and `model` or `hf-repo`",
                      name, model.name));
      continue;
    }
    if (options_.on_demand.names.empty()) {
      const std::vector<std::string>& aliases = section.options.on_demand.names;
      model.aliases.insert(model.aliases.end(), aliases.begin(), aliases.end());
    }
    offers.push_back(offer(std::move(model), section));
  }
  const std::size_t presets = offers.size();
  for (const LocalModel& model : listed) {
    if (!is_among(model, std::span(offers).first(presets))) {
      offers.push_back(offer(model, sections_.front()));
    }
  }
  return offers;
}

server::Offer Catalog::offer(LocalModel model, const Section& section) const {
  std::vector<Setting> settings = section.preset.settings;
  if (model.source != Source::preset) {
    std::ranges::move(source_settings(model), std::back_inserter(settings));
  }
  settings.push_back({"offline", "true"});  // No request starts a download.
  const std::filesystem::path projector = model.projector;
  server::Offer offer = make_offer(
      std::move(model), section.options, [command_line = command_line_, settings, projector] {
        LocatedModel located;
        std::ignore = located.options.parse(command_line, settings);
        located.options.projector.set_found(projector);
        located.path = located.options.resolve_model(located.options.source);
        located.options.service.speculation =
            located.options.speculation.resolve(located.options.source);
        return located;
      });
  for (const auto& [key, value] : settings) {
    offer.settings += fmt::format("{}={}\n", key, value);
  }
  offer.loads_at_start = section.preset.loads_at_start;
  return offer;
}

}  // namespace kamerton::cli
