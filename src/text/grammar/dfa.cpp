#include "text/grammar/dfa.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

namespace kamerton::grammar {
namespace {

using Ids = std::vector<std::uint32_t>;

/// A step is one node visited. What is kept costs more, which bounds the memory too.
constexpr std::size_t most_dfa_steps = 10'000'000;
constexpr std::size_t steps_per_node = 20;
constexpr std::size_t steps_per_edge = 100;

struct TooLarge : std::exception {};

/// Numbers distinct lists from 0.
class Numbering {
 public:
  std::uint32_t number(Ids list) {
    const auto [entry, added] = numbers_.try_emplace(std::move(list), size());
    if (added) {
      lists_.push_back(&entry->first);
    }
    return entry->second;
  }

  [[nodiscard]] const Ids& operator[](std::uint32_t number) const { return *lists_[number]; }
  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(lists_.size()); }

 private:
  std::map<Ids, std::uint32_t> numbers_;
  std::vector<const Ids*> lists_;
};

bool is_any_text(const Pattern& repetition) {
  const Pattern& part = repetition.parts.front();
  return repetition.least == 0 && repetition.most == unbounded &&
         part.kind == Pattern::Kind::code_points && part.code_points.complement().ranges().empty();
}

}  // namespace

/// Unrolls each expression into nodes, and follows them all together: a state is the set of nodes
/// that a text can reach.
class Dfa::Construction {
 public:
  Construction(const Regex& regex, std::size_t limit)
      : required_(regex.required.size()), limit_(limit) {
    for (const auto* patterns : {&regex.required, &regex.forbidden}) {
      for (const Pattern& pattern : *patterns) {
        expressions_.push_back(&pattern);
      }
    }
  }

  [[nodiscard]] std::size_t steps() const { return steps_; }

  Dfa run() {
    Ids starts;
    for (; owner_ < expressions_.size(); ++owner_) {
      starts.push_back(compile(*expressions_[owner_], add({Node::Kind::match})));
    }
    classify_code_points();
    visits_.resize(nodes_.size());

    Dfa dfa;
    if (std::optional<Ids> start = close(std::move(starts))) {
      subsets_.number(std::move(*start));
    }
    while (dfa.states_.size() < subsets_.size()) {
      dfa.states_.push_back(expand(subsets_[static_cast<std::uint32_t>(dfa.states_.size())]));
    }
    dfa.labels_.resize(labels_.size());
    for (std::uint32_t label = 0; label < labels_.size(); ++label) {
      for (const std::uint32_t index : labels_[label]) {
        spend(classes_[index].ranges().size() * steps_per_node);
        dfa.labels_[label].add(classes_[index]);
      }
    }
    return dfa;
  }

 private:
  struct Node {
    /// After `match_rest`, the expression matches whatever follows.
    enum class Kind { dead, match, match_rest, code_point, fork };

    Kind kind = Kind::dead;
    std::uint32_t next = 0;
    std::uint32_t other = 0;  ///< Of a code point: the number of its set.
    std::size_t owner = 0;    ///< The expression that it is part of.
    /// Of a code point. Its copies in unrolled repetitions are one family, as far as they have
    /// reached the lower limits. Lower `counts` then allow all that higher ones do.
    std::uint32_t family = 0;
    Ids counts;
  };

  void spend(std::size_t steps) {
    steps_ += steps;
    if (steps_ > limit_) {
      throw TooLarge();
    }
  }

  std::uint32_t add(Node node) {
    spend(steps_per_node + 4 * node.counts.size());
    node.owner = owner_;
    nodes_.push_back(std::move(node));
    return static_cast<std::uint32_t>(nodes_.size() - 1);
  }

  /// The node that matches `pattern` and goes on to `next`.
  std::uint32_t compile(const Pattern& pattern, std::uint32_t next) {
    spend(1);
    if (pattern.kind == Pattern::Kind::code_points) {
      const auto number = static_cast<std::uint32_t>(sets_.size());
      const std::uint32_t set = sets_.try_emplace(&pattern.code_points, number).first->second;
      Ids family = stages_;
      family.push_back(set);
      return add({.kind = Node::Kind::code_point,
                  .next = next,
                  .other = set,
                  .family = families_.number(std::move(family)),
                  .counts = counts_});
    }
    if (pattern.kind == Pattern::Kind::repeat) {
      return compile_repeat(pattern, next);
    }
    const bool chooses = pattern.kind == Pattern::Kind::choice;
    std::uint32_t start = chooses ? add({}) : next;
    for (const Pattern& part : std::views::reverse(pattern.parts)) {
      start = chooses ? add({Node::Kind::fork, compile(part, next), start}) : compile(part, start);
    }
    return start;
  }

