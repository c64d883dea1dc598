// The prompt cache's entries and tuning profiles. Each is given the right key or checksum, so that
// a mutation reaches the code behind it.

#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

#include "engine/cache/entry_file.h"
#include "engine/cache/prompt_cache.h"
#include "engine/fake_device.h"
#include "fuzz/target.h"
#include "models/tiny_model.h"
#include "support/files.h"
#include "tuning/profile.h"

namespace kamerton::fuzz {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::uint64_t cache_key = 7;
constexpr int prompt_tokens = 2 * page_tokens + 10;

/// What a file claims to be.
struct Claim {
  std::uint8_t id;
  std::uint8_t parent;
  std::uint8_t group;         ///< Its payload has the size of that group's slots, if there is one.
  std::uint8_t damaged_byte;  ///< Of a copy of the file.
  std::int32_t begin;
  std::int32_t end;
};

/// Seals each claim as a server would have, for a prompt of zeros.
void store_entries(std::string_view claims, const Engine& engine, const DiskOptions& disk) {
  const fs::path folder = disk.folder / fmt::format("{:016x}", disk.key);
  fs::remove_all(folder);
  fs::create_directories(folder);
  const Key scope = derive_scope_keys(read_or_create_secret(disk.secret_file), disk.key, {}).own;
  std::map<EntryId, EntryKey> keys;
  for (Claim claim{}; claims.size() >= sizeof claim; claims.remove_prefix(sizeof claim)) {
    std::memcpy(&claim, claims.data(), sizeof claim);
    const std::vector<Token> tokens(
        std::clamp<std::int64_t>(std::int64_t{claim.end} - claim.begin, 0, prompt_tokens));
    const EntryKey key = derive_entry_key(scope, keys[claim.parent], claim.end, tokens);
    keys.try_emplace(claim.id, key);
    const auto group = static_cast<CacheGroup>(claim.group % (cache_groups.size() + 1));
    const EntryLabel label{claim.id, claim.parent, claim.begin, claim.end, key.fingerprint, group};
    Bytes payload(engine.layout().slot_bytes(group));
    const fs::path path = entry_path(folder, label.id);
    write_entry(path, label, key.cipher, payload);
    require(read_label(path) == label && read_entry(path, label, key.cipher, payload),
            "an entry reads back");

    std::string file = test::read_file(path);
    file[claim.damaged_byte % file.size()] ^= 1;
    write_file(folder / "copy", file);
    require(!read_entry(folder / "copy", label, key.cipher, payload), "damage is noticed");
  }
}

/// A plain model, a recurrent one, or one with a window.
Engine make_engine(int kind) {
  static const Model plain = test::TinyModel("llama").build();
  static const Model hybrid = test::TinyModel("lfm2").build();
  static const Model windowed = [] {
    Model model = plain;
    test::add_window(model.program, page_tokens);
    return model;
  }();
  static const test::FakeDevice device;
  const Model& model = kind == 0 ? plain : kind == 1 ? hybrid : windowed;
  return {model, place(model.program, device, {}, {}, {.context = 3 * page_tokens})};
}

/// An input is the kind of model and then the claims of a folder's entries.
bool check_cache(std::string_view input) {
  Engine engine = make_engine(static_cast<int>(take_choice(input, 3)));
  const DiskOptions disk{.folder = scratch_folder() / "prompts",
                         .secret_file = scratch_folder() / "secret",
                         .budget = 1 << 30,
                         .key = cache_key};
  store_entries(input, engine, disk);

  const int pages = engine.free_pages();
  const std::vector<Token> prompt(prompt_tokens);
  CacheHit hit;
  {
    PromptCache cache(engine, {.ram_bytes = 1 << 20, .snapshot_bytes = 1 << 20, .disk = disk});
    const SequenceId sequence = engine.create();
    for (auto status = Restoration::Status::lost; status == Restoration::Status::lost;) {
      engine.truncate(sequence, 0);
      Restoration restoration = cache.restore(sequence, cache.keys_of({}), prompt);
      while ((status = restoration.poll()) == Restoration::Status::pending) {
        restoration.wait();
      }
      hit = restoration.hit();
    }
    require(hit.restored >= 0 && hit.restored <= hit.shared && hit.shared <= std::ssize(prompt) &&
                std::ssize(engine.tokens(sequence)) == hit.restored,
            "a sequence is given a start of its prompt");
    engine.release(sequence);
  }
  require(engine.free_pages() == pages, "no page is lost");
  return hit.restored > 0;
}

Inputs cache_seeds() {
  const std::array<Claim, 5> claims{{{1, 0, 0, 20, 0, page_tokens},
                                     {2, 1, 0, 50, page_tokens, page_tokens + 5},
                                     {3, 2, 2, 200, page_tokens + 3, page_tokens + 3},
                                     {4, 1, 1, 90, 0, page_tokens},
                                     {5, 2, 1, 70, page_tokens, page_tokens + 5}}};
  const std::string bytes(reinterpret_cast<const char*>(claims.data()), sizeof claims);
  return {with_choice(0, bytes.substr(0, 2 * sizeof(Claim))),
          with_choice(1, bytes.substr(0, 3 * sizeof(Claim))), with_choice(2, bytes)};
}

ProfileKey profile_key() {
  return {"device", "model", "settings", "fingerprint", "build"};
}

/// The text with the checksum that its picks need, if it has any.
std::string seal_profile(std::string_view text) {
  Json profile = Json::parse(text, nullptr, false);
  if (!profile.contains("picks")) {
    return std::string(text);
  }
  const std::string covered =
      R"([{"format":1,"device":"device","model":"model","settings":"settings",)"
      R"("fingerprint":"fingerprint","build":"build"},)" +
      profile["picks"].dump() + "]";
  profile["checksum"] = fmt::format("{:016x}", XXH3_64bits(covered.data(), covered.size()));
  return profile.dump();
}

bool check_profile(std::string_view input) {
  const ProfileStore store(scratch_folder());
  const ProfileKey key = profile_key();
  write_file(store.path_of(key), seal_profile(input));
  const std::optional<Picks> picks = store.load(key);
  if (!picks) {
    return false;
  }
  for (const auto& pick : picks->all()) {
    accepts<ArgumentError>([&] {
      require(picks->get({.name = pick.first, .candidates = {"8", "avx2"}}) == pick.second,
              "a pick is honoured or refused", pick.first);
    });
  }
  require(store.save(key, {.picks = *picks}) && store.load(key).value().all() == picks->all(),
          "a profile that is saved again loads the same");
  return true;
}

Inputs profile_seeds() {
  RaceResult result{.heats = {{"cpu.isa", "avx2", 1.25}, {"cpu.tile", "4", 0, "wrong"}}};
  result.picks.set("cpu.isa", "avx2");
  result.picks.set("cpu.tile", "8");
  const ProfileStore store(scratch_folder());
  store.save(profile_key(), result);
  return {test::read_file(store.path_of(profile_key())), R"({"picks":{"a":"b"}})"};
}

}  // namespace

const Target cache_entry_target{"cache_entry", check_cache, cache_seeds};
const Target profile_target{"profile", check_profile, profile_seeds};

}  // namespace kamerton::fuzz
