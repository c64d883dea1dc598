#include "speech/words/aligner.h"

#include <algorithm>

#include "speech/log_mel.h"
#include "speech/words/alignment_heads.h"
#include "speech/words/time_warping.h"

namespace kamerton::speech {

Aligner::Aligner(const WhisperModel& model, std::string_view preset, Batcher& batcher, int threads)
    : model_(model),
      heads_(choose_alignment_heads(model, preset)),
      batcher_(batcher),
      threads_(threads) {}

std::vector<std::int64_t> Aligner::times(const SearchPlan& plan, std::span<const Token> tokens,
                                         std::int64_t length) const {
  constexpr std::int64_t position_samples = window_samples / WhisperModel::audio_context;
  // Earlier windows' text would triple the pass, and says nothing of this one's times.
  std::vector<Token> text{plan.context.back()};
  for (const std::span<const Token> part : {std::span(plan.task), std::span(plan.said), tokens}) {
    text.insert(text.end(), part.begin(), part.end());
  }
  CrossAttention attention(model_, heads_, plan.window, text);
  batcher_.run(attention);

  // The rows start with the one that predicts the first word: a timestamp, or else the task's last.
  const auto rows = static_cast<int>(plan.said.size() + tokens.size()) + (plan.timestamps ? 0 : 1);
  const auto positions = static_cast<int>(std::max<std::int64_t>(length / position_samples, 1));
  const std::vector<int> starts = warp_time(attention, rows, positions, threads_);
  std::vector<std::int64_t> times(tokens.size() + 1);
  std::transform(starts.rbegin(), starts.rbegin() + std::min(std::ssize(starts), std::ssize(times)),
                 times.rbegin(), [](int position) { return position * position_samples; });
  return times;
}

}  // namespace kamerton::speech
