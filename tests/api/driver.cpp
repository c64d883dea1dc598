// Tests of the C API, through the shared library. KAMERTON_TEST_MODEL names the model that the
// chosen suite needs: the scripted one of server_support.py, all-MiniLM-L6-v2 or whisper-tiny.

#include <gmock/gmock.h>
#include <kamerton/kamerton.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iterator>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

using testing::HasSubstr;

const char* variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
}

class Loaded : public testing::Test {
 protected:
  void SetUp() override {
    const char* device = variable("KAMERTON_TEST_DEVICE");
    const kamerton_load_options options{
        .device = device != nullptr ? device : "CPU", .context = 512, .no_tune = true};
    const char* path = variable("KAMERTON_TEST_MODEL");
    const kamerton_projector projector{.path = variable("KAMERTON_TEST_PROJECTOR")};
    ASSERT_EQ(projector.path == nullptr
                  ? kamerton_load(path, &options, &model)
                  : kamerton_load_with_projector(path, &options, &projector, nullptr, 0, &model),
              KAMERTON_OK)
        << kamerton_last_error();
  }

  void TearDown() override { kamerton_free(model); }

  static void expect_refusal(kamerton_status status, const char* message) {
    EXPECT_EQ(status, KAMERTON_ERROR_ARGUMENT);
    EXPECT_THAT(kamerton_last_error(), HasSubstr(message));
  }

  kamerton_model* model = nullptr;
};

class Text : public Loaded {
 protected:
  /// The scripted model answers "a" without end.
  kamerton_status chat(const kamerton_chat_options& options,
                       const kamerton_message& message = {"user", "Hi"}) {
    reply.clear();
    const auto append = [](const char* text, size_t size, bool /*is_reasoning*/, void* context) {
      auto& self = *static_cast<Text*>(context);
      EXPECT_EQ(text[size], '\0');
      self.reply.append(text, size);
      return self.goes_on();
    };
    return kamerton_chat(model, &message, 1, &options, append, this, &usage);
  }

  std::function<bool()> goes_on = [] { return true; };
  std::string reply;
  kamerton_usage usage{};
};

TEST_F(Text, LoadingFailsWithAStatusAndTheCause) {
  kamerton_model* other = model;
  EXPECT_EQ(kamerton_load("absent.gguf", nullptr, &other), KAMERTON_ERROR_FILE);
  EXPECT_THAT(kamerton_last_error(), HasSubstr("absent.gguf"));
  EXPECT_EQ(other, nullptr);
  const kamerton_load_options options{.device = "Abacus0"};
  EXPECT_EQ(kamerton_load(variable("KAMERTON_TEST_MODEL"), &options, &other),
            KAMERTON_ERROR_DEVICE);
  expect_refusal(kamerton_load(nullptr, nullptr, &other), "`path` must not be null");
}

TEST_F(Text, TokenizeCountsAllAndWritesWhatFits) {
  std::array<int32_t, 3> tokens{-1, -1, -1};
  size_t count = 0;
  // Its tokens are bytes, and then "th".
  EXPECT_EQ(kamerton_tokenize(model, "the<|im_end|>", tokens.data(), 2, &count), KAMERTON_OK);
  EXPECT_EQ(count, 12);
  EXPECT_THAT(tokens, testing::ElementsAre(256, 'e', -1));
  expect_refusal(kamerton_tokenize(model, "a\xff", nullptr, 0, &count), "not UTF-8 at byte 1");
}

TEST_F(Text, ChatStreamsAndReusesItsPrompt) {
  const std::string long_text(200, 'x');
  EXPECT_EQ(kamerton_kind(model), KAMERTON_MODEL_TEXT);
  for (const bool cached : {false, true}) {
    ASSERT_EQ(chat({.max_tokens = 5, .greedy = true}, {"user", long_text.c_str()}), KAMERTON_OK);
    EXPECT_EQ(reply, "aaaaa");
    EXPECT_EQ(usage.generated_tokens, 5);
    EXPECT_TRUE(usage.cut_off);
    EXPECT_EQ(usage.cached_tokens > 100, cached);
  }
}

TEST_F(Text, StopsAndSchemasEndAReply) {
  EXPECT_EQ(chat({.greedy = true, .stop = "aaa"}), KAMERTON_OK);
  EXPECT_EQ(reply, "");
  EXPECT_EQ(chat({.greedy = true, .json_schema = R"({"const": "yes"})"}), KAMERTON_OK);
  EXPECT_EQ(reply, R"("yes")");
  EXPECT_FALSE(usage.cut_off);
}

