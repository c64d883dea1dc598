#include "speech/words/words.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "speech/recording.h"
#include "speech/vad/timeline.h"
#include "speech/words/alignment_heads.h"

namespace kamerton::speech {
namespace {

using testing::ElementsAre;
using Texts = std::vector<std::string>;

/// Each token takes 100 ms.
TranscriptSegment spoken(const Texts& pieces) {
  TranscriptSegment segment;
  for (const std::string& piece : pieces) {
    segment.tokens.push_back(
        {.text = piece, .start_ms = segment.end_ms, .end_ms = segment.end_ms + 100});
    segment.end_ms += 100;
  }
  segment.words = find_words(segment.tokens);
  return segment;
}

Texts texts_of(const auto& parts) {
  Texts texts;
  for (const auto& part : parts) {
    texts.push_back(part.text);
  }
  return texts;
}

Texts words_of(const Texts& pieces) {
  return texts_of(spoken(pieces).words);
}

TEST(Words, StartAtSpacesAndKeepTheirPunctuation) {
  EXPECT_THAT(words_of({" \"", "Don", "'t", " re", "-", "read", " 3", ".", "5", ".\""}),
              ElementsAre(" \"Don't", " re-read", " 3.5.\""));
  EXPECT_THAT(words_of({" -", " Qu", "oi", " ?", " ", "\xC3", "\x87", "a"}),
              ElementsAre(" - Quoi ?", " Ça"));
  EXPECT_THAT(words_of({" 안", "녕", "하세요", " 여러분"}), ElementsAre(" 안녕하세요", " 여러분"));
  EXPECT_THAT(words_of({" ♪", " ♪"}), ElementsAre(" ♪ ♪"));
}

TEST(Words, ComeFromADictionaryWhereThereAreNoSpaces) {
  EXPECT_THAT(words_of({"今", "日", "は", "「", "\xE6\x9D", "\xB1", "京", "」", "へ", "。"}),
              ElementsAre("今日", "は", "「東京」", "へ。"));
  EXPECT_THAT(words_of({"我", "们", "喜", "欢", "Lin", "ux", "，", "谢", "谢"}),
              ElementsAre("我们", "喜欢", "Linux，", "谢谢"));
  EXPECT_THAT(words_of({"ภา", "ษา", "ไ", "ทย"}), ElementsAre("ภาษา", "ไทย"));
}

TEST(Words, LoseOnlyThePunctuationAroundThem) {
  EXPECT_EQ(without_punctuation(" \"Don't,\""), "Don't");
  EXPECT_EQ(without_punctuation("「東京」。"), "東京");
  EXPECT_EQ(without_punctuation(" ($5%)"), "$5%");
  EXPECT_EQ(without_punctuation("..."), "...");
}

TEST(Wrap, CountsLettersAndCutsNone) {
  const TranscriptSegment segment = spoken({" При", "\xD0", "\xB2", "ет", " всем", "."});
  EXPECT_THAT(texts_of(wrap(segment, {.max_length = 1})),
              ElementsAre(" При", "в", "ет", " всем", "."));
  EXPECT_THAT(texts_of(wrap(segment, {.max_length = 12})), ElementsAre(" Привет всем", "."));
  EXPECT_THAT(texts_of(wrap(segment, {.max_length = 13})), ElementsAre(" Привет всем."));
  const auto parts = wrap(segment, {.max_length = 12, .split_on_word = true});
  EXPECT_THAT(texts_of(parts), ElementsAre(" Привет", " всем."));
  EXPECT_EQ(parts[0].end_ms, 400);
  EXPECT_EQ(parts[1].start_ms, 400);
}

TEST(Timeline, PutsAWordOnOneSideOfASilence) {
  Timeline timeline;
  timeline.keep(samples_in(5000), samples_in(5150));
  timeline.keep(samples_in(60'000), samples_in(61'000));
  // The second word is heard from 100 ms to 700 ms, and the second part from 550 ms.
  TranscriptSegment segment = spoken({" a", " b", "b", "b", "b", "b", "b", " c"});
  timeline.restore_times(segment);
  const auto parts = wrap(segment, {.vad = {.enabled = true}});
  ASSERT_THAT(texts_of(parts), ElementsAre(" a", " bbbbbb c"));
  EXPECT_EQ(parts[0].start_ms, 5000);
  EXPECT_EQ(parts[0].end_ms, 5100);
  EXPECT_EQ(parts[1].start_ms, 60'000);
  EXPECT_EQ(parts[1].end_ms, 60'250);
}

TEST(AlignmentHeads, AreTheLaterLayersOfAnUnknownShape) {
  WhisperModel model;
  model.decoder_layers = 2;
  model.heads = 20;
  const std::vector<AlignmentHead> heads = choose_alignment_heads(model, "");
  EXPECT_EQ(heads.size(), 20);
  EXPECT_THAT(heads, testing::Each(testing::Field(&AlignmentHead::layer, 1)));
  EXPECT_THROW(choose_alignment_heads(model, "large.v3"), ArgumentError);
}

}  // namespace
}  // namespace kamerton::speech
