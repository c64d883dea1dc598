// The prompt cache's files.

#include <atomic>
#include <filesystem>
#include <fstream>

#include "engine/cache/entry_file.h"
#include "service/caching.h"

namespace kamerton::test {
namespace {

namespace fs = std::filesystem;

TEST_P(Caching, AnyDamageToAFileIsAMiss) {
  use_disk();
  const Tokens prompt = noise(400, 1);
  ask(prompt);
  const auto overwrite = [](std::streamoff offset) {
    return [=](const fs::path& path) {
      std::fstream file(path, std::ios::in | std::ios::out);
      const auto byte = static_cast<char>(file.seekg(offset).get() ^ 1);
      file.seekp(offset).put(byte);
    };
  };
  const std::vector<std::function<void(const fs::path&)>> harms{
      overwrite(12),
      overwrite(24),
      overwrite(48),
      overwrite(60),
      overwrite(340),
      [](const fs::path& path) { fs::resize_file(path, 1000); },
      [](const fs::path& path) { fs::resize_file(path, 0); },
      [](const fs::path& path) { fs::remove(path); }};
  for (const auto& harm : harms) {
    start();
    EXPECT_EQ(ask(prompt), 399);
    start();
    harm(files().at(2).path);  // The third page.
    start();
    EXPECT_EQ(ask(prompt), recurrent() || windowed() ? 0 : 2 * page_tokens);
  }
}

TEST_P(Caching, ClearingTheDiskUnderARunningServiceCostsOnlyTime) {
  use_disk();
  ask(noise(400, 1));
  start();
  remove_cached_model(list_cached_models(options_.cache_folder).at(0));
  EXPECT_EQ(ask(noise(400, 1)), 0);
  start();
  EXPECT_EQ(ask(noise(400, 1)), 399);
}

TEST_P(Caching, TheDiskIsKeyedByModelAndSettings) {
  options_.model_file = directory_.write("model.gguf", "one");
  use_disk();
  const auto cached_after_restart = [&] {
    start();
    return ask(noise(300, 1));
  };
  EXPECT_EQ(cached_after_restart(), 0);
  capacity_.context = 512;
  EXPECT_EQ(cached_after_restart(), 299);
  engine_options_.stage.cache.values = WeightFormat::q8_0;
  EXPECT_EQ(cached_after_restart(), 0);
  options_.model_file = directory_.write("model.gguf", "other");
  EXPECT_EQ(cached_after_restart(), 0);
  for (Op& op : model_.program.ops) {
    if (auto* attention = std::get_if<AttentionOp>(&op)) {
      attention->heads.rope.frequencies.back() /= 2;
    }
  }
  EXPECT_EQ(cached_after_restart(), 0);
}

TEST_P(Caching, TheDiskIsPrivateAndBoundedAndKeepsTheLatest) {
  options_.cache.disk_bytes = 12 * slot_bytes(CacheGroup::full);
  use_disk();
  for (const unsigned seed : {1, 2, 3, 4}) {
    ask(noise(300, seed));
  }
  start();
  std::uint64_t bytes = 0;
  for (const EntryFile& file : files()) {
    bytes += file.bytes;
    EXPECT_EQ(fs::status(file.path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  }
  EXPECT_EQ(fs::status(options_.cache_folder).permissions(), fs::perms::owner_all);
  EXPECT_LE(bytes, options_.cache.disk_bytes);
  EXPECT_EQ(ask(noise(300, 4)), 299);
  EXPECT_EQ(ask(noise(300, 1)), 0);
}

TEST_P(Caching, AFolderThatCannotBeMadeLeavesTheOtherTiers) {
  options_.cache_folder = directory_.write("file", "") / "prompts";
  start();
  ask(noise(300, 1));
  EXPECT_EQ(ask(noise(300, 1)), 299);
}

TEST_P(Caching, WhatTheDiskCannotHoldIsNotCopiedOut) {
  options_.cache = {.ram_bytes = 0, .disk_bytes = slot_bytes(CacheGroup::full) / 2};
  std::atomic<int> copies = 0;
  device_.on_export = [&] { ++copies; };
  use_disk();
  ask(noise(400, 1));
  start();
  EXPECT_LE(copies, recurrent() ? 3 : 0) << "only snapshots, for RAM";
}

}  // namespace
}  // namespace kamerton::test
