#include "service/cache_key.h"

#include <xxhash.h>

#include <algorithm>

#include "base/cache_folder.h"
#include "base/error.h"
#include "engine/cache_contents.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

/// Raise it with any change to what a page or a state holds for the same file and tokens, beyond
/// rounding: a fix to a family or an op, or a new device-neutral layout.
constexpr int numerics_version = 1;
constexpr std::size_t sample_bytes = 1024;

/// With the default for what the model does not cache.
CacheFormats formats_in_use(const CacheLayout& layout) {
  return {.keys = has_keys(layout) ? layout.formats().keys : CacheFormats().keys,
          .values = has_values(layout) ? layout.formats().values : CacheFormats().values};
}

}  // namespace

std::uint64_t weights_key(const fs::path& file, const Program& program) {
  std::error_code ignored;
  const std::string stamp =
      fmt::format("{} {}", fs::file_size(file, ignored),
                  fs::last_write_time(file, ignored).time_since_epoch().count());
  std::uint64_t key = XXH3_64bits(stamp.data(), stamp.size());
  for (const Op& op : program.ops) {
    for (const Tensor* tensor : traits_of(op).tensors) {
      key = XXH3_64bits_withSeed(tensor->bytes.data(), std::min(tensor->bytes.size(), sample_bytes),
                                 key);
    }
  }
  return key;
}

std::uint64_t cache_key(const Engine& engine, const ServiceOptions& options) {
  std::uint64_t key = weights_key(options.model_file, engine.model().program);
  const auto mix = [&](std::span<const std::byte> bytes) {
    key = XXH3_64bits_withSeed(bytes.data(), bytes.size(), key);
  };
  const auto mix_text = [&](std::string_view text) { mix(std::as_bytes(std::span(text))); };
  const auto mix_rope = [&](const Rope& rope, float scale, int window) {
    mix(std::as_bytes(std::span(rope.frequencies)));
    mix_text(fmt::format("{} {} {}", rope.magnitude, scale, window));
  };

  const CacheLayout& layout = engine.layout();
  const CacheFormats formats = formats_in_use(layout);
  mix_text(fmt::format("{} {} {} {} {} {} {}", numerics_version, engine.model().family,
                       format_info(formats.keys).name, format_info(formats.values).name,
                       layout.slot_bytes(CacheGroup::full), layout.slot_bytes(CacheGroup::windowed),
                       layout.slot_bytes(CacheGroup::recurrent)));
  if (!options.model_variant.empty()) {
    mix_text(options.model_variant);
  }
  for (const Op& op : engine.model().program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      mix_rope(attention->heads.rope, attention->heads.scale, attention->window());
    } else if (const auto* latent = std::get_if<LatentAttentionOp>(&op)) {
      mix_rope(latent->rope, latent->scale, 0);
    } else if (const auto* index = std::get_if<IndexOp>(&op)) {
      mix_rope(index->rope, 1, 0);
    }
  }
  return key;
}

fs::path default_cache_folder() {
  const fs::path caches = cache_folder();
  return caches.empty() ? caches : caches / "prompts";
}

fs::path default_cache_secret() {
  const fs::path state = state_folder();
  return state.empty() ? state : state / "cache-secret";
}

PromptCacheOptions cache_options(const Engine& engine, const ServiceOptions& options) {
  PromptCacheOptions cache{.ram_bytes = options.cache.ram_bytes,
                           .snapshot_bytes = options.cache.snapshot_bytes};
  if (!options.cache_folder.empty() && options.cache.disk_bytes > 0 && !engine.model().embeds()) {
    const CacheFormats formats = formats_in_use(engine.layout());
    cache.disk = {
        .folder = options.cache_folder,
        .secret_file = options.cache_secret,
        .budget = options.cache.disk_bytes,
        .key = cache_key(engine, options),
        .description = fmt::format("{} ({}; K {}, V {})", options.model_file.filename().string(),
                                   engine.model().family, format_info(formats.keys).name,
                                   format_info(formats.values).name)};
  }
  return cache;
}

}  // namespace kamerton
