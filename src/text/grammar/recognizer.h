#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "text/grammar/automaton.h"

namespace kamerton::grammar {

/// An Earley recognizer that is turned into a finite automaton as it runs.
///
/// An Earley item normally names the position where its rule began. Here it names a context: the
/// set of calls that were waiting there, stored once however often it occurs. So the same situation
/// at two positions is the same State, and all but the first step from it is a table lookup. Left
/// recursion and ambiguity need no special case, and nothing recurses.
class Recognizer {
 public:
  using State = std::uint32_t;
  static constexpr State rejected = 0;

  /// Keeps a reference to `automaton`. `horizon` is the most bytes that `relaxed` looks ahead.
  Recognizer(const Automaton& automaton, std::size_t horizon);

  /// All that make states throw ArgumentError when the work or the memory passes its limit.
  State start();
  /// The same, with a new text's allowance of work.
  State restart() {
    work_ = 0;
    return start();
  }

  State step(State state, std::uint8_t byte) {
    const std::size_t index = state * automaton_->class_count + automaton_->byte_classes[byte];
    if (transitions_[index] == unknown) {
      const State next = advance(state, byte);
      transitions_[index] = next;
    }
    return transitions_[index];
  }

  [[nodiscard]] bool accepts(State state) const;

  /// A state that behaves as this one for `horizon` bytes, but has forgotten the counts that are
  /// further than that from their limit. The code points of a string with a large `maxLength` share
  /// one.
  State relaxed(State state);

  /// Adds one token's share to the allowance of work.
  void count_token();
  /// Takes back the work that has been counted, after a trial that ran out of its allowance.
  void forgive_work() { work_ = 0; }

  [[nodiscard]] std::size_t cached_bytes() const;
  /// Forgets every state but one, and returns its new name.
  State keep_only(State state);

 private:
  using ContextId = std::uint32_t;
  static constexpr State unknown = ~State{0};

  struct Item {
    NodeId node = 0;
    std::uint32_t count = 0;  ///< At a call: the matches so far.
    NodeId rule = 0;          ///< The rule that reaching the end completes.
    ContextId context = 0;    ///< Where that rule was called.

    auto operator<=>(const Item&) const = default;
  };
  using Items = std::vector<Item>;

  struct Hash {
    std::size_t operator()(const Item& item) const;
    std::size_t operator()(const Items& items) const;
  };

  /// Numbers distinct sets of items from 0, the empty set.
  class Sets {
   public:
    Sets() { intern({}); }
    Sets(const Sets&) = delete;
    Sets& operator=(const Sets&) = delete;
    ~Sets() = default;

    std::uint32_t intern(Items items);
    void clear();
    [[nodiscard]] const Items& operator[](std::uint32_t id) const { return *sets_[id]; }
    [[nodiscard]] std::size_t size() const { return sets_.size(); }
    [[nodiscard]] std::size_t bytes() const { return bytes_; }

   private:
    std::unordered_map<Items, std::uint32_t, Hash> ids_;
    std::vector<const Items*> sets_;
    std::size_t bytes_ = 0;
  };

  State advance(State state, std::uint8_t byte);
  /// The state of all that follows from `pending` without a byte.
  State close(Items pending);
  void complete(const Item& item, Items& pending);
  void drop_dominated(Items& calls) const;
  State intern_state(Items items);
  ContextId intern_context(Items calls);
  [[nodiscard]] Items relax(Items items) const;
  void spend(std::size_t work, std::size_t scratch_bytes = 0);

  const Automaton* automaton_;
  std::size_t horizon_;
  Sets states_;  ///< The items at bytes, and the one at the end of the whole text.
  Sets contexts_;
  std::vector<ContextId> relaxed_contexts_;
  std::vector<State> transitions_;  ///< [state][byte class]
  std::size_t work_ = 0;
};

}  // namespace kamerton::grammar