  std::uint32_t compile_repeat(const Pattern& pattern, std::uint32_t next) {
    const Pattern& part = pattern.parts.front();
    if (pattern.least > pattern.most) {
      return add({});
    }
    if (nodes_[next].kind == Node::Kind::match && is_any_text(pattern)) {
      return add({Node::Kind::match_rest});
    }
    const auto compile_copy = [&](std::uint32_t count, std::uint32_t after) {
      stages_.push_back(std::min(count, pattern.least));
      counts_.push_back(count);
      const std::uint32_t copy = compile(part, after);
      stages_.pop_back();
      counts_.pop_back();
      return copy;
    };
    std::uint32_t start = next;
    if (pattern.most == unbounded) {
      start = add({Node::Kind::fork, next});
      const std::uint32_t body = compile_copy(pattern.least, start);
      nodes_[start].other = body;
    } else {
      for (std::uint32_t count = pattern.most; count > pattern.least; --count) {
        start = add({Node::Kind::fork, next, compile_copy(count, start)});
      }
    }
    for (std::uint32_t count = pattern.least; count > 0; --count) {
      start = compile_copy(count, start);
    }
    return start;
  }

  /// Code points that no set tells apart share a class.
  void classify_code_points() {
    std::set<char32_t> cuts{0, last_code + 1};
    for (const auto& [code_points, number] : sets_) {
      spend(code_points->ranges().size() * steps_per_node);
      for (const auto& [first, last] : code_points->ranges()) {
        cuts.insert({first, static_cast<char32_t>(last + 1)});
      }
    }
    spend(cuts.size() * sets_.size());
    for (auto cut = cuts.begin(); *cut <= last_code; ++cut) {
      Ids holders(sets_.size());
      for (const auto& [code_points, number] : sets_) {
        holders[number] = code_points->contains(*cut) ? 1 : 0;
      }
      const std::uint32_t index = holders_.number(std::move(holders));
      classes_.resize(holders_.size());
      classes_[index].add(*cut, *std::next(cut) - 1);
    }
  }

  /// The nodes that follow from `pending` without a code point. Nothing if no text can be accepted.
  std::optional<Ids> close(Ids pending) {
    ++visit_;
    spend(expressions_.size());
    Ids reached;
    std::vector<bool> alive(expressions_.size());
    std::vector<bool> settled(expressions_.size());
    while (!pending.empty()) {
      const std::uint32_t id = pending.back();
      pending.pop_back();
      spend(1);
      const Node& node = nodes_[id];
      if (std::exchange(visits_[id], visit_) == visit_ || node.kind == Node::Kind::dead) {
        continue;
      }
      if (node.kind == Node::Kind::fork) {
        pending.insert(pending.end(), {node.next, node.other});
      } else {
        reached.push_back(id);
        alive[node.owner] = true;
        settled[node.owner] = settled[node.owner] || node.kind == Node::Kind::match_rest;
      }
    }
    for (std::size_t owner = 0; owner < expressions_.size(); ++owner) {
      if (owner < required_ ? !alive[owner] : settled[owner]) {
        return std::nullopt;
      }
    }
    std::erase_if(reached, [&](std::uint32_t id) {
      return settled[nodes_[id].owner] && nodes_[id].kind != Node::Kind::match_rest;
    });
    return without_dominated(std::move(reached));
  }

  /// The result is in one order, however the nodes came.
  Ids without_dominated(Ids ids) {
    std::ranges::sort(ids, [&](std::uint32_t left, std::uint32_t right) {
      return std::tie(nodes_[left].family, nodes_[left].counts, left) <
             std::tie(nodes_[right].family, nodes_[right].counts, right);
    });
    Ids kept;
    for (const std::uint32_t id : ids) {
      const Node& node = nodes_[id];
      bool dominated = false;
      for (auto earlier = kept.rbegin();
           !dominated && !node.counts.empty() && earlier != kept.rend() &&
           nodes_[*earlier].family == node.family;
           ++earlier) {
        spend(node.counts.size());
        dominated = std::ranges::equal(nodes_[*earlier].counts, node.counts, std::less_equal());
      }
      if (!dominated) {
        kept.push_back(id);
      }
    }
    spend(4 * ids.size());
    return kept;
  }

