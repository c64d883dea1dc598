#include "backends/cpu/system/topology.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <numeric>

#include "backends/cpu/system/core_sets.h"
#include "backends/cpu/system/host_buffer.h"
#include "backends/cpu/system/power.h"
#include "backends/cpu/system/thread_plan.h"
#include "base/error.h"
#include "support/files.h"

namespace kamerton::cpu {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

/// A machine as /proc and /sys would describe it.
class Machine : public testing::Test {
 protected:
  void write(const std::string& name, std::string_view text) const {
    const std::filesystem::path path = root_.path() / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }

  void write_cpu(int cpu, std::string_view name, std::string_view text) const {
    write(fmt::format("sys/devices/system/cpu/cpu{}/{}", cpu, name), text);
  }

  /// Two performance cores of two threads each, then four efficiency cores.
  void describe_laptop() const {
    for (int cpu = 0; cpu < 4; ++cpu) {
      write_cpu(cpu, "topology/thread_siblings_list", cpu < 2 ? "0-1" : "2,3");
    }
    write("sys/devices/cpu_atom/cpus", "4-7");
  }

  [[nodiscard]] Topology topology(int first = 0, int count = 8) const {
    std::vector<int> allowed(count);
    std::iota(allowed.begin(), allowed.end(), first);
    return read_topology(allowed, root_.path());
  }

  [[nodiscard]] DeviceMemory memory() const { return read_memory(root_.path()); }
  [[nodiscard]] auto energy_meter() const { return open_energy_meter(root_.path()); }

