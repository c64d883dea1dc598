// Spans of media in prompts, on the CPU's real kernels. The projector's "image" is a text, and its
// rows are that text's own embeddings, so a causal model must answer as it would to the text.

#include "backends/registry/registry.h"
#include "formats/quant/weight_format.h"
#include "service/fixture.h"
#include "service/media/loaded_projector.h"
#include "support/files.h"
#include "text/chat/attachments.h"

namespace kamerton::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int tile_tokens = 40;

class SpelledImage : public PreparedMedia {
 public:
  SpelledImage(std::string text, const Tensor& table) : text_(std::move(text)), table_(table) {}

  [[nodiscard]] MediaLayout layout() const override {
    return {std::vector(text_.size() / tile_tokens, MediaLayout::Piece{"(", tile_tokens}), ")"};
  }

  void fill(int piece, TowerInput& input) const override {
    input = {tile_tokens, {{}}};
    for (const char letter : text_.substr(std::size_t{tile_tokens} * piece, tile_tokens)) {
      const std::vector<float> row = table_.slice(letter, 1).to_floats();
      input.inputs[0].insert(input.inputs[0].end(), row.begin(), row.end());
    }
  }

 private:
  std::string text_;
  const Tensor& table_;
};

class SpellingProjector : public Projector {
 public:
  SpellingProjector(const Model& model, MediaUse::BothWays both_ways, int& decoded)
      : table_(std::get<EmbedOp>(model.program.ops.front()).table), decoded_(decoded) {
    constexpr int width = TinyModel::width;
    const auto times = [&](float factor) {
      return PointwiseOp{.width = width, .scales = std::vector(width, factor)};
    };
    description_ = {
        .placeholder = "<image>",
        .use = {.width = width, .both_ways = both_ways, .longest_span = tile_tokens},
        .tower = {.program = {.activations = {{"rows", width}},
                              .ops = {times(4), times(0.25F)},
                              .layers = {{0, 1}, {1, 2}},
                              .entry_points = {{"encode", {0, 2}, {0}, EntryPoint::Yield::rows}}}},
        .most_rows = tile_tokens,
        .most_tokens = tile_tokens};
  }

  [[nodiscard]] const Description& description() const override { return description_; }

  [[nodiscard]] std::unique_ptr<PreparedMedia> prepare(std::span<const std::byte> file,
                                                       std::string_view name) const override {
    if (file.size() % tile_tokens != 0) {
      throw ArgumentError("{} is damaged", name);
    }
    ++decoded_;
    return std::make_unique<SpelledImage>(
        std::string(reinterpret_cast<const char*>(file.data()), file.size()), table_);
  }

 private:
  Description description_;
  Tensor table_;
  int& decoded_;
};

std::string picture(char first, int tiles = 1) {
  std::string text;
  for (int index = 0; index < tiles * tile_tokens; ++index) {
    text += static_cast<char>('a' + (first + index * index / 3) % 26);
  }
  return text;
}

Conversation show(const std::string& before, const std::vector<std::string>& pictures) {
  Conversation conversation = say(before);
  for (const std::string& file : pictures) {
    attach(conversation.messages[0], {.file = std::make_shared<std::string>(file), .name = "it"});
  }
  conversation.messages[0].content += "what is it?";
  return conversation;
}

class Media : public testing::TestWithParam<const char*> {
 protected:
  Media() {
    options_.cache_secret = directory_.path() / "secret";
    options_.cache_folder = directory_.path() / "prompts";
    start();
  }

  /// Starts afresh, but for what is on disk.
  void start(int step_rows = 64, MediaUse::BothWays both_ways = MediaUse::BothWays::never) {
    if (service_) {
      service_->drain();
      service_->run();
    }
    service_.reset();
    engine_.reset();
    model_ = file_.build();
    OpenedProjector opened{std::make_unique<SpellingProjector>(model_, both_ways, decoded_), "id"};
    add_media_input(model_, opened.projector->description().use);
    const EngineOptions options{.step_rows = step_rows};
    Placement tower = opened.place(registry_.cpu(), {}, options);
    projector_.emplace(std::move(opened), std::move(tower));
    engine_.emplace(model_,
                    place(model_.program, registry_.cpu(), {}, options,
                          {.context = 512, .sequences = 2, .adjustments = 128, .drafts = true}));
    service_.emplace(*engine_, tokenizer_,
                     ChatTemplate("{{ messages[0].content }}", "test", tokenizer_), options_,
                     nullptr, &*projector_);
  }

  Reply ask(const Conversation& conversation, ReplyOptions options = {}) {
    options.max_tokens = 1;
    options.probabilities = 3;
    return answer(*service_, {conversation, options});
  }

  /// How far apart two replies' likeliest tokens are, in log probability.
  static float distance(const Reply& left, const Reply& right) {
    float most = 0;
    for (std::size_t rank = 0; const TokenProbability& own : left.likeliest.at(0)) {
      most = std::max(
          most, std::abs(own.log_probability - right.likeliest.at(0).at(rank++).log_probability));
    }
    return most;
  }

  [[nodiscard]] std::int64_t encoded() const { return service_->counters().encoded_spans; }

  static constexpr float rounding = 1e-3F;

  TemporaryDirectory directory_;
  DeviceRegistry registry_;
  TinyModel file_{GetParam()};
  Tokenizer tokenizer_{file_.metadata};
  Model model_;
  ServiceOptions options_;
  int decoded_ = 0;
  std::optional<LoadedProjector> projector_;
  std::optional<Engine> engine_;
  std::optional<Service> service_;
};

