#include "text/grammar/automaton.h"

#include <bitset>

#include "base/error.h"
#include "base/units.h"
#include "base/utf8.h"
#include "text/grammar/grammar.h"

namespace kamerton::grammar {
namespace {

using Kind = Automaton::Node::Kind;

constexpr std::size_t most_nodes = 1'000'000;
constexpr std::size_t most_source_bytes = std::size_t{1} << 20U;

void classify_bytes(Automaton& automaton) {
  std::bitset<257> starts_class;
  for (const Automaton::Node& node : automaton.nodes) {
    if (node.kind == Kind::byte) {
      starts_class.set(node.least).set(node.most + 1);
    }
  }
  std::uint8_t current = 0;
  for (std::size_t byte = 1; byte < automaton.byte_classes.size(); ++byte) {
    automaton.byte_classes.at(byte) = starts_class[byte] ? ++current : current;
  }
  automaton.class_count = current + std::size_t{1};
}

}  // namespace

Builder::Builder(std::string_view subject) : subject_(subject), nodes_{{Kind::dead}, {Kind::end}} {}

Pattern Builder::declare() {
  return {.kind = Pattern::Kind::rule, .rule = add({Kind::fork})};
}

void Builder::define(const Pattern& rule, const Pattern& body) {
  const NodeId start = compile(body, Automaton::end_node);
  nodes_[rule.rule].next = start;
}

Pattern Builder::share(const Pattern& body) {
  return {.kind = Pattern::Kind::rule, .rule = compile(body, Automaton::end_node)};
}

Pattern Builder::include(const Automaton& automaton) {
  constexpr NodeId common_nodes = Automaton::end_node + 1;
  require_room(automaton.nodes.size());
  const auto shift = static_cast<NodeId>(nodes_.size() - common_nodes);
  const auto moved = [&](NodeId id) { return id < common_nodes ? id : id + shift; };
  for (Node node : std::span(automaton.nodes).subspan(common_nodes)) {
    node.next = moved(node.next);
    node.other = moved(node.other);
    nodes_.push_back(node);
  }
  return {.kind = Pattern::Kind::rule, .rule = moved(automaton.start)};
}

void Builder::require_room(std::size_t nodes) const {
  if (nodes_.size() + nodes > most_nodes) {
    throw ArgumentError("{} needs more than {} states; make it smaller", subject_, most_nodes);
  }
}

NodeId Builder::add(Node node) {
  require_room(1);
  nodes_.push_back(node);
  return static_cast<NodeId>(nodes_.size() - 1);
}

NodeId Builder::either(NodeId first, NodeId second) {
  return first == Automaton::dead_node ? second : add({Kind::fork, first, second});
}

NodeId Builder::compile(const Pattern& pattern, NodeId next) {
  NodeId start = Automaton::dead_node;
  switch (pattern.kind) {
    case Pattern::Kind::sequence:
      for (std::size_t index = pattern.parts.size(); index-- > 0;) {
        next = compile(pattern.parts[index], next);
      }
      return next;
    case Pattern::Kind::choice:
      for (const Pattern& part : pattern.parts) {
        start = either(start, compile(part, next));
      }
      break;
    case Pattern::Kind::literal:
      return compile_bytes(pattern.bytes, pattern.bytes, next);
    case Pattern::Kind::code_points: {
      const CodePointSet encodable = pattern.code_points.without(CodePointSet(U"\xD800\xDFFF"));
      for (const CodePointSet::Range& range : encodable.ranges()) {
        start = either(start, compile_code_points(range.first, range.last, next));
      }
      break;
    }
    case Pattern::Kind::repeat:
      return compile_repeat(pattern, next);
    case Pattern::Kind::rule:
      return next == Automaton::end_node ? pattern.rule
                                         : add({Kind::call, next, pattern.rule, 1, 1});
  }
  return start;
}

NodeId Builder::compile_repeat(const Pattern& pattern, NodeId next) {
  const Pattern& part = pattern.parts.front();
  if (pattern.least > pattern.most) {
    return Automaton::dead_node;
  }
  if (pattern.most == 1) {
    const NodeId once = compile(part, next);
    return pattern.least == 0 ? either(once, next) : once;
  }
  if (pattern.most == unbounded && pattern.least <= 1) {
    const NodeId loop = add({Kind::fork, next});
    const NodeId body = compile(part, loop);
    nodes_[loop].other = body;
    return pattern.least == 0 ? loop : body;
  }
  return add({Kind::call, next, compile(part, Automaton::end_node), pattern.least, pattern.most});
}

/// Splits a range until each byte of its UTF-8 ranges freely, whatever the other bytes are.
NodeId Builder::compile_code_points(char32_t first, char32_t last, NodeId next) {
  const auto split_after = [&](char32_t middle) {
    const NodeId lower = compile_code_points(first, middle, next);
    return either(lower, compile_code_points(middle + 1, last, next));
  };
  for (const char32_t longest : {U'\x7F', U'\x7FF', U'\xFFFF'}) {
    if (first <= longest && longest < last) {
      return split_after(longest);
    }
  }
  for (const char32_t tail : {U'\x3F', U'\xFFF', U'\x3FFFF'}) {
    if (last < 0x80 || (first | tail) == (last | tail)) {
      break;
    }
    if ((first & tail) != 0) {
      return split_after(first | tail);
    }
    if ((last & tail) != tail) {
      return split_after((last & ~tail) - 1);
    }
  }
  return compile_bytes(encode_utf8(first), encode_utf8(last), next);
}

NodeId Builder::compile_bytes(std::string_view least, std::string_view most, NodeId next) {
  for (std::size_t index = least.size(); index-- > 0;) {
    next = add({Kind::byte, next, Automaton::dead_node, static_cast<unsigned char>(least[index]),
                static_cast<unsigned char>(most[index])});
  }
  return next;
}

std::vector<bool> Builder::reaching_end(bool through_bytes) const {
  std::vector<std::vector<NodeId>> users(nodes_.size());
  for (NodeId id = 0; id < nodes_.size(); ++id) {
    users[nodes_[id].next].push_back(id);
    users[nodes_[id].other].push_back(id);
  }
  std::vector<bool> reaches(nodes_.size());
  const auto follows = [&](const Node& node) {
    if (node.kind == Kind::call) {
      return reaches[node.next] && (node.least == 0 || reaches[node.other]);
    }
    return node.kind == Kind::fork || (node.kind == Kind::byte && through_bytes);
  };
  reaches[Automaton::end_node] = true;
  for (std::vector pending{Automaton::end_node}; !pending.empty();) {
    const NodeId reached = pending.back();
    pending.pop_back();
    for (const NodeId user : users[reached]) {
      if (!reaches[user] && follows(nodes_[user])) {
        reaches[user] = true;
        pending.push_back(user);
      }
    }
  }
  return reaches;
}

Automaton Builder::finish(const Pattern& root) && {
  const NodeId start = compile(root, Automaton::end_node);
  const std::vector<bool> live = reaching_end(true);
  const std::vector<bool> may_be_empty = reaching_end(false);
  if (!live[start]) {
    throw ArgumentError(
        "{} allows no text at all; look for a contradiction or an endless recursion", subject_);
  }
  for (NodeId id = 0; id < nodes_.size(); ++id) {
    Node& node = nodes_[id];
    if (!live[id]) {
      node = {};
    } else if (node.kind == Kind::call && may_be_empty[node.other]) {
      // Empty matches make up any count, so the recognizer need not follow them.
      node.least = 0;
    }
  }
  Automaton automaton{.nodes = std::move(nodes_), .start = start};
  classify_bytes(automaton);
  return automaton;
}

void check_source(std::string_view source, std::string_view subject) {
  if (source.size() > most_source_bytes) {
    throw ArgumentError("{} has {}; cut it to {}", subject, format_bytes(source.size()),
                        format_bytes(most_source_bytes));
  }
  if (const std::size_t valid = valid_utf8_length(source); valid < source.size()) {
    throw ArgumentError("{} is not UTF-8 at byte {}; save it as UTF-8", subject, valid);
  }
}

}  // namespace kamerton::grammar

bool kamerton::Grammar::operator==(const Grammar& other) const {
  return *automaton_ == *other.automaton_ && markers_ == other.markers_;
}

kamerton::Grammar::Grammar(grammar::Automaton automaton, std::vector<std::string_view> markers)
    : automaton_(std::make_shared<grammar::Automaton>(std::move(automaton))),
      markers_(std::move(markers)) {}
