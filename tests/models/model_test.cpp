// What the programs compute is compared with `transformers` in tests/e2e/test_families.py.

#include "models/model.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "models/tiny_model.h"

namespace kamerton {
namespace {

using test::TinyModel;
using testing::AllOf;
using testing::HasSubstr;

template <typename Kind>
void expect_refusal(const TinyModel& file, const std::string& cause) {
  EXPECT_THAT([&] { (void)file.build(); },
              testing::ThrowsMessage<Kind>(AllOf(HasSubstr("tiny.gguf"), HasSubstr(cause))));
}

Rope rope_of(const Model& model) {
  return std::get<AttentionOp>(model.program.ops[2]).heads.rope;
}

class Family : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Models, Family,
                         testing::Values("llama", "qwen2", "qwen3", "qwen3moe", "qwen35",
                                         "qwen35moe", "lfm2", "lfm2moe", "gemma3", "bert"));

TEST_P(Family, NamesEveryMissingTensor) {
  const TinyModel whole(GetParam());
  for (const Tensor& tensor : whole.tensors) {
    TinyModel file = whole;
    file.erase_tensor(tensor.name);
    expect_refusal<FileError>(file, "lacks the tensor " + tensor.name);
  }
}

TEST_P(Family, NamesEveryMisshapenTensor) {
  const TinyModel whole(GetParam());
  for (const Tensor& tensor : whole.tensors) {
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      TinyModel file = whole;
      std::vector<std::int64_t> shape = tensor.shape;
      ++shape[axis];
      file.set_tensor(tensor.name, shape);
      expect_refusal<FileError>(file, tensor.name + " has the shape");
    }
  }
}

TEST(Models, DropRowsRightAfterTheLastAttention) {
  const Program program = TinyModel().build().program;
  std::string names;
  for (const Op& op : program.slice({program.layers.back().begin, program.all().end})) {
    names.append(traits_of(op).name).append(" ");
  }
  EXPECT_EQ(names, "Linear Attention KeepOutputs Linear Linear Linear Linear Select ");
  EXPECT_EQ(program.layers.size(), TinyModel::layers);
}

TEST(Models, TieTheOutputOnlyIfTheFileHasNone) {
  const auto output_name = [](const Model& model) {
    return traits_of(model.program.ops[model.program.ops.size() - 2]).tensors.front()->name;
  };
  TinyModel file;
  EXPECT_EQ(output_name(file.build()), "token_embd.weight");
  file.set_tensor("output.weight", {TinyModel::width, TinyModel::vocabulary});
  EXPECT_EQ(output_name(file.build()), "output.weight");
}

TEST(Models, ASlidingWindowLeavesTheContextWhole) {
  TinyModel file;
  file.metadata.set("llama.attention.sliding_window", 128);
  EXPECT_EQ(file.build().trained_context, 512);
  EXPECT_EQ(std::get<AttentionOp>(file.build().program.ops[2]).window(), 128);
}

TEST(Models, APoolingTypeMakesAnEmbeddingModel) {
  const Model bert = TinyModel("bert").build();
  EXPECT_TRUE(bert.embeds() && bert.program.needs_whole_sequences(bert.text().ops));
  TinyModel file("qwen3");
  EXPECT_FALSE(file.build().embeds());
  file.metadata.set("qwen3.pooling_type", 3);
  const Model pooled = file.build();
  EXPECT_EQ(pooled.embedding_width(), TinyModel::width);
  EXPECT_EQ(pooled.pooling, Pooling::last);
  EXPECT_FALSE(pooled.program.needs_whole_sequences(pooled.text().ops));
  file.metadata.set("qwen3.pooling_type", 4);
  expect_refusal<UnsupportedError>(file, "qwen3.pooling_type");
}

TEST(Models, LeaveOutAMultiTokenPredictionBlock) {
  const Model plain = TinyModel("qwen35").build();
  for (const bool declared : {false, true}) {
    for (const bool present : {false, true}) {
      TinyModel file("qwen35");
      file.metadata.set("qwen35.block_count", TinyModel::layers + 1);
      if (declared) {
        file.metadata.set("qwen35.nextn_predict_layers", 1);
      }
      if (present) {
        file.set_tensor("blk.3.attn_norm.weight", {TinyModel::width});
        file.set_tensor("blk.3.nextn.enorm.weight", {TinyModel::width});
      }
      EXPECT_EQ(file.build().program.ops.size(), plain.program.ops.size());
      EXPECT_EQ(file.build().parameters, plain.parameters);
      file.erase_tensor("blk.2.ffn_up.weight");
      expect_refusal<FileError>(file, "lacks the tensor blk.2.ffn_up.weight");
    }
  }
}

