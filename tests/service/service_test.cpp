#include "service/service.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "service/fixture.h"
#include "service/matcher_pool.h"
#include "service/model_defaults.h"
#include "service/prompts.h"
#include "service/stop_matcher.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::test {
namespace {

using testing::HasSubstr;

Tokens bytes(std::string_view text) {
  Tokens tokens;
  for (const unsigned char byte : text) {
    tokens.push_back(byte);
  }
  return tokens;
}

/// The model plays `script_` after the template's "=", and then ends its turn.
class Serving : public testing::Test {
 protected:
  Serving() {
    device_.predict = [this](std::span<const Token> history, const Selection& selection) {
      selections_.push_back(
          {.allowed = {selection.allowed.begin(), selection.allowed.end()},
           .adjustments = {selection.adjustments.begin(), selection.adjustments.end()}});
      const auto backwards = std::ranges::subrange(history.rbegin(), history.rend());
      const std::size_t played = std::ranges::find(backwards, '=') - backwards.begin();
      if (history.front() == '!') {
        return -1;
      }
      return played < script_.size() ? script_[played] : Token{TinyModel::end};
    };
  }

  Reply run(const Request& request) { return answer(service_, request); }

  Reply play(Tokens script, ReplyOptions options = {}) {
    script_ = std::move(script);
    return run({say("hi"), std::move(options)});
  }

  Reply play_with_tools(Tokens script, ReplyOptions options = {}) {
    script_ = std::move(script);
    selections_.clear();
    Conversation chat = say("");
    chat.tools = {R"({"name": "f"})", R"({"name": "g"})"};
    return run({chat, std::move(options)});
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
                               {.context = 150, .sequences = 2, .adjustments = 4})};
  Service service_{engine_,
                   tokenizer_,
                   ChatTemplate("{% for t in tools or [] %}{{ t.name or t.function.name }}"
                                "{% endfor %}"
                                "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' "
                                "else '<|im_end|>' }}{% endfor %}",
                                "test", tokenizer_),
                   {.max_queued = 1}};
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
  EXPECT_EQ(stopped.stop_string, "\n");
  EXPECT_EQ(stopped.finished->reason, FinishReason::stop_string);
}

