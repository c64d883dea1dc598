#include "backends/xdna/system_state.h"

#include <gmock/gmock.h>

#include "support/files.h"

namespace kamerton::xdna {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

TEST(NpuSystem, FindsTheDriver) {
  const test::TemporaryDirectory root;
  EXPECT_THAT(describe_driver(root.path()), HasSubstr("not loaded; it needs"));
  fs::create_directories(root.path() / "sys/module/amdxdna");
  EXPECT_EQ(describe_driver(root.path()), "amdxdna is loaded");
}

TEST(NpuSystem, FindsItsOwnNodeAmongOtherAccelerators) {
  const test::TemporaryDirectory root;
  const auto add = [&](const char* node, const char* driver) {
    const fs::path device = root.path() / "sys/class/accel" / node / "device";
    fs::create_directories(device);
    fs::create_symlink(fs::path("../../bus/pci/drivers") / driver, device / "driver");
  };
  EXPECT_THAT(describe_device_node(root.path()), HasSubstr("none belongs to amdxdna"));
  add("accel0", "intel_vpu");
  EXPECT_THAT(describe_device_node(root.path()), HasSubstr("none belongs to amdxdna"));
  add("accel1", "amdxdna");
  EXPECT_THAT(describe_device_node(root.path()), HasSubstr("pass the device in"));
  fs::create_directories(root.path() / "dev/accel");
  const fs::path node = root.write("dev/accel/accel1", "");
  EXPECT_EQ(describe_device_node(root.path()), node.string() + " can be opened");
}

TEST(NpuSystem, JudgesTheLockedMemoryLimit) {
  EXPECT_EQ(describe_locked_memory(std::nullopt), "unlimited");
  EXPECT_THAT(describe_locked_memory(8 << 20), HasSubstr("too little to open"));
  EXPECT_THAT(describe_locked_memory(1 << 30), HasSubstr("may cap"));
}

}  // namespace
}  // namespace kamerton::xdna
