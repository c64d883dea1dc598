#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <utility>

namespace kamerton {

/// A map that forgets the entries that were used longest ago, to keep their costs within a budget.
template <typename Key, typename Value>
class RecentMap {
 public:
  explicit RecentMap(std::uint64_t budget) : budget_(budget) {}

  std::optional<Value> find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) {
      return std::nullopt;
    }
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  /// A key that it has keeps its value.
  void insert(const Key& key, Value value, std::uint64_t cost = 1) {
    if (cost > budget_ || index_.contains(key)) {
      return;
    }
    for (; spent_ + cost > budget_; entries_.pop_back()) {
      spent_ -= entries_.back().cost;
      index_.erase(entries_.back().key);
    }
    entries_.push_front({key, std::move(value), cost});
    index_.emplace(key, entries_.begin());
    spent_ += cost;
  }

 private:
  struct Entry {
    Key key;
    Value value;
    std::uint64_t cost = 0;
  };

  std::uint64_t budget_;
  std::uint64_t spent_ = 0;
  std::list<Entry> entries_;  ///< The latest first.
  std::map<Key, typename std::list<Entry>::iterator> index_;
};

}  // namespace kamerton
