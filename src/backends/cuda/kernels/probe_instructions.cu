// Times single instructions, to find those that a card throttles.
//
// One block runs independent chains of an instruction on inputs that the compiler cannot know, and
// counts the multiprocessor's own cycles, so neither the clock rate nor launching plays a part.

#include <algorithm>
#include <utility>

#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/probe.h"

namespace kamerton::cuda {
namespace {

constexpr int threads = 512;
constexpr int chains = 8;
constexpr int rounds = 64;
constexpr int tries = 3;

struct Sample {
  long long cycles;
  uint32_t digest;
};

struct Chain {
  int integers[4];
  float floats[4];
};

struct MultiplyAdd {
  __device__ static void advance(Chain& chain, uint32_t x) {
    asm volatile("mad.lo.s32 %0, %0, %1, %1;" : "+r"(chain.integers[0]) : "r"(x));
  }
};

/// A probe advances a chain by one instruction. `healthy_cost` is that instruction's time on the
/// slowest healthy card, in integer multiply-adds.
template <Instruction>
struct Probe;

template <>
struct Probe<Instruction::fma> {
  static constexpr double healthy_cost = 1;
  __device__ static void advance(Chain& chain, uint32_t x) {
    asm volatile("fma.rn.f32 %0, %0, %1, %1;" : "+f"(chain.floats[0]) : "f"(__uint_as_float(x)));
  }
};

template <>
struct Probe<Instruction::multiply_then_add> {
  static constexpr double healthy_cost = 2;
  __device__ static void advance(Chain& chain, uint32_t x) {
    chain.floats[0] = __fadd_rn(__fmul_rn(chain.floats[0], __uint_as_float(x)), __uint_as_float(x));
  }
};

template <>
struct Probe<Instruction::dp4a> {
  static constexpr double healthy_cost = 1;
  __device__ static void advance(Chain& chain, uint32_t x) {
    chain.integers[0] = dot_bytes<true>(chain.integers[0], x, chain.integers[0]);
  }
};

template <>
struct Probe<Instruction::dp2a> {
  static constexpr double healthy_cost = 1;
  __device__ static void advance(Chain& chain, uint32_t x) {
    chain.integers[0] = __dp2a_lo(chain.integers[0], static_cast<int>(x), chain.integers[0]);
  }
};

template <>
struct Probe<Instruction::half2> {
  static constexpr double healthy_cost = 1;
  __device__ static void advance(Chain& chain, uint32_t x) {
    asm volatile("fma.rn.f16x2 %0, %0, %1, %1;" : "+r"(chain.integers[0]) : "r"(x));
  }
};

/// 4,096 products at 16 times the rate of multiply-add, which makes 32 for a warp.
template <>
struct Probe<Instruction::int8_mma> {
  static constexpr double healthy_cost = 8;
  __device__ static void advance(Chain& chain, uint32_t x) {
    multiply_bytes<true>(chain.integers, {x, x, x, x}, x, x);
  }
};

/// 2,048 products at 4 times that rate, as on a GeForce 20 summing in floats.
template <>
struct Probe<Instruction::f16_mma> {
  static constexpr double healthy_cost = 16;
  __device__ static void advance(Chain& chain, uint32_t x) {
    multiply_halves(chain.floats, {x, x, x, x}, x, x);
  }
};

template <typename Kind>
__global__ void __launch_bounds__(threads) time_chains(Sample* sample) {
  const uint32_t input = sample->digest + threadIdx.x;
  Chain all[chains];
#pragma unroll
  for (int i = 0; i < chains; ++i) {
    all[i] = {{static_cast<int>(input) + i}, {__uint_as_float(input + i)}};
  }
  // No warp may begin before the first one has read the clock, nor keep it waiting for its input.
  __syncthreads_count(input == 1);
  const long long start = clock64();
  __syncthreads();
#pragma unroll 8
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (Chain& chain : all) {
      Kind::advance(chain, input);
    }
  }
  uint32_t digest = 0;
#pragma unroll
  for (int i = 0; i < chains * 4; ++i) {
    digest ^= all[i / 4].integers[i % 4] ^ __float_as_uint(all[i / 4].floats[i % 4]);
  }
  // The barrier takes the results, so the clock stops only once they exist.
  digest = __syncthreads_count(digest == 1);
  if (threadIdx.x == 0) {
    *sample = {clock64() - start, digest};
  }
}

template <std::size_t... Indices>
Slowdowns measure(std::index_sequence<Indices...> /*indices*/) {
  constexpr std::array kernels{time_chains<Probe<Instruction{Indices}>>...,
                               time_chains<MultiplyAdd>};
  std::array<std::array<Sample, tries>, kernels.size()> samples{};
  const DeviceBuffer buffer = allocate_device(sizeof(samples));
  Stream stream;
  stream.copy(buffer.get(), samples.data(), sizeof(samples));
  auto* next = reinterpret_cast<Sample*>(buffer.get());
  for (const auto kernel : kernels) {
    for (int attempt = 0; attempt < tries; ++attempt) {
      stream.launch(kernel, {dim3(1), threads}, next++);
    }
  }
  stream.copy(samples.data(), buffer.get(), sizeof(samples));
  stream.synchronize();

  // The first try fetches the code, and another program may interrupt any.
  const auto cycles = [&](std::size_t index) {
    return static_cast<double>(std::ranges::min(samples[index], {}, &Sample::cycles).cycles);
  };
  const double unit = cycles(sizeof...(Indices));
  return {{(cycles(Indices) / unit / Probe<Instruction{Indices}>::healthy_cost)...}};
}

}  // namespace

Slowdowns probe_instructions() {
  return measure(std::make_index_sequence<instruction_names.size()>());
}

}  // namespace kamerton::cuda
