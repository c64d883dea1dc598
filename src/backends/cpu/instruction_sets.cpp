#include "backends/cpu/instruction_sets.h"

#include <cstdint>

#include "backends/cpu/kernels/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kamerton::cpu {
namespace {

template <int... Bits>
bool has_bits(std::uint64_t word) {
  return ((word >> Bits & 1U) && ...);
}

#if defined(__x86_64__)

/// A build for one machine has only the sets of that machine's CPU. `name` has a comma at each end.
consteval bool is_built(std::string_view name) {
  return std::string_view(KAMERTON_INSTRUCTION_SETS).find(name) != std::string_view::npos;
}

struct Leaf {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

Leaf identify(unsigned leaf, unsigned subleaf) {
  Leaf result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

/// The kinds of register that the operating system saves.
std::uint32_t saved_state() {
  std::uint32_t low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

/// Linux lets a process use AMX only once it has asked.
[[maybe_unused]] bool request_tiles() {
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

std::vector<InstructionSet> vector_sets() {
  const Leaf extended = identify(7, 0);
  // FMA, OSXSAVE, AVX and F16C; AVX2; the XMM and YMM state.
  if (!has_bits<12, 27, 28, 29>(identify(1, 0).ecx) || !has_bits<5>(extended.ebx) ||
      !has_bits<1, 2>(saved_state())) {
    return {};
  }
  std::vector<InstructionSet> sets;
  if constexpr (is_built(",avx512,")) {
    // AVX-512 F, DQ, BW and VL; VNNI; the mask and ZMM state.
    if (has_bits<16, 17, 30, 31>(extended.ebx) && has_bits<11>(extended.ecx) &&
        has_bits<5, 6, 7>(saved_state())) {
      // AMX-BF16 and AMX-TILE; the tile state.
      if (has_bits<22, 24>(extended.edx) && has_bits<17, 18>(saved_state()) && request_tiles()) {
        sets.push_back({"amx", amx::kernels});
      }
      sets.push_back({"avx512", avx512::kernels});
    }
  }
  if constexpr (is_built(",avx_vnni,")) {
    if (has_bits<4>(identify(7, 1).eax)) {
      sets.push_back({"avx-vnni", avx_vnni::kernels});
    }
  }
  if constexpr (is_built(",avx2,")) {
    sets.push_back({"avx2", avx2::kernels});
  }
  return sets;
}

#elif defined(__aarch64__)

std::vector<InstructionSet> vector_sets() {
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name.
  const bool dotprod = has_bits<20>(getauxval(AT_HWCAP));
  const bool i8mm = has_bits<13>(getauxval(AT_HWCAP2));
  std::vector<InstructionSet> sets;
  if (dotprod && i8mm) {
    sets.push_back({"neon-i8mm", neon_i8mm::kernels});
  }
  if (dotprod) {
    sets.push_back({"neon-dotprod", neon_dotprod::kernels});
  }
  sets.push_back({"neon", neon::kernels});
  return sets;
}

#else

std::vector<InstructionSet> vector_sets() {
  return {};
}

#endif

}  // namespace

std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets = vector_sets();
  sets.push_back({"portable", portable::kernels});
  return sets;
}

}  // namespace kamerton::cpu
