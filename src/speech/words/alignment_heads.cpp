#include "speech/words/alignment_heads.h"

#include <algorithm>

#include "base/error.h"
#include "formats/diagnosis.h"

namespace kamerton::speech {
namespace {

struct Preset {
  std::string_view name;
  int layers;  ///< Of the decoder.
  int heads;
  int vocabulary;
  std::vector<AlignmentHead> chosen;

  [[nodiscard]] bool fits(const WhisperModel& model) const {
    return layers == model.decoder_layers && heads == model.heads;
  }
};

/// large.v2 comes before large.v1, which has its shape and is far rarer.
const std::vector<Preset>& presets() {
  constexpr int english = 51864;
  constexpr int multilingual = 51865;
  constexpr int third_version = 51866;
  // clang-format off
  static const std::vector<Preset> all{
      {"tiny", 4, 6, multilingual, {{2, 2}, {3, 0}, {3, 2}, {3, 3}, {3, 4}, {3, 5}}},
      {"tiny.en", 4, 6, english, {{1, 0}, {2, 0}, {2, 5}, {3, 0}, {3, 1}, {3, 2}, {3, 3}, {3, 4}}},
      {"base", 6, 8, multilingual,
       {{3, 1}, {4, 2}, {4, 3}, {4, 7}, {5, 1}, {5, 2}, {5, 4}, {5, 6}}},
      {"base.en", 6, 8, english, {{3, 3}, {4, 7}, {5, 1}, {5, 5}, {5, 7}}},
      {"small", 12, 12, multilingual,
       {{5, 3}, {5, 9}, {8, 0}, {8, 4}, {8, 7}, {8, 8}, {9, 0}, {9, 7}, {9, 9}, {10, 5}}},
      {"small.en", 12, 12, english,
       {{6, 6}, {7, 0}, {7, 3}, {7, 8}, {8, 2}, {8, 5}, {8, 7}, {9, 0}, {9, 4}, {9, 8}, {9, 10},
        {10, 0}, {10, 1}, {10, 2}, {10, 3}, {10, 6}, {10, 11}, {11, 2}, {11, 4}}},
      {"medium", 24, 16, multilingual, {{13, 15}, {15, 4}, {15, 15}, {16, 1}, {20, 0}, {23, 4}}},
      {"medium.en", 24, 16, english,
       {{11, 4}, {14, 1}, {14, 12}, {14, 14}, {15, 4}, {16, 0}, {16, 4}, {16, 9}, {17, 12},
        {17, 14}, {18, 7}, {18, 10}, {18, 15}, {20, 0}, {20, 3}, {20, 9}, {20, 14}, {21, 12}}},
      {"large.v2", 32, 20, multilingual,
       {{10, 12}, {13, 17}, {16, 11}, {16, 12}, {16, 13}, {17, 15}, {17, 16}, {18, 4}, {18, 11},
        {18, 19}, {19, 11}, {21, 2}, {21, 3}, {22, 3}, {22, 9}, {22, 12}, {23, 5}, {23, 7},
        {23, 13}, {25, 5}, {26, 1}, {26, 12}, {27, 15}}},
      {"large.v1", 32, 20, multilingual,
       {{9, 19}, {11, 2}, {11, 4}, {11, 17}, {22, 7}, {22, 11}, {22, 17}, {23, 2}, {23, 15}}},
      {"large.v3", 32, 20, third_version,
       {{7, 0}, {10, 17}, {12, 18}, {13, 12}, {16, 1}, {17, 14}, {19, 11}, {21, 4}, {24, 1},
        {25, 6}}},
      {"large.v3.turbo", 4, 20, third_version, {{2, 4}, {2, 11}, {3, 3}, {3, 6}, {3, 11}, {3, 14}}},
  };
  // clang-format on
  return all;
}

std::vector<AlignmentHead> heads_by_shape(const WhisperModel& model) {
  for (const Preset& preset : presets()) {
    if (preset.fits(model) && preset.vocabulary == model.vocabulary) {
      return preset.chosen;
    }
  }
  std::vector<AlignmentHead> heads;
  for (int layer = model.decoder_layers / 2; layer < model.decoder_layers; ++layer) {
    for (int head = 0; head < model.heads; ++head) {
      heads.push_back({layer, head});
    }
  }
  return heads;
}

}  // namespace

std::vector<std::string_view> alignment_presets() {
  std::vector<std::string_view> names(presets().size());
  std::ranges::transform(presets(), names.begin(), &Preset::name);
  return names;
}

std::vector<AlignmentHead> choose_alignment_heads(const WhisperModel& model,
                                                  std::string_view preset) {
  if (preset.empty()) {
    return model.alignment_heads.empty() ? heads_by_shape(model) : model.alignment_heads;
  }
  const auto found = std::ranges::find(presets(), preset, &Preset::name);
  if (found == presets().end() || !found->fits(model)) {
    throw ArgumentError(
        "the alignment heads of {} are not for this model, whose decoder has {} layers of {} "
        "heads; leave -dtw out, and the model's own are used",
        quote(preset), model.decoder_layers, model.heads);
  }
  return found->chosen;
}

}  // namespace kamerton::speech
