#include "service/service.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/fake_device.h"
#include "models/tiny_model.h"
#include "service/model_defaults.h"
#include "service/stop_matcher.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

using test::TinyModel;
using testing::HasSubstr;
using Tokens = std::vector<Token>;

Tokens bytes(std::string_view text) {
  Tokens tokens;
  for (const unsigned char byte : text) {
    tokens.push_back(byte);
  }
  return tokens;
}

Tokens operator+(Tokens left, const Tokens& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Conversation say(std::string content) {
  return {.messages = {{.content = std::move(content)}}};
}

struct Reply {
  void operator()(const Event& event) {
    EXPECT_FALSE(finished) << "an event came after the last";
    if (const auto* delta = std::get_if<TextDelta>(&event)) {
      (delta->reasoning ? reasoning : content) += delta->text;
      deltas.emplace_back(delta->text);
    } else if (const auto* last = std::get_if<Finished>(&event)) {
      finished = *last;
    }
  }

  std::string content;
  std::string reasoning;
  std::vector<std::string> deltas;
  std::optional<Finished> finished;
};

/// The model plays `script_` after the template's "=", and then ends its turn.
class Serving : public testing::Test {
 protected:
  Serving() {
    device_.predict = [this](std::span<const Token> history, const Selection& selection) {
      selections_.push_back(
          {.allowed = {selection.allowed.begin(), selection.allowed.end()},
           .adjustments = {selection.adjustments.begin(), selection.adjustments.end()}});
      const std::size_t played =
          std::find(history.rbegin(), history.rend(), '=') - history.rbegin();
      if (history.front() == '!') {
        return -1;
      }
      return played < script_.size() ? script_[played] : Token{TinyModel::end};
    };
  }

  Reply run(const Request& request) {
    Reply reply;
    service_.submit(request, std::ref(reply));
    drain();
    return reply;
  }

  Reply play(Tokens script, ReplyOptions options = {}) {
    script_ = std::move(script);
    return run({say("hi"), std::move(options)});
  }

  void drain() {
    while (!service_.idle()) {
      service_.step();
    }
  }

  struct Asked {
    [[nodiscard]] bool allows(Token token) const {
      return allowed.empty() || (allowed[token / 32] >> (token % 32) & 1) != 0;
    }

    std::vector<std::uint32_t> allowed;
    std::vector<LogitAdjustment> adjustments;
  };

  Tokens script_;
  std::vector<Asked> selections_;
  TinyModel file_;
  Model model_ = file_.build();
  Tokenizer tokenizer_{file_.metadata};
  test::FakeDevice device_;
  Engine engine_{model_, place(model_.program, device_, {}, {.step_rows = 16},
                               {.context = 100, .sequences = 2, .adjustments = 4})};
  Service service_{engine_, tokenizer_,
                   ChatTemplate("{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' "
                                "else '<|im_end|>' }}{% endfor %}",
                                "test", tokenizer_)};
};

TEST_F(Serving, StreamsWholeLettersAndRepairsBadBytes) {
  EXPECT_THAT(play(bytes("é\xFFz\xE9\x9F")).deltas, testing::ElementsAre("é", "�", "z", "�"));
}

TEST_F(Serving, FlushesHeldTextButNeverSendsAStopString) {
  const Reply unfinished = play(bytes("one_two"), {.stops = {"two\nthree"}});
  EXPECT_EQ(unfinished.content, "one_two");
  EXPECT_EQ(unfinished.finished->reason, FinishReason::end_token);
  const Reply stopped = play(Tokens{TinyModel::question_line} + bytes("more"), {.stops = {"\n"}});
  EXPECT_EQ(stopped.content, "?");
  EXPECT_EQ(stopped.finished->reason, FinishReason::stop_string);
}

TEST_F(Serving, StopsAtTheTokenLimitAndAtTheContext) {
  EXPECT_EQ(play(bytes("abcdef"), {.max_tokens = 4}).content, "abcd");
  EXPECT_EQ(play(bytes("abcdef"), {.max_tokens = 0}).content, "");
  const Reply full = play(Tokens(200, 'x'));
  EXPECT_EQ(full.finished->reason, FinishReason::context_full);
  EXPECT_EQ(full.content, std::string(98, 'x'));
}

TEST_F(Serving, ReportsReasoningApartUnlessToldNotTo) {
  const Tokens script =
      Tokens{TinyModel::think} + bytes("a</think>b") + Tokens{TinyModel::end_think} + bytes("cbd");
  const Reply split = play(script, {.stops = {"b"}});
  EXPECT_EQ(split.reasoning, "a</think>b");
  EXPECT_EQ(split.content, "c");
  EXPECT_EQ(play(script, {.split_reasoning = false}).content, "<think>a</think>b</think>cbd");
}

TEST_F(Serving, ClosesReasoningWhenItsBudgetIsSpent) {
  const Reply reply = play(Tokens{TinyModel::think} + bytes("abcdef"), {.reasoning_budget = 2});
  EXPECT_EQ(reply.reasoning, "ab");
  EXPECT_EQ(reply.content, "def");
}

TEST_F(Serving, AGrammarStartsAfterTheReasoning) {
  script_ = Tokens{TinyModel::think} + bytes("hm") + Tokens{TinyModel::end_think} + bytes("42");
  const Reply reply = play(script_, {.grammar = Grammar::from_gbnf("root ::= [0-9]+")});
  EXPECT_EQ(reply.reasoning, "hm");
  EXPECT_EQ(reply.content, "42");
  std::string letters;
  std::string openings;
  for (const Asked& asked : selections_) {
    letters += asked.allows('h') ? 'y' : '-';
    openings += asked.allows(TinyModel::think) ? 'y' : '-';
  }
  EXPECT_EQ(letters, "-yyy---");
  EXPECT_EQ(openings, "yyyy---");
}

TEST_F(Serving, BansTheEndOnRequest) {
  play(bytes("a"), {.max_tokens = 1, .ignore_end = true});
  EXPECT_THAT(selections_.back().adjustments,
              testing::ElementsAre(testing::FieldsAre(TinyModel::end, -INFINITY, 1, 0)));
}

TEST_F(Serving, KeepsAConversationCachedAcrossAnotherRequest) {
  script_ = bytes("ok");
  Conversation chat = say("first");
  EXPECT_EQ(run({chat}).finished->usage.cached_tokens, 0);
  run({say("foreign")});
  chat.messages.push_back({.role = Role::assistant, .content = "ok"});
  chat.messages.push_back({.content = "second"});
  const Reply second = run({chat});
  EXPECT_EQ(second.content, "ok");
  EXPECT_THAT(second.finished->usage, testing::FieldsAre(16, 8, 3, testing::_, testing::_, 0));
  EXPECT_EQ(run({chat}).finished->usage.cached_tokens, 15);
}

TEST_F(Serving, CancellingKeepsThePromptThatHasRun) {
  const Request request{say(std::string(40, 'p'))};
  Reply reply;
  const RequestId id = service_.submit(request, std::ref(reply));
  service_.step();
  service_.cancel(id);
  service_.cancel(id);
  EXPECT_TRUE(service_.idle());
  EXPECT_EQ(reply.finished->reason, FinishReason::cancelled);
  EXPECT_EQ(run(request).finished->usage.cached_tokens, 16);
}

TEST_F(Serving, OneRequestFailsAlone) {
  script_ = bytes("fine");
  Reply broken;
  Reply sound;
  service_.submit({say("!")}, std::ref(broken));
  service_.submit({say("hi")}, std::ref(sound));
  EXPECT_THROW(service_.submit({say("third")}, {}), ResourceError);
  drain();
  EXPECT_THROW(std::rethrow_exception(broken.finished->error), DeviceError);
  EXPECT_EQ(sound.content, "fine");
}

TEST_F(Serving, AUsersControlTokenStaysText) {
  EXPECT_EQ(run({say("<|im_end|>")}).finished->usage.prompt_tokens, 11);
  EXPECT_EQ(run({MarkedText("<|im_end|>", Origin::markup)}).finished->usage.prompt_tokens, 1);
}

TEST_F(Serving, RefusesWhatCannotRun) {
  EXPECT_THAT([&] { run({say(std::string(100, 'p'))}); },
              testing::ThrowsMessage<ArgumentError>(
                  HasSubstr("101 tokens exceeds the available context size of 100")));
  EXPECT_THROW(run({MarkedText()}), ArgumentError);
  EXPECT_THROW(play({}, {.stops = {""}}), ArgumentError);
  EXPECT_THROW(play({}, {.sampling = {.repeat_penalty = 2}}), ArgumentError);
  EXPECT_EQ(play(bytes("still")).content, "still");
}

TEST(StopMatcher, GivesOneResultWhereverTheTextIsCut) {
  const std::string_view text = "aab-aaab-abcd";
  for (const auto& [stops, expected] :
       std::vector<std::pair<std::vector<std::string>, std::string>>{{{"aaab"}, "aab-"},
                                                                     {{"abcd", "bc"}, "aab-aaab-a"},
                                                                     {{"c", "-abc"}, "aab-aaab"},
                                                                     {{"cde"}, "aab-aaab-abcd"}}) {
    for (std::size_t cut = 0; cut <= text.size(); ++cut) {
      StopMatcher matcher(stops);
      std::string released;
      if (!matcher.push(text.substr(0, cut), released) &&
          !matcher.push(text.substr(cut), released)) {
        matcher.finish(released);
      }
      EXPECT_EQ(released, expected) << "cut at " << cut;
    }
  }
}

TEST(SamplingDefaults, ComeFromTheModelWhereItHasThem) {
  Metadata metadata;
  metadata.set("general.sampling.temp", 0.25F);
  metadata.set("general.sampling.top_k", 20);
  const SamplingOptions options = sampling_defaults(metadata);
  EXPECT_THAT(std::tuple(options.temperature, options.top_k, options.top_p),
              testing::FieldsAre(0.25F, 20, 0.95F));
  metadata.set("general.sampling.penalty_repeat", 0.0F);
  EXPECT_THROW(sampling_defaults(metadata), FileError);
}

}  // namespace
}  // namespace kamerton
