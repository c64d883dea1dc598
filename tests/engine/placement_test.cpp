#include "engine/placement.h"

#include <gmock/gmock.h>

#include <deque>
#include <tuple>

#include "base/error.h"
#include "engine/engine.h"
#include "engine/fake_device.h"
#include "engine/pipeline.h"
#include "engine/placement/fit.h"
#include "engine/placement/report.h"
#include "engine/placement/spare_slots.h"
#include "models/tiny_model.h"

namespace kamerton {
namespace {

using test::FakeDevice;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

/// Replaces each layer's feed-forward block with two of eight experts. Fake devices never read
/// them.
Program with_experts(Program program) {
  const auto stack = [](std::int64_t columns, std::int64_t rows) {
    static const std::vector<std::byte> bytes(sizeof(float) * 8 * 64 * 96);
    return Tensor{.shape = {columns, rows, 8}, .bytes = bytes};
  };
  const auto route = static_cast<ActivationId>(program.activations.size());
  program.activations.push_back({"route", 5});
  for (const OpRange layer : program.layers) {
    const ActivationId residual = std::get<LinearOp>(program.ops[layer.end - 1]).output;
    program.ops[layer.end - 2] =
        RouteOp{.input = residual, .router = {.shape = {64, 8}}, .used = 2, .output = route};
    program.ops[layer.end - 1] = ExpertsOp{.residual = residual,
                                           .route = route,
                                           .gate = stack(64, 96),
                                           .up = stack(64, 96),
                                           .down = stack(96, 64)};
  }
  return program;
}

/// Gives each layer latent attention, whose matrices fake devices never read.
Program with_latent_attention(Program program) {
  for (Op& op : program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      op = LatentAttentionOp{.queries = attention->input,
                             .latents = attention->input,
                             .norm = {std::vector<float>(32)},
                             .rope = {.frequencies = std::vector<float>(16)},
                             .key_up = {.name = "attn_k_b.weight", .shape = {32, 32, 2}},
                             .value_up = {.name = "attn_v_b.weight", .shape = {32, 32, 2}},
                             .output = attention->output};
    }
  }
  return program;
}

/// The model has three layers and an output matrix, so it needs four units of memory.
class Placing : public testing::Test {
 protected:
  Placement on_gpus(const std::vector<int>& free_units, EngineOptions options = {},
                    const Capacity& capacity = {.context = 4096}, int host_units = 100) {
    const Device* host = add_device("CPU", DeviceKind::cpu, host_units);
    std::vector<const Device*> gpus(free_units.size());
    for (std::size_t index = 0; index < gpus.size(); ++index) {
      gpus[index] = add_device("GPU" + std::to_string(index), DeviceKind::gpu, free_units[index]);
    }
    options.fit_margin = margin_units * FakeDevice::unit_bytes;
    return settles ? settle(program, *host, gpus, options, capacity)
                   : place(program, *host, gpus, options, capacity);
  }

  std::string layout(const std::vector<int>& free_units, const EngineOptions& options = {}) {
    return on_gpus(free_units, options).describe(program);
  }

  Program program = test::TinyModel().build().program;
  int margin_units = 0;
  bool settles = false;
  std::function<void(FakeDevice&)> adjust = [](FakeDevice& /*device*/) {};

 private:
  const Device* add_device(const std::string& name, DeviceKind kind, int free_units) {
    adjust(devices_.emplace_back(name, kind, free_units));
    return &devices_.back();
  }

  std::deque<FakeDevice> devices_;
};

/// Each layer's experts need four more units, which makes sixteen.
class PlacingExperts : public Placing {
 protected:
  PlacingExperts() { program = with_experts(program); }
};

/// A slot in one layer needs half a unit.
class CachingExperts : public PlacingExperts {
 protected:
  CachingExperts() {
    adjust = [](FakeDevice& device) { device.bus_rate = 6e9; };
  }

  /// How many layers' experts are cached, and in how many slots each.
  std::pair<int, int> caches(int gpu_units, const EngineOptions& options = {},
                             int host_units = 100) {
    const Placement placement = on_gpus({gpu_units}, options, {.context = 4096}, host_units);
    const StagePlan& gpu = placement.stages.back();
    EXPECT_LE(gpu.memory.total(), gpu.free_bytes);
    EXPECT_EQ(placement.stages.size() == 1 && placement.fallback != nullptr, !gpu.cached.empty());
    return {gpu.cached.size(), gpu.expert_slots};
  }

