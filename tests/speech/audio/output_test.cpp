#include <gmock/gmock.h>

#include "speech/output/json.h"
#include "speech/output/text.h"

namespace kamerton::speech {
namespace {

using testing::HasSubstr;

const Transcript plain{.segments = {{0, 2500, " Hello,"}, {2500, 3723040, " wörld."}}};
const Transcript hostile{.segments = {{0, 10, "=1\n\n0 ---> <b>\"&\"\x1b"}}};

TEST(Output, LayoutsAreThoseOfWhisperCli) {
  EXPECT_EQ(format_paragraph(plain), "Hello, wörld.");
  EXPECT_EQ(format_txt(plain), "Hello,\nwörld.\n");
  EXPECT_EQ(format_srt(plain, 7),
            "7\n00:00:00,000 --> 00:00:02,500\n Hello,\n\n"
            "8\n00:00:02,500 --> 01:02:03,040\n wörld.\n\n");
  EXPECT_EQ(format_vtt(plain),
            "WEBVTT\n\n00:00:00.000 --> 00:00:02.500\n Hello,\n\n"
            "00:00:02.500 --> 01:02:03.040\n wörld.\n\n");
  EXPECT_EQ(format_lrc(plain), "[by:kamerton]\n[00:00.00] Hello,\n[00:02.50] wörld.\n");
  EXPECT_EQ(format_csv(plain), "start,end,text\n0,2500,\" Hello,\"\n2500,3723040,\" wörld.\"\n");
}

TEST(Output, TextStaysText) {
  EXPECT_EQ(format_txt(hostile), "=1  0 ---> <b>\"&\"\n");
  EXPECT_THAT(format_srt(hostile), HasSubstr("\n=1  0 --- > <b>\"&\" \n\n"));
  EXPECT_THAT(format_vtt(hostile), HasSubstr("\n=1  0 ---&gt; &lt;b&gt;\"&amp;\" \n\n"));
  EXPECT_THAT(format_csv(hostile), HasSubstr("\n0,10,\" =1  0 ---> <b>\"\"&\"\" \"\n"));
  EXPECT_THAT(format_json(hostile, {"", {}, {}}), HasSubstr(R"("=1\n\n0 ---> <b>\"&\"\u001b")"));
}

TEST(Output, JsonJoinsTokensThatShareALetter) {
  const Transcript transcript{
      .segments = {{.text = "音!", .tokens = {{1, "\xe9\x9f"}, {2, "\xb3"}, {3, "!"}}}}};
  const std::string json = format_json(transcript, {"\xff", {}, {}}, true);
  EXPECT_THAT(json, HasSubstr(R"("text": "音",)"));
  EXPECT_THAT(json, HasSubstr(R"("text": "!",)"));
  EXPECT_THAT(json, HasSubstr(R"("model": "�",)"));
}

}  // namespace
}  // namespace kamerton::speech