TEST_P(Family, RefusesAbsurdNumbersWithoutAllocatingForThem) {
  const TinyModel whole(GetParam());
  for (const MetadataEntry& entry : whole.metadata.entries()) {
    if (entry.type != ValueType::int32 || !entry.key.starts_with(GetParam())) {
      continue;
    }
    for (const std::int64_t value : {-1LL, 200'000'000LL, 1LL << 40}) {
      // Only learned positions tie the context to a tensor.
      if (value != 200'000'000 || !entry.key.ends_with("context_length")) {
        TinyModel file = whole;
        file.metadata.set(entry.key, value);
        EXPECT_THROW((void)file.build(), FileError) << entry.key << " = " << value;
      }
    }
  }
}

TEST(Models, RefuseWhatTheyWouldRunWrongly) {
  TinyModel extra;
  extra.set_tensor("blk.1.attn_sinks.weight", {2});
  expect_refusal<UnsupportedError>(extra, "blk.1.attn_sinks.weight");
  TinyModel long_rope;
  long_rope.metadata.set("llama.rope.scaling.type", "longrope");
  expect_refusal<UnsupportedError>(long_rope, "longrope");
  expect_refusal<UnsupportedError>(TinyModel("rwkv7"), "rwkv7");
}

TEST_P(Family, RefusesAKeyThatItDoesNotApplyUnlessItIsNeutral) {
  for (const auto& [name, neutral] : {std::pair{".attn_logit_softcapping", 0.0F},
                                      {".attention.max_alibi_bias", 0.0F},
                                      {".residual_scale", 1.0F},
                                      {".rope.scaling.yarn_log_multiplier", 0.0F}}) {
    TinyModel file(GetParam());
    file.metadata.set(GetParam() + name, neutral);
    EXPECT_NO_THROW((void)file.build()) << name;
    file.metadata.set(GetParam() + name, 2.5F);
    expect_refusal<UnsupportedError>(file, name);
  }
  TinyModel rotated(GetParam());
  rotated.metadata.set("prism.hadamard.version", 3);
  expect_refusal<UnsupportedError>(rotated, "prism.hadamard.version");
  TinyModel clamped(GetParam());
  clamped.metadata.set_array(GetParam() + ".swiglu_clamp_exp", std::vector{0.0F, 7.0F, 0.0F});
  expect_refusal<UnsupportedError>(clamped, "swiglu_clamp_exp");
  TinyModel relu(GetParam());
  relu.metadata.set(GetParam() + ".hidden_activation", "relu");
  expect_refusal<UnsupportedError>(relu, "hidden_activation");
}

TEST(Models, AnyDecoderAppliesAScaleACapAndAPatternOfWindows) {
  TinyModel file;
  file.metadata.set("llama.attention.scale", 0.5F);
  file.metadata.set("llama.final_logit_softcapping", 30.0F);
  file.metadata.set("llama.attention.sliding_window", 128);
  file.metadata.set("llama.attention.sliding_window_pattern", 2);
  const Program program = file.build().program;
  const auto attention = [&](int layer) {
    return std::get<AttentionOp>(program.ops[program.layers[layer].begin + 1]);
  };
  EXPECT_EQ(attention(0).heads.scale, 0.5F);
  EXPECT_EQ(attention(0).window(), 128);
  EXPECT_EQ(attention(1).window(), 0);
  EXPECT_EQ(std::get<SelectOp>(program.ops.back()).soft_cap, 30);
}

TEST(Models, RefuseNumbersThatDoNotFitTheTensors) {
  for (const std::string key :
       {"block_count", "embedding_length", "feed_forward_length", "attention.head_count",
        "attention.head_count_kv", "attention.key_length", "rope.dimension_count"}) {
    for (const std::int64_t value : {-1LL, 0LL, 7LL, 200'000'000LL, 1LL << 40}) {
      TinyModel file;
      file.metadata.set("llama." + key, value);
      EXPECT_THROW((void)file.build(), FileError) << key << " = " << value;
    }
  }
  TinyModel file;
  file.metadata.set("llama.rope.freq_base", std::nanf(""));
  expect_refusal<FileError>(file, "llama.rope.freq_base");
}

TEST(Models, OverridesReplaceTheFilesScaling) {
  TinyModel file;
  const Rope plain = rope_of(file.build());
  EXPECT_FLOAT_EQ(plain.frequencies[4], 0.1F);

  file.metadata.set("llama.rope.scaling.type", "none");
  EXPECT_FLOAT_EQ(rope_of(file.build({.factor = 2})).frequencies[4], 0.05F);

  file.metadata.set("llama.rope.scaling.type", "yarn");
  file.metadata.set("llama.rope.scaling.factor", 4.0F);
  const Rope unscaled = rope_of(file.build({.scaling = RopeScaling::none}));
  EXPECT_EQ(unscaled.frequencies, plain.frequencies);
  EXPECT_EQ(unscaled.magnitude, 1);
}

}  // namespace
}  // namespace kamerton
