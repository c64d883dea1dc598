#include "engine/placement.h"

#include <gmock/gmock.h>

#include <deque>
#include <tuple>

#include "base/error.h"
#include "engine/fake_device.h"
#include "models/tiny_model.h"

namespace kamerton {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// The model has three layers and an output matrix, so it needs four units of memory.
class Placing : public testing::Test {
 protected:
  Placement on_gpus(const std::vector<int>& free_units, EngineOptions options = {},
                    const Capacity& capacity = {.context = 4096}, int host_units = 100) {
    const Device& host = devices_.emplace_back("CPU", DeviceKind::cpu, host_units);
    std::vector<const Device*> gpus(free_units.size());
    for (std::size_t index = 0; index < gpus.size(); ++index) {
      gpus[index] =
          &devices_.emplace_back("GPU" + std::to_string(index), DeviceKind::gpu, free_units[index]);
    }
    options.fit_margin = 0;
    return place(model_.program, host, gpus, options, capacity);
  }

  std::string layout(const std::vector<int>& free_units, const EngineOptions& options = {}) {
    return on_gpus(free_units, options).describe(model_.program);
  }

 private:
  Model model_ = test::TinyModel().build();
  std::deque<test::FakeDevice> devices_;
};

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

}  // namespace
}  // namespace kamerton