INSTANTIATE_TEST_SUITE_P(Families, Media, testing::Values("llama", "qwen35"));

TEST_P(Media, RowsStandWhereTheirTokensWould) {
  const std::string tiled = picture(1, 3);
  const std::string text = "see (" + picture(2) + ")(" + tiled.substr(0, 40) + "(" +
                           tiled.substr(40, 40) + "(" + tiled.substr(80) + ")what is it?";
  const Reply expected = ask(say(text), {.use_cache = false});
  for (const int step_rows : {7, 64, 512}) {
    start(step_rows);
    const Reply reply = ask(show("see ", {picture(2), tiled}), {.use_cache = false});
    EXPECT_LT(distance(reply, expected), rounding);
    EXPECT_EQ(encoded(), 4);
  }
  EXPECT_GT(distance(ask(show("see ", {picture(2), picture(3, 3)})), expected), rounding);
}

TEST_P(Media, PromptsShareNothingPastAnImageThatDiffers) {
  const std::string before(70, 'x');
  std::string other = picture(1);
  other.back() = '!';
  ask(show(before, {picture(1)}));
  const Reply reply = ask(show(before, {other}));
  EXPECT_LE(reply.cached(), 71);
  EXPECT_LT(distance(reply, ask(show(before, {other}), {.use_cache = false})), rounding);
}

TEST_P(Media, ARepeatEncodesNothingEvenAfterARestart) {
  const Conversation conversation = show("see ", {picture(1, 2)});
  const Reply first = ask(conversation);
  EXPECT_EQ(ask(conversation).cached(), first.finished.value().usage.prompt_tokens - 1);
  ask(show("now look at ", {picture(1, 2)}));
  EXPECT_EQ(encoded(), 2);
  EXPECT_EQ(decoded_, 1);
  start();
  EXPECT_LT(distance(ask(conversation), first), rounding);
  EXPECT_EQ(encoded(), 0);
}

TEST_P(Media, APromptShorterThanAPageOutlastsARestartToo) {
  const Conversation conversation = show("", {picture(1)});
  const Reply first = ask(conversation);
  ASSERT_LT(first.finished.value().usage.prompt_tokens, page_tokens);
  start();
  EXPECT_LT(distance(ask(conversation), first), rounding);
  EXPECT_EQ(encoded(), 0);
}

TEST_P(Media, ScopesShareNoEncodings) {
  for (const char* key : {"one", "two"}) {
    ask(show("see ", {picture(1)}), {.cache_scope = {.api_key = key}});
  }
  EXPECT_EQ(encoded(), 2);
  EXPECT_EQ(decoded_, 2);
}

TEST_P(Media, PenaltiesAndDraftsPassOverSpans) {
  ReplyOptions options{.max_tokens = 8, .ignore_end = true};
  options.sampling.repeat_penalty = 1.5F;
  const Reply reply = answer(*service_, {show("", {picture(1), picture(1)}), options});
  EXPECT_EQ(reply.finished.value().reason, FinishReason::max_tokens);
  EXPECT_EQ(encoded(), 1);
}

TEST_P(Media, BadAttachmentsAreRefusedBeforeAnyWork) {
  EXPECT_THAT([&] { ask(show("", {"short"})); }, ThrowsMessage<ArgumentError>("it is damaged"));
  EXPECT_THROW(ask(show("", std::vector(1000, picture(1, 5)))), ContextOverflowError);
  Conversation heard = show("", {picture(1)});
  heard.messages[0].attachments[0].kind = MediaKind::audio;
  EXPECT_THAT([&] { ask(heard); }, ThrowsMessage<UnsupportedError>(HasSubstr("a recording")));
  EXPECT_THROW(answer(*service_, {Tokens{1, -5, 2}}), ArgumentError);
  EXPECT_EQ(encoded(), 0);
}

using MediaBothWays = Media;
INSTANTIATE_TEST_SUITE_P(Families, MediaBothWays, testing::Values("llama"));

TEST_P(MediaBothWays, NoStepEndsInsideASpan) {
  const Conversation conversation = show("thirty bytes come before them", {picture(1, 3)});
  const Reply causal = ask(conversation, {.use_cache = false});
  start(512, MediaUse::BothWays::always);
  const Reply whole = ask(conversation, {.use_cache = false});
  EXPECT_GT(distance(whole, causal), rounding);

  start(tile_tokens + max_decode_rows, MediaUse::BothWays::always);
  Reply other;
  service_->submit({say("hi"), {.max_tokens = 100, .ignore_end = true}}, std::ref(other));
  service_->step();
  service_->step();
  EXPECT_LT(distance(ask(conversation), whole), rounding);
}

TEST(MediaSpans, AGridTakesPlacesByItsLongerSide) {
  MediaSpans spans;
  spans.add({.begin = 2, .length = 6, .columns = 3});
  spans.add({.begin = 9, .length = 2});
  spans.add({.begin = 11, .length = 4, .columns = 1});
  std::vector<Place> places;
  for (const int position : {1, 2, 4, 5, 7, 8, 10, 11, 14, 15}) {
    places.push_back(spans.place_of(position));
  }
  const std::vector<Place> expected{{1, 1, 1}, {2, 2, 2}, {2, 2, 4}, {2, 3, 2},  {2, 3, 4},
                                    {5, 5, 5}, {7, 7, 7}, {8, 8, 8}, {8, 11, 8}, {12, 12, 12}};
  EXPECT_EQ(places, expected);
}

}  // namespace
}  // namespace kamerton::test