  [[nodiscard]] bool accepts(const Ids& subset) const {
    std::set<std::size_t> matched;
    for (const std::uint32_t id : subset) {
      if (nodes_[id].kind != Node::Kind::code_point) {
        matched.insert(nodes_[id].owner);
      }
    }
    return matched.size() == required_ && matched.lower_bound(required_) == matched.end();
  }

  State expand(const Ids& subset) {
    std::map<std::uint32_t, Ids> classes_by_target;
    for (std::uint32_t index = 0; index < classes_.size(); ++index) {
      spend(subset.size());
      Ids moved;
      for (const std::uint32_t id : subset) {
        const Node& node = nodes_[id];
        if (node.kind == Node::Kind::match_rest) {
          moved.push_back(id);
        } else if (node.kind == Node::Kind::code_point && holders_[index][node.other] != 0) {
          moved.push_back(node.next);
        }
      }
      if (std::optional<Ids> target = close(std::move(moved))) {
        classes_by_target[subsets_.number(std::move(*target))].push_back(index);
      }
    }
    State state{.accepts = accepts(subset)};
    for (auto& [target, classes] : classes_by_target) {
      spend(steps_per_edge);
      state.edges.push_back({labels_.number(std::move(classes)), target});
    }
    return state;
  }

  std::vector<const Pattern*> expressions_;  ///< The required ones first.
  std::size_t required_;
  std::size_t limit_;
  std::size_t steps_ = 0;

  std::size_t owner_ = 0;
  Ids counts_;  ///< Which copy of each repetition is being compiled, from 1.
  Ids stages_;  ///< The same, up to each lower limit.
  Numbering families_;
  std::vector<Node> nodes_;
  std::map<const CodePointSet*, std::uint32_t> sets_;
  std::vector<CodePointSet> classes_;
  Numbering holders_;  ///< For each class and set, whether the set holds the class.

  Ids visits_;  ///< For each node, the latest call of `close` that saw it.
  std::uint32_t visit_ = 0;
  Numbering subsets_;
  Numbering labels_;  ///< Lists of classes.
};

std::optional<Dfa> Dfa::build(const Regex& regex, std::size_t& allowance) {
  const std::size_t limit = std::min(allowance, most_dfa_steps);
  try {
    Construction construction(regex, limit);
    Dfa dfa = construction.run();
    allowance -= construction.steps();
    return dfa;
  } catch (const TooLarge&) {
    allowance -= limit;
    return std::nullopt;
  }
}

bool Dfa::matches_nothing() const {
  return std::ranges::none_of(states_, &State::accepts);
}

bool Dfa::matches(std::string_view text) const {
  if (states_.empty()) {
    return false;
  }
  const State* state = &states_.front();
  for (const char32_t code : decode_utf8(text)) {
    const auto edge = std::ranges::find_if(
        state->edges, [&](const Edge& each) { return labels_[each.label].contains(code); });
    if (edge == state->edges.end()) {
      return false;
    }
    state = &states_[edge->target];
  }
  return state->accepts;
}

Pattern Dfa::add_to(Builder& builder, Pattern (*spell)(Pattern)) const {
  std::vector<Pattern> code_points;
  code_points.reserve(labels_.size());
  for (const CodePointSet& label : labels_) {
    code_points.push_back(builder.share(spell(code_point_of(label))));
  }
  std::vector<Pattern> rules(states_.size());
  std::ranges::generate(rules, [&] { return builder.declare(); });
  for (std::size_t index = 0; index < states_.size(); ++index) {
    Pattern options = states_[index].accepts ? choice(sequence()) : choice();
    for (const auto& [label, target] : states_[index].edges) {
      options.parts.push_back(sequence(code_points[label], rules[target]));
    }
    builder.define(rules[index], options);
  }
  return rules.empty() ? choice() : rules.front();
}

}  // namespace kamerton::grammar