TEST_F(Text, ACallbackOrAnotherThreadCancels) {
  goes_on = [&] { return reply.size() < 3; };
  EXPECT_EQ(chat({.greedy = true}), KAMERTON_CANCELLED);
  EXPECT_EQ(reply, "aaa");
  goes_on = [&] {
    std::thread(kamerton_cancel, model).join();
    return true;
  };
  EXPECT_EQ(chat({.greedy = true}), KAMERTON_CANCELLED);
  EXPECT_EQ(reply, "a");
  goes_on = [] { return true; };
  kamerton_cancel(model);
  EXPECT_EQ(chat({.max_tokens = 2, .greedy = true}), KAMERTON_OK);
}

TEST_F(Text, MistakesLeaveTheModelUsable) {
  expect_refusal(chat({}, {"wizard", "Hi"}), "\"wizard\" must be");
  expect_refusal(chat({}, {"user", nullptr}), "`content`");
  expect_refusal(chat({}, {"user", std::string(600, 'x').c_str()}),
                 "exceeds the available context");
  expect_refusal(chat({.json_schema = "{"}), "JSON");
  float value = 0;
  expect_refusal(kamerton_embed(model, "Hi", &value, 1), "needs an embedding model");
  goes_on = [&] {
    expect_refusal(chat({}), "running another call");
    return false;
  };
  EXPECT_EQ(chat({}), KAMERTON_CANCELLED);
  goes_on = []() -> bool { throw std::runtime_error("from the callback"); };
  EXPECT_EQ(chat({}), KAMERTON_ERROR_INTERNAL);
  goes_on = [] { return true; };
  EXPECT_EQ(chat({.max_tokens = 2, .greedy = true}), KAMERTON_OK);
  EXPECT_EQ(reply, "aa");
}

using Embedding = Loaded;

TEST_F(Embedding, MatchesThePublishedSimilarities) {
  const auto embed = [&](const char* text) {
    std::vector<float> values(kamerton_embedding_size(model));
    EXPECT_EQ(kamerton_embed(model, text, values.data(), values.size()), KAMERTON_OK);
    return values;
  };
  const auto cosine = [&](const char* left, const char* right) {
    const std::vector<float> values = embed(left);
    return std::inner_product(values.begin(), values.end(), embed(right).begin(), 0.0);
  };
  // From the quick start of sentence-transformers.
  ASSERT_EQ(kamerton_embedding_size(model), 384);
  EXPECT_NEAR(cosine("The weather is lovely today.", "It's so sunny outside!"), 0.6660, 0.002);
  EXPECT_NEAR(cosine("The weather is lovely today.", "He drove to the stadium."), 0.1046, 0.002);
  float value = 0;
  expect_refusal(kamerton_embed(model, "Hi", &value, 385), "from 1 to 384");
}

using Reranking = Loaded;

TEST_F(Reranking, MatchesThePublishedScores) {
  ASSERT_EQ(kamerton_kind(model), KAMERTON_MODEL_RERANKER);
  // From the model's card.
  const char* query = "How many people live in Berlin?";
  const std::vector<const char*> documents{
      "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
      "kilometers.",
      "Berlin is well known for its museums.", nullptr};
  std::vector<float> scores(documents.size());
  ASSERT_EQ(kamerton_rerank(model, query, documents.data(), 2, scores.data()), KAMERTON_OK);
  EXPECT_NEAR(scores[0], 8.607, 0.01);
  EXPECT_NEAR(scores[1], -4.320, 0.01);
  expect_refusal(kamerton_rerank(model, query, documents.data(), 3, scores.data()), "null");
  expect_refusal(kamerton_rerank(model, query, documents.data(), 0, scores.data()), "no documents");
  expect_refusal(kamerton_embed(model, query, scores.data(), 1), "this is a reranking model");
}

using Adapters = Text;

TEST_F(Adapters, ScalesChangeTheReplyAndZeroRestoresIt) {
  const auto answer = [&] {
    EXPECT_EQ(chat({.max_tokens = 16, .greedy = true}), KAMERTON_OK) << kamerton_last_error();
    return reply;
  };
  const std::string plain = answer();
  expect_refusal(kamerton_set_adapter_scale(model, 0, 1), "has 0 adapters");
  kamerton_free(model);

  const kamerton_load_options options{.device = "CPU", .no_tune = true};
  const kamerton_adapter adapter{variable("KAMERTON_TEST_ADAPTER"), 1};
  ASSERT_EQ(
      kamerton_load_with_adapters(variable("KAMERTON_TEST_MODEL"), &options, &adapter, 1, &model),
      KAMERTON_OK)
      << kamerton_last_error();
  EXPECT_NE(answer(), plain);
  EXPECT_EQ(kamerton_set_adapter_scale(model, 0, 0), KAMERTON_OK);
  EXPECT_EQ(answer(), plain);
}

using Speech = Loaded;

