#include "cli/speech/outputs.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "cli/console.h"
#include "speech/output/text.h"

namespace kamerton::cli {
namespace {

std::string file_name(std::string_view stem, std::string_view extension) {
  return fmt::format("{}.{}", stem, extension);
}

std::string format_as(std::string_view extension, const OutputSettings& settings,
                      const speech::Transcript& transcript,
                      const speech::TranscriptOrigin& origin) {
  if (extension == "json") {
    return speech::format_json(transcript, origin, settings.json_tokens);
  }
  if (extension == "srt") {
    return speech::format_srt(transcript, settings.skipped_cues + 1);
  }
  if (extension == "vtt") {
    return speech::format_vtt(transcript);
  }
  if (extension == "lrc") {
    return speech::format_lrc(transcript);
  }
  return extension == "csv" ? speech::format_csv(transcript) : speech::format_txt(transcript);
}

}  // namespace

void OutputSettings::add_flags(Flags& flags) {
  const auto ask_for = [this](const char* extension, bool with_tokens = false) {
    return [this, extension, with_tokens](const std::string& /*value*/) {
      json_tokens = json_tokens || with_tokens;
      if (std::ranges::count(extensions, extension) == 0) {
        extensions.emplace_back(extension);
      }
    };
  };
  flags.section("Output");
  flags.add({"-otxt,--output-txt", "", "Write FILE.txt, a line for each segment"}, ask_for("txt"));
  flags.add({"-osrt,--output-srt", "", "Write SubRip subtitles"}, ask_for("srt"));
  flags.add({"-ovtt,--output-vtt", "", "Write WebVTT subtitles"}, ask_for("vtt"));
  flags.add({"-olrc,--output-lrc", "", "Write LRC lyrics"}, ask_for("lrc"));
  flags.add({"-ocsv,--output-csv", "", "Write a CSV table"}, ask_for("csv"));
  flags.add({"-oj,--output-json", "", "Write JSON"}, ask_for("json"));
  flags.add({"-ojf,--output-json-full", "", "Write JSON with timed tokens"}, ask_for("json", true));
  flags.add({"-of,--output-file", "PATH", "Their name less the extension, or - for stdout"},
            [this](const std::string& stem) { stems.push_back(stem); });
  flags.add_number({"-on,--offset-n", "N", "Number SubRip's cues from N + 1"}, skipped_cues, 0);
}

const std::string& OutputSettings::stem_for(const std::vector<std::string>& recordings,
                                            std::size_t index) const {
  return index < stems.size() && !stems[index].empty() ? stems[index] : recordings[index];
}

void OutputSettings::check(const std::vector<std::string>& recordings) const {
  if (stems.size() > recordings.size()) {
    throw ArgumentError("-of is given {} times, for {} recording(s); give it once for each",
                        stems.size(), recordings.size());
  }
  if (extensions.empty()) {
    if (!stems.empty()) {
      log::warning("-of has no effect without a format, such as -otxt");
    }
    return;
  }
  std::set<std::filesystem::path> taken;
  for (std::size_t index = 0; index < recordings.size(); ++index) {
    const std::string& stem = stem_for(recordings, index);
    if (stem == "-" && extensions.size() > 1) {
      throw ArgumentError("stdout takes one format; choose one, or name the files with -of");
    }
    std::error_code unknown;
    const std::filesystem::path first = std::filesystem::weakly_canonical(
        std::filesystem::absolute(file_name(stem, extensions.front()), unknown), unknown);
    if (stem != "-" && !unknown && !taken.insert(first).second) {
      throw ArgumentError("two recordings would both write {}.{}; give each its own -of", stem,
                          extensions.front());
    }
  }
}

void OutputSettings::protect_inputs(const std::vector<std::string>& recordings,
                                    const std::vector<std::string>& models) const {
  // Only files of one size can be the same file, which keeps this quick for thousands of them.
  const auto size_of = [](const std::string& path) {
    std::error_code absent;
    return std::filesystem::file_size(path == "-" ? "/dev/stdin" : path, absent);
  };
  std::map<std::uintmax_t, std::vector<std::filesystem::path>> inputs;
  for (const std::vector<std::string>* paths : {&models, &recordings}) {
    for (const std::string& path : *paths) {
      inputs[size_of(path)].emplace_back(path);
    }
  }
  for (std::size_t index = 0; index < recordings.size(); ++index) {
    for (const std::string& extension : extensions) {
      if (const std::string& stem = stem_for(recordings, index); stem != "-") {
        const std::string output = file_name(stem, extension);
        require_not_input(output, inputs[size_of(output)]);
      }
    }
  }
}

Outputs::Outputs(const OutputSettings& settings, const std::string& stem)
    : settings_(settings), stem_(stem) {
  if (!takes_stdout()) {
    for (const std::string& extension : settings.extensions) {
      files_.push_back(std::make_unique<AtomicFile>(file_name(stem, extension), 0));
    }
  }
}

void Outputs::write(const speech::Transcript& transcript, const speech::TranscriptOrigin& origin) {
  for (std::size_t index = 0; index < settings_.extensions.size(); ++index) {
    const std::string& extension = settings_.extensions[index];
    const std::string text = format_as(extension, settings_, transcript, origin);
    if (takes_stdout()) {
      write_output(text);
    } else {
      files_[index]->write(std::as_bytes(std::span(text)));
      files_[index]->commit();
      log::info("wrote {}.{}", stem_, extension);
    }
  }
}

}  // namespace kamerton::cli
