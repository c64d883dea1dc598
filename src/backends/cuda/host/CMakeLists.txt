# The CPU's share of a card's experts. It needs no CUDA, so it is tested without a card.
kamerton_library(cuda_host
  SOURCES expert_runner.cpp expert_server.cpp tile_kernels.cpp
  PUBLIC kamerton::cpu_system)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  # As for the CPU's own kernels, it is optimised in every build type. A multiply and an add must
  # stay apart unless the card fuses them too.
  add_library(kamerton_cpu_avx2_tiles OBJECT tile_product.cpp)
  target_link_libraries(kamerton_cpu_avx2_tiles PRIVATE kamerton::backend)
  target_compile_definitions(kamerton_cpu_avx2_tiles PRIVATE KAMERTON_ISA=avx2_tiles)
  target_compile_options(kamerton_cpu_avx2_tiles PRIVATE
    -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -mavx2 -mfma -mf16c)
  target_sources(kamerton_cuda_host PRIVATE $<TARGET_OBJECTS:kamerton_cpu_avx2_tiles>)
endif()