TEST_F(Serving, StopsAtTheTokenLimitAndAtTheContext) {
  EXPECT_EQ(play(bytes("abcdef"), {.max_tokens = 4}).content, "abcd");
  EXPECT_EQ(play(bytes("abcdef"), {.max_tokens = 0}).content, "");
  const Reply full = play(Tokens(200, 'x'));
  EXPECT_EQ(full.finished->reason, FinishReason::context_full);
  EXPECT_EQ(full.content, std::string(148, 'x'));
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

TEST_F(Serving, AReplyWithAGrammarCannotEndInsideItsReasoning) {
  const Reply reply = play({TinyModel::think, 'h', TinyModel::end, '4'},
                           {.grammar = Grammar::from_gbnf("root ::= [0-9]+")});
  EXPECT_EQ(reply.reasoning, "h");
  EXPECT_EQ(reply.content, "4");
}

Tokens call_of(const std::string& name) {
  return bytes("<tool_call>\n{\"name\": \"" + name + "\", \"arguments\": {}}\n</tool_call>");
}

auto is_call_of(const std::string& name) {
  return testing::FieldsAre(testing::SizeIs(9), name, "{}");
}

TEST_F(Serving, ReportsToolCallsApartFromContent) {
  const Reply reply = play_with_tools(bytes("So:") + call_of("f"), {.stops = {":x", "name"}});
  EXPECT_EQ(reply.content, "So:");
  EXPECT_THAT(reply.calls, testing::ElementsAre(is_call_of("f")));
  EXPECT_EQ(reply.finished->reason, FinishReason::tool_calls);
  EXPECT_EQ(play_with_tools(bytes("<tool")).content, "<tool");
  EXPECT_THAT(
      play_with_tools(call_of("f"), {.tool_choice = {.mode = ToolChoice::Mode::none}}).calls,
      testing::IsEmpty());
  const Reply single =
      play_with_tools(call_of("g") + call_of("f"), {.tool_choice = {.parallel = false}});
  EXPECT_THAT(single.calls, testing::ElementsAre(is_call_of("g")));
  EXPECT_EQ(single.finished->reason, FinishReason::tool_calls);
}

TEST_F(Serving, ARequiredCallStartsAsSoonAsReasoningEnds) {
  const Tokens reasoning{TinyModel::think, 'h', TinyModel::end_think};
  const ReplyOptions named{.tool_choice = {.mode = ToolChoice::Mode::required, .name = "g"}};
  EXPECT_THAT(play_with_tools(reasoning + call_of("g"), named).calls,
              testing::ElementsAre(is_call_of("g")));
  EXPECT_TRUE(selections_[2].allows('h'));
  EXPECT_FALSE(selections_[3].allows('h') || selections_[3].allows(TinyModel::end));
  EXPECT_EQ(play_with_tools(call_of("f"), named).finished->reason, FinishReason::failed);
  EXPECT_THROW(play({}, named), ArgumentError);
  EXPECT_THROW(
      play_with_tools({}, {.tool_choice = {.mode = ToolChoice::Mode::required, .name = "h"}}),
      ArgumentError);
}

TEST_F(Serving, AGrammarLeavesToolsToChoose) {
  const ReplyOptions digits{.grammar = Grammar::from_gbnf("root ::= [0-9]+")};
  EXPECT_THAT(play_with_tools(call_of("f"), digits).calls, testing::ElementsAre(is_call_of("f")));
  EXPECT_EQ(play_with_tools(bytes("42"), digits).content, "42");
  EXPECT_FALSE(selections_[0].allows('h'));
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
  EXPECT_THAT(second.finished->usage,
              testing::FieldsAre(16, 8, 3, testing::_, testing::_, 0, 0, 0, 0, testing::_, 0));
  EXPECT_EQ(run({chat}).finished->usage.cached_tokens, 15);
}

TEST_F(Serving, StopsAtALineBreakOnceTimeIsUp) {
  const Reply reply = play(bytes("ab\ncd\n"), {.time_limit = std::chrono::milliseconds(0)});
  EXPECT_EQ(reply.content, "ab\n");
  EXPECT_EQ(reply.finished->reason, FinishReason::time_limit);
  EXPECT_EQ(play(bytes("ab\ncd"), {.time_limit = std::chrono::hours(1)}).content, "ab\ncd");
}

TEST_F(Serving, RefusesWhenTheQueueIsFullOrDraining) {
  std::array<Reply, 3> replies;
  for (Reply& reply : replies) {
    service_.submit({say("hi")}, std::ref(reply));
  }
  EXPECT_THROW(run({say("fourth")}), BusyError);
  EXPECT_EQ(service_.counters().queued, 3);
  service_.drain();
  service_.run();
  EXPECT_THAT(replies, testing::Each(testing::Field(&Reply::finished, testing::Ne(std::nullopt))));
  EXPECT_THROW(run({say("late")}), BusyError);
  EXPECT_EQ(service_.counters().refused, 2);
}

TEST_F(Serving, ADevicesFailureReachesEveryRequest) {
  device_.observe = [](const Batch&) { throw DeviceError("it fell off the bus"); };
  std::array<Reply, 3> replies;
  for (Reply& reply : replies) {
    service_.submit({say("hi")}, std::ref(reply));
  }
  EXPECT_THROW(service_.run(), DeviceError);
  for (const Reply& reply : replies) {
    EXPECT_EQ(reply.finished.value().reason, FinishReason::failed);
  }
}

TEST_F(Serving, OneRequestFailsAlone) {
  script_ = bytes("fine");
  Reply broken;
  Reply sound;
  service_.submit({say("!")}, std::ref(broken));
  service_.submit({say("hi")}, std::ref(sound));
  finish_all(service_);
  EXPECT_THROW(std::rethrow_exception(broken.finished->error), DeviceError);
  EXPECT_EQ(sound.content, "fine");
}

TEST_F(Serving, AUsersControlTokenStaysText) {
  EXPECT_EQ(run({say("<|im_end|>")}).finished->usage.prompt_tokens, 11);
  EXPECT_EQ(run({MarkedText("<|im_end|>", Origin::markup)}).finished->usage.prompt_tokens, 1);
}

TEST_F(Serving, RefusesWhatCannotRun) {
  EXPECT_THAT([&] { run({say(std::string(150, 'p'))}); },
              testing::ThrowsMessage<ContextOverflowError>(
                  HasSubstr("151 tokens exceeds the available context size of 150")));
  EXPECT_THROW(run({MarkedText()}), ArgumentError);
  EXPECT_THROW(run({Tokens{TinyModel::vocabulary}}), ArgumentError);
  EXPECT_THROW(run({Infill{}}), UnsupportedError);
  EXPECT_THROW(run({EmbeddingInputs{.inputs = {Tokens{1}}}}), UnsupportedError);
  EXPECT_THROW(play({}, {.probabilities = max_candidates + 1}), ArgumentError);
  EXPECT_THROW(play({}, {.stops = {""}}), ArgumentError);
  EXPECT_THROW(play({}, {.sampling = {.repeat_penalty = 2}}), ArgumentError);
  EXPECT_EQ(play(bytes("still")).content, "still");
}

TEST(Infill, KeepsTheNearestFilesThatFitAndTheUsersTextAsText) {
  TinyModel file;
  const std::vector<std::string> spellings{
      "a", "b", "\n", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<unk>"};
  file.metadata.set_array("tokenizer.ggml.tokens", spellings);
  file.metadata.set_array("tokenizer.ggml.token_type",
                          std::vector<std::int32_t>{1, 1, 1, 3, 3, 3, 2});
  file.metadata.set_array("tokenizer.ggml.scores", std::vector<float>(spellings.size()));
  file.metadata.set<std::int32_t>("tokenizer.ggml.eos_token_id", 6);
  const Tokenizer tokenizer(file.metadata);
  const PromptEncoder encoder(tokenizer, std::nullopt);
  const Infill infill{
      .prefix = "aa", .suffix = "b", .middle = "a", .context = {{.text = "a"}, {.text = "b"}}};
  const auto encode = [&](const Infill& prompt, int room) {
    return encoder.encode(prompt, {.max_tokens = 0}, room).tokens;
  };
  EXPECT_EQ(encode(infill, 13), (Tokens{0, 2, 2, 1, 2, 2, 3, 0, 0, 4, 1, 5, 0}));
  EXPECT_EQ(encode(infill, 12), (Tokens{1, 2, 2, 3, 0, 0, 4, 1, 5, 0}));
  EXPECT_EQ(std::ranges::count(encode({.prefix = "<|fim_middle|>"}, 99), 5), 1);
}

TEST(Probabilities, AreTheSoftmaxOfTheLogitsAndLeaveTheChoiceAlone) {
  const TinyModel file;
  const Model model = file.build();
  const Tokenizer tokenizer(file.metadata);
  DeviceRegistry registry;
  Engine engine(model, place(model.program, registry, {.devices = {"reference"}}, {.context = 32}));
  const SequenceId id = engine.create();
  engine.submit(id, bytes("abc"), {.logits_from = 0});
  const std::span<const float> view = engine.step()[0].prediction.logits;
  const std::vector<float> logits(view.begin(), view.end());
  engine.release(id);
  double sum = 0;
  for (const float logit : logits) {
    sum += std::exp(logit);
  }

  Service service(engine, tokenizer, std::nullopt);
  Request request{bytes("abc"),
                  {.sampling = {.seed = 1, .temperature = 5, .top_k = 2, .top_p = 1, .min_p = 0},
                   .max_tokens = 12}};
  const std::string text = answer(service, request).content;
  request.reply.probabilities = 9;
  const Reply reply = answer(service, request);
  EXPECT_EQ(reply.content, text);
  ASSERT_EQ(reply.likeliest.at(0).size(), 9);
  EXPECT_EQ(logits[reply.likeliest[0][0].token], std::ranges::max(logits));
  for (const auto& [token, log_probability] : {reply.chosen[0], reply.likeliest[0][8]}) {
    EXPECT_NEAR(log_probability, logits[token] - std::log(sum), 1e-4);
  }
}

TEST_F(Serving, AMatcherKeepsItsMasksForTheSameGrammarAndScopeAlone) {
  MatcherPool pool(tokenizer_);
  const auto take = [&](std::string_view source) {
    return pool.take(Grammar::from_gbnf(source), {"a"});
  };
  GrammarMatcher first = take(R"(root ::= "ab")");
  const std::uint32_t* mask = first.allowed().data();
  first.accept('a');
  pool.give_back(std::move(first), {"a"});
  EXPECT_NE(pool.take(Grammar::from_gbnf(R"(root ::= "ab")"), {"b"}).allowed().data(), mask);

  GrammarMatcher other = take(R"(root ::= "ac")");
  other.accept('a');
  EXPECT_THROW(other.accept('b'), ArgumentError);
  GrammarMatcher again = take(R"(root ::= "ab")");
  EXPECT_EQ(again.allowed().data(), mask);
  EXPECT_THROW(again.accept('b'), ArgumentError);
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
}  // namespace kamerton::test
