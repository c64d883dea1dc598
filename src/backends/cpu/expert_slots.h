#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/packed_weights.h"
#include "program/ops.h"

namespace kamerton::cpu {

/// For experts that do not all fit in memory: those of one op that were used last, repacked. The
/// others stay in the mapped file.
class ExpertSlots {
 public:
  /// It allocates nothing yet.
  ExpertSlots(const ExpertsOp& op, int slots);

  [[nodiscard]] int size() const { return static_cast<int>(slots_.size()); }
  [[nodiscard]] std::size_t bytes() const { return slots_.size() * slot_bytes_; }
  void allocate();

  /// Says that a batch needs an expert. Returns whether it has a slot. If not, the system starts
  /// to read it.
  bool request(int expert);
  /// Repacks an expert into the slot that was requested or loaded longest ago.
  void load(int expert, ThreadPool& pool);

  /// The matrix in one of the op's tensors of an expert that has a slot.
  [[nodiscard]] const PackedMatrix& matrix(int expert, const Tensor& stack) const;

 private:
  static constexpr int none = -1;

  struct Slot {
    int expert = none;
    std::uint64_t last_use = 0;
    std::array<Tensor, 3> sources;
    std::array<std::optional<PackedMatrix>, 3> matrices;
  };

  [[nodiscard]] Tensor source(int expert, int projection) const;

  std::vector<const Tensor*> stacks_;
  std::size_t slot_bytes_ = 0;
  std::vector<Slot> slots_;
  std::vector<int> slot_of_expert_;
  std::uint64_t clock_ = 0;
  HostBuffer memory_;
};

}  // namespace kamerton::cpu