 private:
  test::TemporaryDirectory root_;
};

TEST_F(Machine, WithNoDescriptionEveryCpuIsACore) {
  const ThreadPlan plan = plan_threads({}, topology());
  EXPECT_EQ(plan.decode, 8);
  EXPECT_EQ(plan.prefill, 8);
  EXPECT_THAT(plan.cpus, Each(IsEmpty()));
}

TEST_F(Machine, ALaptopKeepsToItsPerformanceCores) {
  describe_laptop();
  const ThreadPlan plan = plan_threads({}, topology());
  EXPECT_EQ(plan.decode, 2);
  EXPECT_THAT(plan.cpus, Each(ElementsAre(0, 2, 1, 3)));
  EXPECT_THAT(plan_threads({.prefill = 6}, topology()).cpus, Each(IsEmpty()));
}

TEST_F(Machine, StrictPinningFillsTheBestCpusFirst) {
  describe_laptop();
  const std::vector<std::vector<int>> expected{{0}, {2}, {4}, {5}, {6}, {7}, {1}, {3}, {0}};
  EXPECT_EQ(plan_threads({.decode = 9, .strict = true}, topology()).cpus, expected);
}

TEST_F(Machine, AffinityCanLeaveOnlyEfficiencyCoresOrOneThreadOfACore) {
  describe_laptop();
  EXPECT_EQ(topology(4, 4).default_threads(), 4);
  EXPECT_EQ(topology(1, 2).default_threads(), 2);
}

TEST_F(Machine, APhoneUsesItsBigAndMiddleCores) {
  for (int cpu = 0; cpu < 8; ++cpu) {
    write_cpu(cpu, "cpu_capacity", cpu < 4 ? "325" : "828");
  }
  write_cpu(7, "cpu_capacity", "1024");
  const ThreadPlan plan = plan_threads({}, topology());
  EXPECT_EQ(plan.decode, 4);
  EXPECT_THAT(plan.cpus, Each(ElementsAre(4, 5, 6, 7)));
}

TEST_F(Machine, NamedCpusSetTheThreadCountAndMustExist) {
  const ThreadPlan plan = plan_threads({.cpus = {5, 3, 6}}, topology());
  EXPECT_EQ(plan.decode, 3);
  EXPECT_THAT(plan.cpus, Each(ElementsAre(3, 5, 6)));
  EXPECT_THROW(plan_threads({.cpus = {8}}, topology()), ArgumentError);
  EXPECT_THROW(plan_threads({.decode = 100'000}, topology()), ArgumentError);
}

TEST_F(Machine, TheTightestQuotaAmongAncestorsCounts) {
  write("proc/self/cgroup", "0::/pod/container");
  write("sys/fs/cgroup/pod/container/cpu.max", "max 100000");
  EXPECT_EQ(topology().default_threads(), 8);
  write("sys/fs/cgroup/pod/cpu.max", "300000 100000");
  EXPECT_EQ(topology().default_threads(), 3);
  write("sys/fs/cgroup/cpu.max", "10000 100000");
  EXPECT_EQ(topology().default_threads(), 1);
}

TEST_F(Machine, VersionOneQuotasCountToo) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "100000");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "50000");
  const ThreadPlan plan = plan_threads({.decode = 6}, topology());
  EXPECT_EQ(plan.decode, 6);
  EXPECT_EQ(plan.concurrency, 2);
}

TEST_F(Machine, AContainersLimitBoundsMemory) {
  write("proc/meminfo", "MemTotal:    8000 kB\nMemFree: 10 kB\nMemAvailable:  6000 kB");
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/memory.max", "max");
  EXPECT_EQ(memory().total, 8000U * 1024);
  EXPECT_EQ(memory().free, 6000U * 1024);
  write("sys/fs/cgroup/memory.max", "50000");
  write("sys/fs/cgroup/memory.stat", "anon_thp 7\nanon 20000\nfile 25000");
  EXPECT_EQ(memory().total, 50000U);
  EXPECT_EQ(memory().free, 30000U);
}

TEST_F(Machine, TheProcesssLimitsBoundFreeMemory) {
  write("proc/meminfo", "MemTotal:    8000 kB\nMemAvailable:  6000 kB");
  write("proc/self/status", "VmSize:\t    100 kB\nVmData:\t     10 kB");
  const auto free_under = [&](std::string_view data, std::string_view address_space) {
    write("proc/self/limits", fmt::format("Max data size  {}  unlimited  bytes\n"
                                          "Max address space  {}  unlimited  bytes",
                                          data, address_space));
    return memory().free;
  };
  EXPECT_EQ(free_under("unlimited", "unlimited"), 6000U * 1024);
  EXPECT_EQ(free_under("unlimited", "102500"), 100U);
  EXPECT_EQ(free_under("10290", "102500"), 50U);
  EXPECT_EQ(free_under("unlimited", "1"), 0U);
}

TEST_F(Machine, APhoneOffersEachOfItsClusters) {
  for (int cpu = 0; cpu < 8; ++cpu) {
    write_cpu(cpu, "cpu_capacity", cpu < 3 ? "300" : cpu < 7 ? "850" : "1024");
  }
  EXPECT_THAT(list_core_sets(topology()),
              ElementsAre("auto", "8", "3", "2", "@0-2", "@0-7", "@3-6", "@3-7"));
  const std::vector<std::vector<int>> pinned{{3}, {4}, {5}, {6}};
  EXPECT_EQ(plan_core_set("@3-6", 5, {}, topology()).cpus, pinned);
  EXPECT_EQ(plan_core_set("2", 5, {}, topology()).decode, 2);
  EXPECT_EQ(plan_core_set("auto", 5, {}, topology()).prefill, 5);
}

TEST_F(Machine, APhoneWithNoLittleCoresOffersHalves) {
  for (int cpu = 0; cpu < 8; ++cpu) {
    write_cpu(cpu, "cpu_capacity", cpu < 6 ? "765" : "1024");
  }
  EXPECT_THAT(list_core_sets(topology()),
              ElementsAre("auto", "6", "4", "@0-2", "@0-3", "@0-5", "@0-7", "@4-7", "@6-7"));
  const std::vector<std::vector<int>> pinned{{0}, {1}, {2}, {3}};
  EXPECT_EQ(plan_core_set("@0-3", 8, {}, topology()).cpus, pinned);
}

TEST_F(Machine, PinnedSetsTakeOneThreadOfEachCoreWithinTheQuota) {
  describe_laptop();
  EXPECT_THAT(list_core_sets(topology()),
              ElementsAre("auto", "8", "6", "1", "@0+2", "@0+2+4-7", "@4-7"));
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/cpu.max", "200000 100000");
  EXPECT_THAT(list_core_sets(topology()), ElementsAre("auto", "1", "@0+2"));
}

TEST_F(Machine, PowerComesFromRaplsPackagesOrElseHwmon) {
  write("sys/class/hwmon/hwmon0/name", "nvme");
  write("sys/class/hwmon/hwmon0/power1_input", "5000000");
  EXPECT_EQ(energy_meter(), nullptr);
  write("sys/class/hwmon/hwmon1/name", "zenpower");
  write("sys/class/hwmon/hwmon1/power1_input", "40500000");
  write("sys/class/hwmon/hwmon1/power2_input", "10000000");
  EXPECT_EQ(energy_meter()->take_watts(), 50.5);

  const std::string package = "sys/class/powercap/intel-rapl:0";
  write(package + "/name", "package-0");
  write(package + "/max_energy_range_uj", "9000000");
  write(package + "/energy_uj", "8000000");
  write(package + ":0/name", "core");
  write(package + ":0/energy_uj", "1");
  const auto meter = energy_meter();
  write(package + ":0/energy_uj", "7000000");
  EXPECT_EQ(meter->take_watts(), std::nullopt) << "only a part of the package has counted";
  write(package + "/energy_uj", "1000000");
  EXPECT_GT(meter->take_watts(), 0) << "the counter has wrapped";
}

TEST(Memory, WhatBuffersHaveYetToTouchIsNotFree) {
  constexpr std::uint64_t mebibyte = 1 << 20;
  const std::uint64_t before = HostBuffer::untouched_bytes();
  {
    const HostBuffer buffer(64 * mebibyte, "a test");
    EXPECT_EQ(HostBuffer::untouched_bytes() - before, 64 * mebibyte);
    std::fill_n(buffer.data(), 16 * mebibyte, std::byte{1});
    EXPECT_NEAR(HostBuffer::untouched_bytes() - before, 48 * mebibyte, 2 * mebibyte);
  }
  EXPECT_EQ(HostBuffer::untouched_bytes(), before);
  EXPECT_EQ(read_memory("/", read_memory().total).free, 0U);
}

}  // namespace
}  // namespace kamerton::cpu
