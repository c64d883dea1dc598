// What the prompt cache keeps on the devices and in RAM, and what it parks.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <thread>

#include "engine/cache/entry_file.h"
#include "service/caching.h"

namespace kamerton::test {
namespace {

namespace fs = std::filesystem;

TEST_P(Caching, OutlastsItsEngineWithOrWithoutTheDisk) {
  const Tokens lasting = noise(400, 1);
  const Tokens brief = noise(100, 2);
  for (const bool on_disk : {false, true}) {
    if (on_disk) {
      use_disk();
    }
    ask(lasting);
    ask(brief);
    const std::uint64_t bytes = swap();
    EXPECT_EQ(swap(), bytes);
    EXPECT_EQ(bytes > 6 * slot_bytes(CacheGroup::full), !on_disk);
    EXPECT_EQ(ask(lasting), 399);
    EXPECT_EQ(ask(brief), 99);
  }
}

TEST_P(Caching, ParksWithinItsBudgetAndOnlyForTheSameModel) {
  options_.cache.ram_bytes = 3 * slot_bytes(CacheGroup::full);
  options_.cache.snapshot_bytes = slot_bytes(CacheGroup::recurrent);
  start();
  ask(noise(400, 1));
  ask(noise(70, 2));
  EXPECT_LE(swap(), options_.cache.ram_bytes + options_.cache.snapshot_bytes);
  EXPECT_LT(ask(noise(400, 1)), 3 * page_tokens);

  options_.cache = {};
  start();
  ask(noise(400, 1));
  engine_options_.stage.cache.keys = WeightFormat::q8_0;
  EXPECT_GT(swap(), 0);
  EXPECT_EQ(ask(noise(400, 1)), 0);
}

TEST_P(Caching, PagesThatLeaveTheDeviceComeBackFromRamWithinItsBudget) {
  ask(noise(900, 1));
  ask(noise(900, 2));
  EXPECT_EQ(ask(noise(900, 1)), 899);

  options_.cache.ram_bytes = 8 * slot_bytes(CacheGroup::full);
  start();
  ask(noise(900, 1));
  ask(noise(1000, 2));
  EXPECT_LE(ask(noise(900, 1)), 8 * page_tokens);
}

TEST_P(Caching, GenerationDropsPagesThatAreSlowToCopy) {
  std::atomic<int> copies = 0;
  std::atomic<bool> slow = false;
  device_.on_export = [&] {
    if (slow) {
      ++copies;
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
    }
  };
  ask(noise(900, 1));
  slow = true;
  ask(noise(10, 2), {.max_tokens = 500});
  slow = false;
  EXPECT_GE(copies, 1);
  EXPECT_LE(ask(noise(900, 1)), 899 - page_tokens);
  service_.reset();
}

TEST_P(Caching, ARestoredPrefixPushesOutNothingForGoodHoweverSlowCopiesAre) {
  ask(noise(900, 1));
  ask(noise(900, 2));
  device_.on_export = [] { std::this_thread::sleep_for(std::chrono::milliseconds(30)); };
  EXPECT_EQ(ask(noise(900, 1)), 899);
  EXPECT_EQ(ask(noise(900, 2)), 899);
  service_.reset();
}

TEST_P(Caching, SnapshotsStayWithinTheirBudget) {
  options_.cache = {.ram_bytes = 0, .snapshot_bytes = 2 * slot_bytes(CacheGroup::recurrent)};
  start();
  ask(noise(100, 1));
  ask(noise(100, 3));
  ask(noise(100, 2));
  EXPECT_EQ(ask(noise(100, 2)), 99);
  EXPECT_EQ(ask(noise(100, 1)), recurrent() ? 0 : 99);
}

TEST_P(Caching, RamIsBoundedByWhatTheMachineHasFree) {
  device_.set_free_bytes(0);
  Placement placement = engine_->placement();
  service_.reset();
  engine_.emplace(model_, std::move(placement));
  service_.emplace(*engine_, tokenizer_, std::nullopt, options_);
  for (const unsigned seed : {1, 2, 3}) {
    ask(noise(900, seed));
    EXPECT_EQ(service_->counters().cache_ram_bytes, 0);
  }
}

TEST_P(Caching, WhatThereIsNoMemoryToCopyIsAMiss) {
  device_.on_export = [] { throw std::bad_alloc(); };
  use_disk();
  ask(noise(900, 1));
  ask(noise(1000, 2));
  EXPECT_LT(ask(noise(900, 1)), page_tokens);
}

TEST_P(Caching, ALoadThatRunsOutOfMemoryCostsOneMissAndNoFile) {
  use_disk();
  ask(noise(400, 1));
  start();
  const std::vector<EntryFile> before = files();
  device_.on_import = [] { throw ResourceError("no pinned memory"); };
  EXPECT_EQ(ask(noise(400, 1)), 0);
  start();
  EXPECT_TRUE(std::ranges::all_of(before, [](const auto& file) { return fs::exists(file.path); }));
}

TEST(ExportedPage, HoldsNothingPastItsTokens) {
  const Model model = TinyModel().build();
  const CacheLayout layout(model.program, {});
  Bytes page(layout.slot_bytes(CacheGroup::full), std::byte{1});
  layout.clear_tail(CacheGroup::full, page_tokens / 4, page);
  EXPECT_EQ(std::ranges::count(page, std::byte{1}), std::ssize(page) / 4);
  EXPECT_EQ(page.front(), std::byte{1});
  EXPECT_EQ(page.back(), std::byte{});
}

}  // namespace
}  // namespace kamerton::test
