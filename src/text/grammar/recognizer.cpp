#include "text/grammar/recognizer.h"

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "base/error.h"

namespace kamerton::grammar {
namespace {

using Kind = Automaton::Node::Kind;

/// Work is counted in items visited. A grammar may take about a second at once, and a hundredth of
/// that for each token in the long run, so that it cannot stall the other requests.
constexpr std::size_t most_work = 10'000'000;
constexpr std::size_t work_per_token = most_work / 100;
constexpr std::size_t most_bytes = std::size_t{256} << 20U;

/// The context of the whole text, in which no call waits.
constexpr std::uint32_t outermost = 0;
/// The context that is being built; within a finished context, itself.
constexpr std::uint32_t here = unbounded;
/// A count that is past its lower limit and will not reach its upper one.
constexpr std::uint32_t uncounted = unbounded;

std::size_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
  return hash ^ (hash >> 29U);
}

}  // namespace

std::size_t Recognizer::Hash::operator()(const Item& item) const {
  return mix(mix(mix(mix(0, item.node), item.count), item.rule), item.context);
}

std::size_t Recognizer::Hash::operator()(const Items& items) const {
  std::size_t hash = 0;
  for (const Item& item : items) {
    hash = mix(hash, (*this)(item));
  }
  return hash;
}

std::uint32_t Recognizer::Sets::intern(Items items) {
  constexpr std::size_t overhead_bytes = 96;
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
  const auto [entry, added] =
      ids_.try_emplace(std::move(items), static_cast<std::uint32_t>(sets_.size()));
  if (added) {
    sets_.push_back(&entry->first);
    bytes_ += overhead_bytes + entry->first.capacity() * sizeof(Item);
  }
  return entry->second;
}

void Recognizer::Sets::clear() {
  ids_.clear();
  sets_.clear();
  bytes_ = 0;
  intern({});
}

Recognizer::Recognizer(const Automaton& automaton, std::size_t horizon)
    : automaton_(&automaton), horizon_(horizon), relaxed_contexts_{outermost} {}

Recognizer::State Recognizer::start() {
  return close({{.node = automaton_->start, .context = outermost}});
}

bool Recognizer::accepts(State state) const {
  // Items are sorted, and no live node comes before the end.
  return state != rejected && states_[state].front().node == Automaton::end_node;
}

Recognizer::State Recognizer::relaxed(State state) {
  return intern_state(relax(states_[state]));
}

void Recognizer::count_token() {
  work_ -= std::min(work_, work_per_token);
}

std::size_t Recognizer::cached_bytes() const {
  return states_.bytes() + transitions_.size() * sizeof(State);
}

Recognizer::State Recognizer::keep_only(State state) {
  Items items = states_[state];
  states_.clear();
  transitions_.clear();
  return intern_state(std::move(items));
}

Recognizer::State Recognizer::advance(State state, std::uint8_t byte) {
  spend(states_[state].size() / 8);
  Items moved;
  for (Item item : states_[state]) {
    const Automaton::Node& node = automaton_->nodes[item.node];
    if (node.kind == Kind::byte && node.least <= byte && byte <= node.most) {
      item.node = node.next;
      moved.push_back(item);
    }
  }
  return moved.empty() ? rejected : close(std::move(moved));
}

Recognizer::State Recognizer::close(Items pending) {
  std::unordered_set<Item, Hash> seen;
  Items kept;
  Items calls;
  while (!pending.empty()) {
    const Item item = pending.back();
    pending.pop_back();
    spend(1, (seen.size() * 4 + pending.size()) * sizeof(Item));
    if (!seen.insert(item).second) {
      continue;
    }
    const Automaton::Node& node = automaton_->nodes[item.node];
    const auto go_to = [&](NodeId next) { pending.push_back({next, 0, item.rule, item.context}); };
    if (node.kind == Kind::byte || (node.kind == Kind::end && item.context == outermost)) {
      kept.push_back(item);
    } else if (node.kind == Kind::end && item.context != here) {
      complete(item, pending);
    } else if (node.kind == Kind::fork) {
      go_to(node.next);
      go_to(node.other);
    } else if (node.kind == Kind::call) {
      if (item.count >= node.least) {
        go_to(node.next);
      }
      if (item.count < node.most || item.count == uncounted) {
        calls.push_back(item);
        pending.push_back({node.other, 0, node.other, here});
      }
    }
  }
  drop_dominated(calls);
  const ContextId context = intern_context(std::move(calls));
  for (Item& item : kept) {
    item.context = item.context == here ? context : item.context;
  }
  return intern_state(std::move(kept));
}

void Recognizer::complete(const Item& item, Items& pending) {
  spend(contexts_[item.context].size() / 8);
  for (Item call : contexts_[item.context]) {
    const Automaton::Node& node = automaton_->nodes[call.node];
    if (node.other == item.rule) {
      const bool settled =
          call.count == uncounted || (node.most == unbounded && call.count + 1 >= node.least);
      call.count = settled ? uncounted : call.count + 1;
      call.context = call.context == here ? item.context : call.context;
      pending.push_back(call);
    }
  }
}

/// Of calls that differ only in their counts, one may allow every text that the others do: the
/// highest if there is no upper limit, and else the lowest that has reached the lower limit.
/// Without the others, an ambiguous repetition comes back to the same few contexts.
void Recognizer::drop_dominated(Items& calls) const {
  const auto comparable = [&](const Item& call) {
    const Automaton::Node& node = automaton_->nodes[call.node];
    return node.most == unbounded || call.count >= node.least;
  };
  const auto group = [&](const Item& call) {
    return std::tuple(call.node, call.rule, call.context,
                      comparable(call) ? uncounted : call.count);
  };
  std::ranges::sort(calls, {}, [&](const Item& call) {
    // `uncounted` comes first either way.
    const bool limited = automaton_->nodes[call.node].most != unbounded;
    return std::pair(group(call), limited ? call.count + 1 : ~call.count);
  });
  calls.erase(std::ranges::unique(calls, {}, group).begin(), calls.end());
}

Recognizer::State Recognizer::intern_state(Items items) {
  const State state = states_.intern(std::move(items));
  transitions_.resize(states_.size() * automaton_->class_count, unknown);
  return state;
}

Recognizer::ContextId Recognizer::intern_context(Items calls) {
  const ContextId context = contexts_.intern(std::move(calls));
  if (context == relaxed_contexts_.size()) {
    // Relaxing twice changes nothing more, so a twin that is new is its own twin.
    const ContextId twin = contexts_.intern(relax(contexts_[context]));
    relaxed_contexts_.resize(contexts_.size(), twin);
  }
  return context;
}

Recognizer::Items Recognizer::relax(Items items) const {
  for (Item& item : items) {
    const Automaton::Node& node = automaton_->nodes[item.node];
    if (node.kind == Kind::call && item.count >= node.least && item.count + horizon_ < node.most) {
      item.count = uncounted;
    }
    item.context = item.context == here ? here : relaxed_contexts_[item.context];
  }
  return items;
}

void Recognizer::spend(std::size_t work, std::size_t scratch_bytes) {
  work_ += work;
  if (work_ > most_work || cached_bytes() + contexts_.bytes() + scratch_bytes > most_bytes) {
    throw ArgumentError(
        "the grammar is too ambiguous or too deeply nested to follow; give each text one reading");
  }
}

}  // namespace kamerton::grammar