  static constexpr std::pair<int, int> none{0, 0};
};

TEST_F(CachingExperts, TakesInLayersUntilTheCacheIsAmple) {
  EXPECT_EQ(caches(16), none);
  EXPECT_EQ(caches(15), std::pair(1, 6));
  EXPECT_EQ(caches(14), std::pair(2, 6));
  EXPECT_EQ(caches(10), std::pair(3, 4));
  EXPECT_EQ(caches(5), std::pair(3, 0));
  EXPECT_EQ(on_gpus({10}).step_rows, 4096);
  EXPECT_THAT(format_plan(program, on_gpus({10})),
              testing::Contains(AllOf(HasSubstr("4 of 8 experts in each of 3 layers"),
                                      HasSubstr("12.00 MiB of pinned"))));
}

TEST_F(CachingExperts, GivesItsFallbackRowsToScoreAPromptWith) {
  const auto outputs = [&] {
    return on_gpus({10}, {}, {.context = 4096, .scores_prompts = true})
        .fallback->options.limits.outputs;
  };
  const int fitted = outputs();
  settles = true;
  EXPECT_GT(outputs(), fitted);
}

TEST_F(CachingExperts, LeavesTheHostSomeOfItsMemory) {
  EXPECT_EQ(caches(10, {}, 12), std::pair(2, 2));
  EXPECT_EQ(caches(10, {}, 8), none);
}

TEST_F(CachingExperts, FollowsTheFlags) {
  constexpr std::uint64_t unit = FakeDevice::unit_bytes;
  // Once the cache is at its bound, further layers keep their own experts.
  EXPECT_EQ(caches(10, {.expert_cache_bytes = 0}), std::pair(2, 0));
  EXPECT_EQ(caches(10, {.expert_cache_bytes = unit}), std::pair(2, 1));
  EXPECT_EQ(caches(10, {.stream = false}), none);
  EXPECT_EQ(caches(10, {.cpu_expert_layers = 2}), std::pair(2, 2));
  EXPECT_EQ(caches(10, {.cpu_expert_layers = 3, .expert_cache_bytes = 3 * unit}), std::pair(3, 2));
  EXPECT_EQ(on_gpus({10}, {.step_rows = 512}).step_rows, 512);
}

TEST_F(CachingExperts, NeedsAFastBusUnlessItIsAskedFor) {
  adjust = [](FakeDevice& /*device*/) {};
  EXPECT_EQ(caches(10), none);
  EXPECT_EQ(caches(10, {.expert_cache_bytes = 0}), none);
  EXPECT_EQ(caches(10, {.expert_cache_bytes = 6 * FakeDevice::unit_bytes}), std::pair(3, 4));
}

TEST_F(CachingExperts, NeedsMoreOfTheBusAndTheCardIfTheCpuCannotShareMisses) {
  const auto alone_at = [&](double rate) {
    adjust = [=](FakeDevice& device) {
      device.bus_rate = rate;
      device.shares_with_cpu = false;
    };
  };
  alone_at(6e9);
  EXPECT_EQ(caches(10), none);
  alone_at(12e9);
  EXPECT_EQ(caches(10), std::pair(3, 4));
  EXPECT_EQ(caches(5), none);
  EXPECT_EQ(caches(10, {.expert_cache_bytes = 0}), none);
}

TEST_F(CachingExperts, GivesWayToTheCpuIfMemoryCannotBePinned) {
  Model model = test::TinyModel().build();
  model.program = program;
  const auto loaded = [&](bool can_pin) {
    adjust = [=](FakeDevice& device) {
      device.bus_rate = 6e9;
      device.can_pin = can_pin;
    };
    return Engine(model, on_gpus({10})).placement().describe(program);
  };
  EXPECT_EQ(loaded(true), "GPU0 (cached experts)");
  EXPECT_THAT(loaded(false), HasSubstr("CPU (experts of 2 layers)"));
}

TEST_F(PlacingExperts, ReadsExpertsThatExceedTheHostFromTheFile) {
  const auto on_host = [&](int units, const EngineOptions& options = {}) {
    return on_gpus({}, options, {.context = 4096}, units);
  };
  EXPECT_EQ(on_host(16).describe(program), "CPU");
  const Placement placement = on_host(12);
  EXPECT_EQ(placement.describe(program), "CPU (experts read as needed)");
  EXPECT_THAT(format_plan(program, placement),
              testing::Contains(AllOf(HasSubstr("4 of 8 experts in each of 3 layers"),
                                      HasSubstr("reads the others from the file"))));
  EXPECT_THAT(placement.warnings, ElementsAre(HasSubstr("needs 16.00 MiB")));
  // A token's own experts must fit, and the flags may forbid depending on the file.
  EXPECT_EQ(on_host(8).stages.front().expert_slots, 2);
  EXPECT_THROW(on_host(7), ResourceError);
  EXPECT_THROW(on_host(12, {.stage = {.copy_weights = true}}), ResourceError);
  EXPECT_THROW(on_host(12, {.stage = {.lock_memory = true}}), ResourceError);

  const Placement beside_gpu = on_gpus({8}, {}, {.context = 4096}, 6);
  EXPECT_EQ(beside_gpu.describe(program),
            "CPU (experts of 2 layers, read as needed) + GPU0 (3 layers)");
  EXPECT_EQ(beside_gpu.stages.front().expert_slots, 5);
  EXPECT_THAT(beside_gpu.warnings, ElementsAre(HasSubstr("prompts will not send"),
                                               HasSubstr("read from the file as needed")));
}

TEST_F(PlacingExperts, PrefersAShorterContextToReadingExperts) {
  adjust = [](FakeDevice& device) { device.page_bytes = FakeDevice::unit_bytes / 64; };
  const auto describe = [&](int host_units, std::optional<int> least_context) {
    return on_gpus({}, {}, {.context = 4096, .least_context = least_context}, host_units)
        .describe(program);
  };
  EXPECT_EQ(describe(17, std::nullopt), "CPU (experts read as needed)");
  EXPECT_THROW(describe(17, 1024), ResourceError);
  EXPECT_EQ(describe(16, 1024), "CPU (experts read as needed)");
}

TEST_F(Placing, LeavesOnlyMatricesOnTheHostIfTheirCachesHaveRoom) {
  // A layer has four of them, and the output one: 30 units in all.
  adjust = [](FakeDevice& device) { device.linear_bytes = 2 * FakeDevice::unit_bytes; };
  const Placement placement = on_gpus({22});
  EXPECT_EQ(placement.describe(program), "CPU (matrices of 1 layer) + GPU0 (3 layers)");
  EXPECT_THAT(placement.warnings, ElementsAre(HasSubstr("matrices of 1 of 3 layers")));
  // Generation goes to the host before and after that layer's attention, and a prompt never.
  EXPECT_EQ(placement.route_for(1).ranges.size(), 5);
  EXPECT_EQ(placement.route_for(512).ranges.size(), 1);

  const std::string whole = "CPU (1 layer) + GPU0 (2 layers)";
  EXPECT_EQ(layout({21}), whole);
  EXPECT_EQ(layout({22}, {.gpu_layers = 3}), whole);
  EXPECT_EQ(layout({22}, {.stream = false}), whole);
}

TEST_F(Placing, KeepsAHeadsMatricesWithItsCache) {
  program = with_latent_attention(program);
  adjust = [](FakeDevice& device) { device.linear_bytes = 2 * FakeDevice::unit_bytes; };
  const int latent = program.layers.front().begin + 1;
  const auto device_of = [&](const Placement& placement, int rows) {
    const std::vector<StageRange>& ranges = placement.route_for(rows).ranges;
    const auto range = std::ranges::upper_bound(ranges, latent, {},
                                                [](const StageRange& any) { return any.ops.end; });
    return placement.stages[range->stage].device->info().name;
  };
  const Placement divided = on_gpus({22});
  EXPECT_EQ(divided.describe(program), "CPU (matrices of 1 layer) + GPU0 (3 layers)");
  EXPECT_EQ(device_of(divided, 1), "GPU0");

  const Placement streaming = on_gpus({22}, {.gpu_layers = 3});
  EXPECT_THAT(streaming.stages.back().streamed, testing::SizeIs(4));
  EXPECT_EQ(device_of(streaming, 512), "CPU");

  const Placement named = on_gpus({99}, {.overrides = {{"attn_[kv]_b", "CPU"}}});
  EXPECT_EQ(named.describe(program), "GPU0");
  EXPECT_THAT(named.warnings, ElementsAre(HasSubstr("6 tensors that it names stay")));
}

TEST_F(Placing, SaysWhichCacheFormatsChangeNothing) {
  const auto idle = [&](CacheFormats formats) {
    return list_idle_settings(program, {.cache = formats});
  };
  const CacheFormats keys{.keys = WeightFormat::q8_0};
  const CacheFormats values{.values = WeightFormat::q8_0};
  EXPECT_THAT(idle(values), IsEmpty());
  program = with_latent_attention(program);
  EXPECT_THAT(idle(keys), IsEmpty());
  EXPECT_THAT(idle(values), ElementsAre(HasSubstr("-ctv has no effect")));
  program = test::TinyModel().build().program;
  test::remove_attention(program);
  EXPECT_THAT(idle({}), IsEmpty());
  EXPECT_THAT(idle(keys), ElementsAre(HasSubstr("no KV cache")));
}

TEST_F(Placing, GivesEachSequenceAWholeContextIfPagesAreEmpty) {
  const Capacity shared{.context = 640, .sequences = 4, .pages = 14};
  EXPECT_EQ(on_gpus({9}, {}, shared).options.limits.pages, 14);
  test::remove_attention(program);
  EXPECT_EQ(on_gpus({9}, {}, shared).options.limits.pages, 44);
  EXPECT_THAT([&] { on_gpus({}, {}, shared, 0); },
              ThrowsMessage<ResourceError>(testing::EndsWith("is free; choose a smaller model")));
}

TEST_F(Placing, LeavesAnNgramTableInTheFileWhateverIsOffloaded) {
  test::add_ngram_op(program);
  for (const EngineOptions& options :
       {EngineOptions(), {.gpu_layers = all_layers, .overrides = {{"per_layer", "CPU"}}}}) {
    const Placement placement = on_gpus({4}, options, {.context = 4096}, 0);
    EXPECT_EQ(placement.describe(program), "CPU (n-gram table) + GPU0 (3 layers)");
    EXPECT_THAT(placement.warnings, IsEmpty());
    EXPECT_THAT(placement.routes, testing::SizeIs(1));
    EXPECT_THAT(placement.working_stages(), testing::SizeIs(1));
  }
  EXPECT_THAT(on_gpus({3}).working_stages(), testing::SizeIs(2));
  EXPECT_THAT(
      format_plan(program, on_gpus({4})),
      testing::Contains("CPU reads the 65.00 KiB of the n-gram table from the file as needed"));
  EXPECT_THAT(list_idle_settings(program, {}), IsEmpty());
  EXPECT_THAT(list_idle_settings(program, {.lock_memory = true}),
              ElementsAre(HasSubstr("stays in the file")));
}

TEST_F(Placing, GivesUpTheTokenTableBehindAnNgramTable) {
  adjust = [](FakeDevice& device) { device.table_units = 1; };
  test::TinyModel untied;
  untied.set_tensor("output.weight", {test::TinyModel::width, test::TinyModel::vocabulary});
  program = untied.build().program;
  test::add_ngram_op(program);
  EXPECT_EQ(layout({4}), "CPU (token and n-gram tables) + GPU0 (3 layers)");
}

TEST_F(Placing, NamesAFileTypeByTheWeightsThatAreLoaded) {
  adjust = [](FakeDevice& device) { device.page_bytes = FakeDevice::unit_bytes / 8; };
  test::add_ngram_op(program);
  std::get<NgramOp>(program.ops.front()).table = {.format = WeightFormat::q4_0,
                                                  .shape = {64, 1 << 20}};
  EXPECT_THAT([&] { on_gpus({}, {}, {.context = 64}, 1); },
              ThrowsMessage<ResourceError>(HasSubstr("fit with a file of type Q4_K_M or smaller")));
}

TEST_F(Placing, QueuesBatchesOnAGpuBehindTheHostsLookups) {
  test::add_ngram_op(program);
  std::vector<std::string> events;
  adjust = [&](FakeDevice& device) {
    device.queue_depth = device.info().kind == DeviceKind::gpu ? 2 : 0;
    device.observe = [&](const Batch& /*batch*/) { events.push_back(device.info().name); };
    device.receive = [&](ActivationId id) { events.push_back(program.activations[id].name); };
  };
  const Capacity capacity{.context = 64, .sequences = 2};
  EXPECT_FALSE(Pipeline(program, on_gpus({3}, {}, capacity)).asynchronous());
  Pipeline pipeline(program, on_gpus({4}, {}, capacity));
  EXPECT_TRUE(pipeline.asynchronous());
  const std::vector<Token> tokens(5);
  const std::vector<PageId> pages{0, 1};
  const Segment first{.rows = 5, .pages = std::span(pages).first(1)};
  const Segment second{.rows = 5, .pages = std::span(pages).last(1), .state = 1};
  pipeline.submit({tokens, {&first, 1}}, program.all());
  pipeline.submit({tokens, {&second, 1}}, program.all());
  EXPECT_THAT(std::exchange(events, {}),
              ElementsAre("CPU", "n-grams", "GPU0", "CPU", "n-grams", "GPU0"));
  pipeline.wait();
  pipeline.wait();

  // A drafter's entry point has no use for the host.
  pipeline.submit({tokens, {&first, 1}}, {program.layers.back().begin, program.all().end});
  pipeline.wait();
  EXPECT_THAT(events, ElementsAre("GPU0"));
}

TEST_F(CachingExperts, CachesExpertsWithNoGateBesideAnNgramTable) {
  for (const OpRange layer : program.layers) {
    std::get<ExpertsOp>(program.ops[layer.end - 1]).gate = {};
  }
  EXPECT_EQ(caches(10), std::pair(3, 4));
  EXPECT_EQ(streamed_bytes(program, on_gpus({10}).fallback->stages.back()),
            2 * 2 * sizeof(float) * 8 * 64 * 96);
  test::add_ngram_op(program);
  EXPECT_EQ(layout({10}), "CPU (n-gram table) + GPU0 (3 layers, cached experts)");
}

TEST_F(Placing, SnapshotsTakeHalfOfWhatIsSpare) {
  test::add_recurrent_op(program);
  const std::uint64_t state = CacheLayout(program, {}).slot_bytes(CacheGroup::recurrent);
  const auto slots = [&](std::uint64_t spare) {
    Placement placement = on_gpus({100}, {}, {.context = 4096, .sequences = 2});
    StagePlan& gpu = placement.stages.back();
    gpu.free_bytes = gpu.memory.total() + 1000 + spare;
    add_prompt_cache_slots(program, 1000, placement);
    return placement.options.limits.states - 2;
  };
  EXPECT_EQ(slots(0), 0);
  EXPECT_EQ(slots(7 * state), 3);
  EXPECT_EQ(slots(1000 * state), 16);
}

TEST_F(Placing, TakesAsMuchOfAsFewGpusAsFits) {
  EXPECT_EQ(layout({}), "CPU");
  EXPECT_EQ(layout({4, 50}), "GPU0");
  EXPECT_EQ(layout({3}), "CPU (1 layer) + GPU0 (2 layers)");
  EXPECT_EQ(layout({0}), "CPU (3 layers) + GPU0 (prompts)");
  EXPECT_EQ(layout({1, 3}), "GPU0 (1 layer) + GPU1 (2 layers)");
}

TEST_F(Placing, FollowsTheFlags) {
  EXPECT_EQ(layout({9}, {.gpu_layers = 0, .stream = false}), "CPU");
  EXPECT_EQ(layout({9}, {.gpu_layers = 1}), "CPU (3 layers) + GPU0 (output)");
  EXPECT_EQ(layout({9}, {.gpu_layers = 99}), "GPU0");
  EXPECT_EQ(layout({9, 9}, {.main_device = 1}), "GPU1");
  EXPECT_EQ(layout({2, 9}, {.split = false}), "CPU (2 layers) + GPU0 (1 layer)");
  EXPECT_EQ(layout({9, 9}, {.tensor_split = {1, 1}}), "GPU0 (2 layers) + GPU1 (1 layer)");
  EXPECT_EQ(layout({9, 9}, {.tensor_split = {0, 1}}), "GPU1");
  EXPECT_THROW(layout({9}, {.main_device = 1}), ArgumentError);
  EXPECT_THROW(layout({9}, {.tensor_split = {1, 1}}), ArgumentError);
}

TEST_F(Placing, SaysWhatIsNeededAndWhatIsFree) {
  EXPECT_THAT(
      [&] { layout({3}, {.gpu_layers = 99}); },
      ThrowsMessage<ResourceError>(AllOf(HasSubstr("needs 4.00 MiB on GPU0"),
                                         HasSubstr("3.00 MiB is free"), HasSubstr("-ngl"))));
  EXPECT_THAT([&] { on_gpus({1}, {}, {.context = 64}, 2); },
              ThrowsMessage<ResourceError>(HasSubstr("needs 3.00 MiB on CPU")));
}

/// Its driver calls none of its `total_units` free, as one does that counts cached files.
class IntegratedGpu : public FakeDevice {
 public:
  explicit IntegratedGpu(int total_units)
      : FakeDevice("GPU0", DeviceKind::gpu, total_units), info_(FakeDevice::info()) {
    info_.shares_host_memory = true;
    info_.usual_step_rows = 256;
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] DeviceMemory memory() const override { return {0, FakeDevice::memory().total}; }

