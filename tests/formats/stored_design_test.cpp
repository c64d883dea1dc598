#include <gtest/gtest.h>

#include "backends/xdna/design.h"
#include "support/files.h"

namespace kamerton {
namespace {

TEST(StoredData, TheFirstReleasesNpuManifestOpens) {
  const auto stored = test::shared_data("stored/xdna.json");
  if (!stored) {
    return;
  }
  const test::TemporaryDirectory folder;
  const auto xclbin = folder.write("gemm.xclbin", "xclbin2");
  (void)folder.write("gemm.insts", "0000002a\n");
  const xdna::Design design =
      xdna::read_design(folder.write("xdna.json", test::read_file(*stored)));
  EXPECT_EQ(design.describe(), "bf16, 512x512x512");
  EXPECT_EQ(design.xclbin, xclbin);
  EXPECT_EQ(design.instructions, std::vector<std::uint32_t>{42});
}

}  // namespace
}  // namespace kamerton
