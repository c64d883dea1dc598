#include "tuning/profile.h"

#include <gmock/gmock.h>

#include <fstream>

#include "support/files.h"

namespace kamerton {
namespace {

class Profiles : public testing::Test {
 protected:
  Profiles() {
    result_.picks.set("cpu.isa", "avx2");
    result_.heats = {{"cpu.isa", "avx2", 1.25}, {"cpu.isa", "amx", 0, "it is wrong"}};
    EXPECT_TRUE(store_.save(key_, result_));
  }

  void overwrite(const std::string& text) const { std::ofstream(store_.path_of(key_)) << text; }

  test::TemporaryDirectory directory_;
  ProfileStore store_{directory_.path() / "a folder"};
  ProfileKey key_{"Z80 \"turbo\" \xFF", "Q4_0 32x32", "f16 keys", "driver 1", "build 1"};
  RaceResult result_;
};

TEST_F(Profiles, PicksComeBack) {
  EXPECT_EQ(store_.load(key_).value_or(Picks()).all(), result_.picks.all());
}

TEST_F(Profiles, AnyChangeOfKeyIsAMiss) {
  for (const auto field : {&ProfileKey::device, &ProfileKey::model, &ProfileKey::settings,
                           &ProfileKey::fingerprint, &ProfileKey::build}) {
    ProfileKey other = key_;
    other.*field += "!";
    EXPECT_FALSE(store_.load(other));
  }
}

TEST_F(Profiles, AStaleProfileIsReplacedNotKept) {
  ProfileKey newer = key_;
  newer.build = "build 2";
  EXPECT_EQ(store_.path_of(newer), store_.path_of(key_));
}

TEST_F(Profiles, DamageIsAMissOrChangesNothing) {
  const std::string whole = test::read_file(store_.path_of(key_));
  for (std::size_t index = 0; index + 1 < whole.size(); ++index) {
    overwrite(whole.substr(0, index));
    EXPECT_FALSE(store_.load(key_)) << index;
    std::string changed = whole;
    changed[index] ^= 1;
    overwrite(changed);
    EXPECT_EQ(store_.load(key_).value_or(result_.picks).all(), result_.picks.all()) << index;
  }
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  for (const std::string& text :
       {deep, R"({"checksum": 1, "picks": )" + deep + "}", std::string("7")}) {
    overwrite(text);
    EXPECT_FALSE(store_.load(key_));
  }
}

TEST_F(Profiles, AnUnusableFolderOnlyFailsToStore) {
  for (const auto& folder : {directory_.write("file", "") / "below", std::filesystem::path()}) {
    const ProfileStore store(folder);
    const Descriptor turn = store.take_turn();
    EXPECT_FALSE(store.save(key_, result_));
    EXPECT_FALSE(store.load(key_));
  }
}

}  // namespace
}  // namespace kamerton
