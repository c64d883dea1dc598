#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/grammar/pattern.h"

namespace kamerton::grammar {

/// A grammar as a network over bytes. All rules share one end node, so a rule that is used at the
/// end of another is a jump and costs no depth. Repetitions are counted, never unrolled.
struct Automaton {
  struct Node {
    enum class Kind : std::uint8_t {
      dead,  ///< Leads to no end, so every text that gets past a node can be completed.
      end,
      byte,  ///< One of `least` to `most`, then `next`.
      fork,  ///< `next` or `other`.
      call,  ///< The rule at `other`, `least` to `most` times, then `next`.
    };

    Kind kind = Kind::dead;
    NodeId next = 0;
    NodeId other = 0;
    std::uint32_t least = 0;
    std::uint32_t most = 0;

    bool operator==(const Node&) const = default;
  };

  static constexpr NodeId dead_node = 0;
  static constexpr NodeId end_node = 1;

  std::vector<Node> nodes;
  NodeId start = dead_node;
  /// Bytes that no node tells apart share a class.
  std::array<std::uint8_t, 256> byte_classes{};
  std::size_t class_count = 0;

  bool operator==(const Automaton&) const = default;
};

/// Every method throws ArgumentError once the grammar is too large.
class Builder {
 public:
  /// `subject` starts messages: "the grammar".
  explicit Builder(std::string_view subject);

  /// A rule that may be used before it is defined.
  Pattern declare();
  void define(const Pattern& rule, const Pattern& body);
  /// A rule for a pattern that is used more than once.
  Pattern share(const Pattern& body);

  /// A rule for the texts of a finished grammar.
  Pattern include(const Automaton& automaton);

  /// Throws ArgumentError if no text matches `root`.
  Automaton finish(const Pattern& root) &&;

 private:
  using Node = Automaton::Node;

  void require_room(std::size_t nodes) const;
  NodeId add(Node node);
  NodeId either(NodeId first, NodeId second);
  /// The node that matches `pattern` and goes on to `next`.
  NodeId compile(const Pattern& pattern, NodeId next);
  NodeId compile_repeat(const Pattern& pattern, NodeId next);
  NodeId compile_code_points(char32_t first, char32_t last, NodeId next);
  NodeId compile_bytes(std::string_view least, std::string_view most, NodeId next);
  /// For each node, whether the end can be reached from it.
  [[nodiscard]] std::vector<bool> reaching_end(bool through_bytes) const;

  std::string_view subject_;
  std::vector<Node> nodes_;
};

/// Throws ArgumentError unless `source` is UTF-8 of a size that a grammar may have.
void check_source(std::string_view source, std::string_view subject);

}  // namespace kamerton::grammar