 private:
  DeviceInfo info_;
};

TEST_F(Placing, CountsSharedMemoryOnce) {
  const auto shared = [&](int host_units, int gpu_units, EngineOptions options = {}) {
    const FakeDevice host("CPU", DeviceKind::cpu, host_units);
    const IntegratedGpu gpu(gpu_units);
    options.fit_margin = 0;
    options.stream = false;
    return place(program, host, {{&gpu}}, options, {.context = 64}).describe(program);
  };
  EXPECT_EQ(shared(4, 9), "GPU0");
  EXPECT_EQ(shared(4, 3), "CPU (1 layer) + GPU0 (2 layers)");
  EXPECT_THAT([&] { shared(3, 3); },
              ThrowsMessage<ResourceError>(HasSubstr("needs 4.00 MiB on CPU")));
  EXPECT_THAT([&] { shared(3, 9, {.gpu_layers = 99}); },
              ThrowsMessage<ResourceError>(HasSubstr("3.00 MiB is free")));
  EXPECT_THAT([&] { shared(3, 9, {.gpu_layers = 2}); },
              ThrowsMessage<ResourceError>(HasSubstr("1.00 MiB is free")));
}

TEST_F(Placing, TakesTheStepsThatADevicePrefersUnlessToldOtherwise) {
  const FakeDevice host("CPU", DeviceKind::cpu, 9);
  const IntegratedGpu gpu(9);
  const auto rows = [&](int asked) {
    const EngineOptions options{.fit_margin = 0, .step_rows = asked};
    return place(program, host, {{&gpu}}, options, {.context = 64}).step_rows;
  };
  EXPECT_EQ(rows(0), 256);
  EXPECT_EQ(rows(4096), 4096);
}

TEST_F(Placing, SizesTheLimitsTightly) {
  EXPECT_EQ(on_gpus({}).options.limits.rows, 512);
  EXPECT_EQ(on_gpus({9}).options.limits.rows, 2048);
  EXPECT_EQ(on_gpus({9}, {.batch_rows = 1024}).options.limits.rows, 1024);
  EXPECT_EQ(on_gpus({9}, {.step_rows = 4096}).options.limits.rows, 4096);
  const StageLimits limits = on_gpus({9}, {}, {.context = 65, .sequences = 3}).options.limits;
  EXPECT_EQ(std::tie(limits.rows, limits.segments, limits.outputs, limits.context, limits.pages),
            std::tuple(195, 3, 3, 65, 6));
}

TEST_F(Placing, RefusesAPickThatNoDeviceInUseOffers) {
  const auto with_pick = [&](const char* assignment) {
    EngineOptions options;
    options.stage.picks.parse(assignment);
    return layout({9}, options);
  };
  EXPECT_EQ(with_pick("GPU0.tile=16"), "GPU0");
  EXPECT_THROW(with_pick("GPU0.tile=17"), ArgumentError);
  EXPECT_THROW(with_pick("CPU.tile=16"), ArgumentError);
}

TEST_F(Placing, LeavesAMarginOnlyWhenItChooses) {
  margin_units = 1;
  EXPECT_EQ(layout({5}), "GPU0");
  EXPECT_EQ(layout({4}), "CPU (1 layer) + GPU0 (2 layers)");
  EXPECT_THAT(on_gpus({4}).warnings, ElementsAre(HasSubstr("only 3 of 4 layers")));
  EXPECT_EQ(layout({4}, {.gpu_layers = all_layers}), "GPU0");
}

TEST_F(Placing, GivesUpTheTokenTableBeforeALayer) {
  adjust = [](FakeDevice& device) { device.table_units = 1; };
  EXPECT_EQ(layout({4}), "CPU (1 layer) + GPU0 (2 layers)");  // It is the output matrix too.
  test::TinyModel untied;
  untied.set_tensor("output.weight", {test::TinyModel::width, test::TinyModel::vocabulary});
  program = untied.build().program;
  EXPECT_EQ(layout({5}), "GPU0");
  EXPECT_EQ(layout({4}), "CPU (token table) + GPU0 (3 layers)");
}

TEST_F(Placing, NamesTheContextOrFileTypeThatWouldFit) {
  // Each page costs 3/8 of a unit, and 4 units are spare: room for 10 pages.
  adjust = [](FakeDevice& device) { device.page_bytes = FakeDevice::unit_bytes / 8; };
  EXPECT_THAT([&] { on_gpus({}, {}, {.context = 4096}, 8); },
              ThrowsMessage<ResourceError>(AllOf(HasSubstr("needs 28.00 MiB on CPU"),
                                                 testing::EndsWith("a context of 640 (-c)"))));
  EXPECT_NO_THROW(on_gpus({}, {}, {.context = 640}, 8));
  EXPECT_THROW(on_gpus({}, {}, {.context = 641}, 8), ResourceError);
  EXPECT_THAT([&] { on_gpus({}, {}, {.context = 4096, .context_flags = ""}, 8); },
              ThrowsMessage<ResourceError>(testing::EndsWith("is free; choose a smaller model")));
  // Two pages leave a quarter of a unit for four units of F32: 2 bits a weight, which no type has.
  EXPECT_THAT([&] { on_gpus({}, {}, {.context = 128}, 1); },
              ThrowsMessage<ResourceError>(HasSubstr("a smaller model")));
  // One page leaves 5/8 of a unit: 5 bits.
  EXPECT_THAT([&] { on_gpus({}, {}, {.context = 64}, 1); },
              ThrowsMessage<ResourceError>(HasSubstr("fit with a file of type Q4_K_M or smaller")));
}

TEST_F(PlacingExperts, GivesUpExpertsBeforeLayers) {
  EXPECT_EQ(layout({16}), "GPU0");
  EXPECT_EQ(layout({15}), "CPU (experts of 1 layer) + GPU0 (3 layers)");
  EXPECT_EQ(layout({8}), "CPU (experts of 2 layers) + GPU0 (3 layers)");
  EXPECT_EQ(layout({4}), "CPU (experts of 3 layers) + GPU0 (3 layers)");
  EXPECT_EQ(layout({3}), "CPU (1 layer, experts of 2) + GPU0 (2 layers)");
  // By free memory alone, the second would get one layer and the first would overflow.
  EXPECT_EQ(layout({6, 6}), "CPU (experts of 1 layer) + GPU0 (2 layers) + GPU1 (1 layer)");
}

TEST_F(PlacingExperts, FollowsTheFlags) {
  EXPECT_EQ(layout({99}, {.cpu_expert_layers = 2}), "CPU (experts of 2 layers) + GPU0 (3 layers)");
  EXPECT_EQ(layout({99}, {.cpu_expert_layers = all_layers}), layout({4}));
  EXPECT_EQ(layout({11}, {.cpu_expert_layers = 0}), "CPU (1 layer) + GPU0 (2 layers)");
  EXPECT_THAT([&] { layout({8}, {.gpu_layers = 99}); },
              ThrowsMessage<ResourceError>(HasSubstr("would fit with -ngl 4 -ncmoe 2")));
}

TEST_F(PlacingExperts, KeepsTheExpertsThatOverridesName) {
  for (int layer = 0; const OpRange ops : program.layers) {
    std::get<ExpertsOp>(program.ops[ops.end - 1]).up.name =
        fmt::format("blk.{}.ffn_up_exps.weight", layer++);
  }
  const auto with = [&](std::vector<TensorOverride> overrides) {
    return on_gpus({99},
                   {.gpu_layers = all_layers, .overrides = std::move(overrides), .stream = false});
  };
  const Placement all = with({{".ffn_.*_exps.", "CPU"}});
  EXPECT_EQ(all.describe(program), layout({99}, {.cpu_expert_layers = all_layers}));
  EXPECT_THAT(all.warnings, IsEmpty());

  const Placement last = with({{R"(blk\.[01]\.ffn_up_exps)", "GPU0"}, {"exps", "CPU"}});
  EXPECT_THAT(last.stages.back().absent, ElementsAre(program.layers[2].end - 1));
  EXPECT_THAT(last.warnings, ElementsAre(HasSubstr("2 tensors that it names stay")));
  EXPECT_THAT(with({{"nothing", "CPU"}}).warnings, ElementsAre(HasSubstr("matches no matrix")));
}

TEST_F(PlacingExperts, StreamsExpertsOnlyForLargerBatches) {
  const auto thresholds = [&](const EngineOptions& options) {
    std::vector<int> rows;
    for (const StageRoute& route : on_gpus({99}, options).routes) {
      rows.push_back(route.min_rows);
    }
    return rows;
  };
  EXPECT_THAT(thresholds({}), ElementsAre(0));
  EXPECT_THAT(thresholds({.gpu_layers = 3}), ElementsAre(0, 32, 128));
  EXPECT_THAT(thresholds({.gpu_layers = 3, .step_rows = 127}), ElementsAre(0, 32));
  EXPECT_THAT(thresholds({.gpu_layers = 3, .stream = false}), ElementsAre(0));
  EXPECT_THAT(thresholds({.cpu_expert_layers = 1, .stream_rows = 8}), ElementsAre(0, 32));
}

TEST_F(PlacingExperts, SaysWhenItCannotStream) {
  const EngineOptions options{.gpu_layers = all_layers, .cpu_expert_layers = 1};
  const Placement small_host = on_gpus({12}, options, {.context = 4096}, 4);
  EXPECT_EQ(small_host.routes.size(), 1);
  EXPECT_THAT(small_host.warnings, ElementsAre(HasSubstr("another 576.00 KiB of host memory")));
  adjust = [](FakeDevice& device) { device.staging_units = 1; };
  EXPECT_THAT(on_gpus({12}, options).warnings, ElementsAre(HasSubstr("no room to stage")));
  EXPECT_EQ(layout({12}), "CPU (experts of 2 layers) + GPU0 (3 layers)");
}

TEST_F(PlacingExperts, HandsOverOnlyWhatIsReadAndHasChanged) {
  std::vector<std::string> handed;
  adjust = [&](FakeDevice& device) {
    device.receive = [&](ActivationId id) {
      handed.push_back(device.info().name + " " + program.activations[id].name);
    };
  };
  Pipeline pipeline(program, on_gpus({99}, {.cpu_expert_layers = 1}));
  const auto run = [&](int rows) {
    const std::vector<Token> tokens(rows);
    const std::vector<PageId> pages{0, 1};
    const Segment segment{.rows = rows, .pages = pages};
    pipeline.submit({tokens, {&segment, 1}}, program.all());
    pipeline.wait();
    return std::exchange(handed, {});
  };
  EXPECT_THAT(run(127), ElementsAre("CPU residual", "CPU route", "GPU0 residual"));
  EXPECT_THAT(run(128), IsEmpty());
}

TEST_F(PlacingExperts, ExpectsGenerationToReadOnlyTheChosenExperts) {
  adjust = [](FakeDevice& device) {
    device.rates.read_bytes_per_second = device.info().kind == DeviceKind::gpu ? 1e9 : 1e8;
  };
  const Placement placement = on_gpus({4});
  const double experts = 4 * 3 * 2 * 3 * 64 * 96;
  const double routers = 4 * 3 * 8 * 64;
  const double others =
      routers + 4 * (3 * (2 * 64 * 64 + 2 * 64 * 32) + 64 * 260) + 3 * 10 * 2 * 32 * 2;
  EXPECT_NEAR(decode_limit(program, placement, measure_rates(placement), 9),
              1 / (experts / 1e8 + others / 1e9), 1e-6);
}

}  // namespace
}  // namespace kamerton
