kamerton_library(cpu_system
  SOURCES system/core_sets.cpp system/host_buffer.cpp system/power.cpp system/thread_plan.cpp
          system/thread_pool.cpp system/topology.cpp
  PUBLIC kamerton::backend)

kamerton_library(cpu
  SOURCES attention.cpp conformer.cpp device.cpp expert_slots.cpp experts.cpp index.cpp
          instruction_sets.cpp kv_cache.cpp latent_attention.cpp linear.cpp low_rank.cpp media.cpp mixers.cpp
          ngram.cpp offload_link.cpp offloaded_layers.cpp offloaded_linear.cpp outputs.cpp
          packed_weights.cpp rates.cpp rotations.cpp route.cpp rows.cpp stage.cpp state_slots.cpp
  PUBLIC kamerton::cpu_system)
kamerton_hot_sources(attention.cpp experts.cpp kv_cache.cpp packed_weights.cpp rotations.cpp)

option(KAMERTON_NATIVE "Leave out the x86 kernels that this machine's CPU cannot run" OFF)
if(KAMERTON_NATIVE AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
    OUTPUT_VARIABLE native_macros)
endif()

# kamerton_cpu_kernels(<namespace> <source> <compiler flags>...)
# Compiles kernels for one instruction set. They are optimised in every build type: a library
# function left out of line would be built with these flags, and the linker could give that copy to
# code that runs on any CPU. The cpu_kernel_symbols test checks that none is.
function(kamerton_cpu_kernels isa source)
  foreach(flag IN LISTS ARGN)
    # For a CPU that has what -mavx2 allows, the compiler defines __AVX2__.
    if(native_macros AND flag MATCHES "^-m(.+)")
      string(TOUPPER "__${CMAKE_MATCH_1}__" macro)
      if(NOT native_macros MATCHES "${macro}")
        return()
      endif()
    endif()
  endforeach()
  set(target kamerton_cpu_${isa})
  add_library(${target} OBJECT ${source})
  target_link_libraries(${target} PRIVATE kamerton::backend)
  target_compile_definitions(${target} PRIVATE KAMERTON_ISA=${isa})
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
  # Fully instrumented, each set would take over ten minutes to compile. They are all one source, so
  # one has its memory accesses checked, by calls, and the others are left alone.
  if(KAMERTON_SANITIZE MATCHES address AND isa MATCHES "^(avx2|neon)$")
    target_compile_options(${target} PRIVATE
      -O1 -g0 -fno-sanitize=undefined -fno-sanitize-address-use-after-scope
      $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  elseif(KAMERTON_SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -g0 -fno-sanitize=all)
  endif()
  target_sources(kamerton_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(TARGET kamerton_cpu APPEND PROPERTY KAMERTON_INSTRUCTION_SETS ${isa})
endfunction()

kamerton_cpu_kernels(portable kernels/kernels.cpp -DKAMERTON_ISA_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  kamerton_cpu_kernels(avx2 kernels/kernels.cpp ${avx2_flags} -DKAMERTON_WINOGRAD)
  kamerton_cpu_kernels(avx_vnni kernels/kernels.cpp ${avx2_flags} -mavxvnni)
  kamerton_cpu_kernels(avx512 kernels/kernels.cpp ${avx512_flags})
  kamerton_cpu_kernels(amx kernels/amx.cpp ${avx512_flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # GCC hoists a tile's loads before it allocates registers, and then spills them.
  set(neon_flags $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  kamerton_cpu_kernels(neon kernels/kernels.cpp ${neon_flags})
  kamerton_cpu_kernels(neon_dotprod kernels/kernels.cpp ${neon_flags} -march=armv8.2-a+dotprod)
  kamerton_cpu_kernels(neon_i8mm kernels/kernels.cpp ${neon_flags} -march=armv8.2-a+dotprod+i8mm)
endif()

get_target_property(instruction_sets kamerton_cpu KAMERTON_INSTRUCTION_SETS)
list(JOIN instruction_sets "," instruction_sets)
set_source_files_properties(instruction_sets.cpp PROPERTIES
  COMPILE_DEFINITIONS "KAMERTON_INSTRUCTION_SETS=\",${instruction_sets},\"")
