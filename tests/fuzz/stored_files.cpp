// The prompt cache's entries and tuning profiles. Each is given the right checksum, so that a
// mutation reaches the code behind it.

#include <xxhash.h>

#include <algorithm>
#include <cstring>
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

/// How an entry's header ends.
struct Seal {
  std::uint64_t payload_bytes;
  std::uint64_t payload_checksum;
  std::uint64_t checksum;
};

std::string header_of(const EntryLabel& label, std::size_t payload_bytes) {
  const fs::path path = scratch_folder() / "seed.kv";
  const std::uint64_t bytes =
      write_entry(path, cache_key, label, std::vector<std::byte>(payload_bytes));
  return test::read_file(path).substr(0, bytes - payload_bytes);
}

/// A file with this header, a payload of zeros and the right checksums.
std::string seal_entry(std::string header) {
  constexpr std::uint64_t most_payload_bytes = 1 << 16;
  char* const end = header.data() + header.size();
  Seal seal{};
  std::memcpy(&seal, end - sizeof seal, sizeof seal);
  const std::string payload(std::min(seal.payload_bytes, most_payload_bytes), '\0');
  seal.payload_checksum = XXH3_64bits(payload.data(), payload.size());
  std::memcpy(end - sizeof seal, &seal, sizeof seal);
  seal.checksum = XXH3_64bits(header.data(), header.size() - sizeof seal.checksum);
  std::memcpy(end - sizeof seal, &seal, sizeof seal);
  return header + payload;
}

/// Stores the entry under its own name, if it has one.
void store_entry(const fs::path& folder, std::string file, std::size_t damaged_byte) {
  const fs::path path = folder / "entry";
  write_file(path, file);
  if (const std::optional<EntryLabel> label = read_entry(path, cache_key)) {
    fs::rename(path, entry_path(folder, label->id));
    file[damaged_byte] ^= 1;
    write_file(path, file);
    require(!read_entry(path, cache_key), "a damaged header is noticed");
  }
}

Engine make_engine(bool recurrent) {
  static const Model plain = test::TinyModel("llama").build();
  static const Model hybrid = test::TinyModel("lfm2").build();
  static const test::FakeDevice device;
  const Model& model = recurrent ? hybrid : plain;
  return {model, place(model.program, device, {}, {}, {.context = 3 * page_tokens})};
}

/// An input is the kind of model and then the headers of a folder's entries.
bool check_cache(std::string_view input) {
  static const std::size_t header_bytes = header_of({}, 1).size();
  Engine engine = make_engine(take_choice(input, 2) == 1);
  const DiskOptions disk{
      .folder = scratch_folder() / "prompts", .budget = 1 << 30, .key = cache_key};
  const fs::path folder = disk.folder / fmt::format("{:016x}", cache_key);
  fs::remove_all(folder);
  fs::create_directories(folder);
  for (; input.size() >= header_bytes; input.remove_prefix(header_bytes)) {
    store_entry(folder, seal_entry(std::string(input.substr(0, header_bytes))),
                XXH3_64bits(input.data(), input.size()) % header_bytes);
  }

  const int pages = engine.free_pages();
  const std::vector<Token> prompt(2 * page_tokens + 10);
  CacheHit hit;
  {
    PromptCache cache(engine, {.ram_bytes = 1 << 20, .snapshot_bytes = 1 << 20, .disk = disk});
    const SequenceId sequence = engine.create();
    hit = cache.restore(sequence, prompt);
    require(hit.restored >= 0 && hit.restored <= hit.shared && hit.shared <= std::ssize(prompt) &&
                std::ssize(engine.tokens(sequence)) == hit.restored,
            "a sequence is given a start of its prompt");
    engine.release(sequence);
  }
  require(engine.free_pages() == pages, "no page is lost");
  return hit.restored > 0;
}

Inputs cache_seeds() {
  Inputs seeds;
  for (const bool recurrent : {false, true}) {
    const Engine engine = make_engine(recurrent);
    std::string headers =
        header_of({1, 0, page_tokens, std::vector<Token>(page_tokens)}, engine.page_bytes()) +
        header_of({2, 1, page_tokens + 5, std::vector<Token>(5)}, engine.page_bytes());
    if (recurrent) {
      headers += header_of({3, 2, page_tokens + 3}, engine.state_bytes());
    }
    seeds.push_back(with_choice(recurrent ? 1 : 0, headers));
  }
  return seeds;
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
