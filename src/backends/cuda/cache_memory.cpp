#include "backends/cuda/cache_memory.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"

namespace kamerton::cuda {
namespace {

Cache make_cache(int heads, int padded_width, WeightFormat format, int pages, Arena& arena) {
  const auto sheet_bytes = page_tokens * static_cast<int>(packed_bytes(format, padded_width));
  const int page_bytes = sheet_bytes * heads;
  return {arena.cache(static_cast<std::size_t>(pages) * page_bytes), format, sheet_bytes,
          page_bytes};
}

}  // namespace

CacheMemory::CacheMemory(const Program& program, CacheLayout layout, const StageLimits& limits,
                         Arena& arena)
    : layout_(std::move(layout)), limits_(limits), parts_(layout_.parts().size()) {
  for (int op = 0; op < program.all().end; ++op) {
    if (const int part = layout_.part_of(op); part >= 0) {
      parts_[part].padded_width = std::holds_alternative<LatentAttentionOp>(program.ops[op])
                                      ? latent_width
                                      : padded_head_width(layout_.parts()[part].kv.head_width);
    }
  }
  for (const CacheGroup group : cache_groups) {
    groups_[group] = lay_out(group, arena);
  }
  portable_page_ = arena.scratch(
      std::max(layout_.part_bytes(CacheGroup::full), layout_.part_bytes(CacheGroup::windowed)));
}

CacheMemory::Group CacheMemory::lay_out(CacheGroup group, Arena& arena) {
  const int slots = limits_.slots(group);
  std::vector<SlotArray> arrays;
  std::map<int, std::vector<PortableCache>> by_width;
  std::size_t offset = 0;
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    const CacheLayout::Part& shape = layout_.parts()[index];
    if (shape.group != group) {
      continue;
    }
    Part& part = parts_[index];
    part.group = group;
    if (group == CacheGroup::recurrent) {
      arrays.push_back({arena.cache(shape.bytes * slots), shape.bytes});
      part.states = {reinterpret_cast<float*>(arrays.back().data), shape.bytes / sizeof(float)};
      continue;
    }
    const auto add = [&](WeightFormat format, std::size_t start) {
      const Cache cache = make_cache(shape.kv.heads, part.padded_width, format, slots, arena);
      arrays.push_back({cache.data, static_cast<std::size_t>(cache.page_bytes)});
      by_width[part.padded_width].push_back({cache, shape.kv.heads, shape.kv.head_width, start});
      return cache;
    };
    part.keys = add(layout_.formats().keys, offset);
    if (shape.kv.has_values) {
      part.values = add(layout_.formats().values, offset + shape.all_key_bytes());
    }
    offset += shape.bytes;
  }

  Group own{.arrays = {arena.constant(arrays), arrays.size()}};
  for (const auto& [width, caches] : by_width) {
    own.conversions.push_back({arena.constant(caches), static_cast<int>(caches.size()), width,
                               std::ranges::max(caches, {}, &PortableCache::kv_heads).kv_heads});
  }
  return own;
}

void CacheMemory::check(CacheSlot slot) const {
  KAMERTON_ASSERT(!holds(slot.group) || (slot.id >= 0 && slot.id < limits_.slots(slot.group)));
}

void CacheMemory::enqueue_copies(Stream& stream, CacheGroup group,
                                 std::span<const SlotCopy> copies) const {
  for (const auto& [from, to] : copies) {
    check({group, from});
    check({group, to});
  }
  copy_slots(stream, groups_[group].arrays, copies);
}

std::vector<Courier::Parcel> CacheMemory::parcels_of(CacheSlot slot) const {
  std::vector<Courier::Parcel> parcels;
  std::byte* converted = portable_page_;
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    const CacheLayout::Part& part = layout_.parts()[index];
    if (part.group != slot.group) {
      continue;
    }
    std::byte* device = slot.group == CacheGroup::recurrent
                            ? reinterpret_cast<std::byte*>(parts_[index].states[slot.id])
                            : std::exchange(converted, converted + part.bytes);
    if (!parcels.empty() && parcels.back().device + parcels.back().bytes == device &&
        parcels.back().host_offset + parcels.back().bytes == part.offset) {
      parcels.back().bytes += part.bytes;
    } else {
      parcels.push_back({device, part.offset, part.bytes});
    }
  }
  return parcels;
}

void CacheMemory::export_slot(Courier& courier, CacheSlot slot, std::span<std::byte> bytes) const {
  check(slot);
  KAMERTON_ASSERT(bytes.size() == layout_.slot_bytes(slot.group));
  for (const PageConversion& caches : groups_[slot.group].conversions) {
    convert_page(courier.stream(), caches, Conversion::to_portable, slot.id, portable_page_);
  }
  courier.fetch(parcels_of(slot), bytes);
}

void CacheMemory::import_slot(Courier& courier, CacheSlot slot,
                              std::span<const std::byte> bytes) const {
  check(slot);
  KAMERTON_ASSERT(bytes.size() == layout_.slot_bytes(slot.group));
  courier.send(bytes, parcels_of(slot));
  for (const PageConversion& caches : groups_[slot.group].conversions) {
    convert_page(courier.stream(), caches, Conversion::from_portable, slot.id, portable_page_);
  }
  courier.stream().synchronize();
}

}  // namespace kamerton::cuda