TEST_F(Speech, FilesAndSamplesGiveTheWords) {
  const char* path = variable("KAMERTON_TEST_RECORDING");
  const auto append = [](const kamerton_segment* segment, void* text) {
    EXPECT_STREQ(segment->language, "en");
    static_cast<std::string*>(text)->append(segment->text);
    return true;
  };
  std::string text;
  EXPECT_EQ(kamerton_transcribe_file(model, path, nullptr, append, &text), KAMERTON_OK);
  EXPECT_THAT(text, HasSubstr("what your country can do for you"));

  // The file ends with 11 s of 16-bit samples.
  std::vector<int16_t> integers(176000);
  const auto bytes = static_cast<std::streamsize>(integers.size() * sizeof(int16_t));
  std::ifstream file(path, std::ios::binary);
  file.seekg(-bytes, std::ios::end).read(reinterpret_cast<char*>(integers.data()), bytes);
  std::vector<float> samples(integers.begin(), integers.end());
  for (float& sample : samples) {
    sample /= 32768;
  }
  std::string same;
  EXPECT_EQ(kamerton_transcribe(model, samples.data(), samples.size(), nullptr, append, &same),
            KAMERTON_OK);
  EXPECT_EQ(same, text);

  const auto check_words = [](const kamerton_segment* segment, void* all) {
    std::string own;
    for (const kamerton_word& word : std::span(segment->words, segment->word_count)) {
      EXPECT_TRUE(segment->start_ms <= word.start_ms && word.end_ms <= segment->end_ms);
      own += word.text;
    }
    EXPECT_LE(own.size(), 20);
    *static_cast<std::string*>(all) += own;
    return true;
  };
  const kamerton_segment_options timed{.word_times = true, .max_length = 20};
  ASSERT_EQ(kamerton_set_segment_options(model, &timed), KAMERTON_OK);
  std::string words;
  EXPECT_EQ(kamerton_transcribe_file(model, path, nullptr, check_words, &words), KAMERTON_OK);
  EXPECT_EQ(words, text);

  const kamerton_speech_options klingon{.language = "tlh"};
  expect_refusal(kamerton_transcribe_file(model, path, &klingon, append, &text), "tlh");
  EXPECT_EQ(kamerton_transcribe_file(model, "absent.wav", nullptr, append, &text),
            KAMERTON_ERROR_FILE);
}

class Images : public Loaded {
 protected:
  kamerton_status chat(const std::vector<kamerton_attachment>& attachments) {
    const kamerton_message message{"user", "Qué es?"};
    const kamerton_chat_options options{.max_tokens = 1};
    const auto ignore = [](const char*, size_t, bool, void*) { return true; };
    return kamerton_chat_with_attachments(model, &message, 1, attachments.data(),
                                          attachments.size(), &options, ignore, nullptr, &usage);
  }

  [[nodiscard]] kamerton_attachment image_at(size_t offset) const {
    return {
        .kind = KAMERTON_MEDIA_IMAGE, .data = file.data(), .size = file.size(), .offset = offset};
  }

  std::ifstream stream{variable("KAMERTON_TEST_IMAGE"), std::ios::binary};
  std::string file{std::istreambuf_iterator<char>(stream), {}};
  kamerton_usage usage{};
};

TEST_F(Images, GoWhereTheirOffsetsSay) {
  EXPECT_TRUE(kamerton_takes(model, KAMERTON_MEDIA_IMAGE));
  EXPECT_FALSE(kamerton_takes(model, KAMERTON_MEDIA_AUDIO));
  ASSERT_EQ(chat({}), KAMERTON_OK);
  const int bare = usage.prompt_tokens;
  ASSERT_EQ(chat({image_at(0), image_at(4)}), KAMERTON_OK) << kamerton_last_error();
  EXPECT_GT(usage.prompt_tokens, bare + 2 * 64);
  ASSERT_EQ(chat({image_at(4), image_at(0)}), KAMERTON_OK);
  EXPECT_EQ(usage.cached_tokens, usage.prompt_tokens - 1);
  ASSERT_EQ(chat({image_at(0), image_at(8)}), KAMERTON_OK);
  EXPECT_LT(usage.cached_tokens, usage.prompt_tokens - 64);
}

TEST_F(Images, AreChecked) {
  expect_refusal(chat({image_at(3)}), "between its message's characters");
  expect_refusal(chat({image_at(9)}), "between its message's characters");
  expect_refusal(chat({{.data = "", .message = 1}}), "a `message` below 1");
  expect_refusal(chat({{}}), "must not be null");
  expect_refusal(chat({image_at(0), {.data = file.data(), .size = 40}}),
                 "`attachments[1]` is a PNG image that is cut off");
  EXPECT_NE(chat({{.kind = KAMERTON_MEDIA_AUDIO, .data = ""}}), KAMERTON_OK);
}

}  // namespace
