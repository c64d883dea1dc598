# cmake/KamertonCuda.cmake has chosen the compiler and the architectures.
find_package(CUDAToolkit REQUIRED QUIET)
enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # Debian 12's CMake predates nvcc's C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--ftz=true>")
include_directories("${PROJECT_SOURCE_DIR}/src")

set(kernels
  adapter attention_prompt attention_single batch block_conv bridge cache conformer delta_chunks
  delta_single expert_cache experts index latent_attention latent_heads matmul_half2 matmul_int8
  matmul_int8_large matrix matvec matvec_float matvec_rows media mixers operand probe route rows
  select selective_scan slots)
list(TRANSFORM kernels REPLACE "(.+)" "kernels/\\1.cu")

# The same kernels as text, for throttled cards: see throttling/ptx.h.
add_library(kamerton_cuda_ptx OBJECT ${kernels})
set_target_properties(kamerton_cuda_ptx PROPERTIES
  CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 75-virtual)
target_compile_definitions(kamerton_cuda_ptx PRIVATE KAMERTON_MAY_LOSE_FMA)
add_custom_command(OUTPUT kernels.ptx
  COMMAND "${CMAKE_COMMAND}" -E cat $<TARGET_OBJECTS:kamerton_cuda_ptx> > kernels.ptx
  DEPENDS kamerton_cuda_ptx $<TARGET_OBJECTS:kamerton_cuda_ptx>
  COMMAND_EXPAND_LISTS)
# ccache leaves alone any file that includes binary data.
set_source_files_properties(throttling/embedded_ptx.cpp PROPERTIES
  OBJECT_DEPENDS "${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx"
  COMPILE_OPTIONS "-Wa,-I${CMAKE_CURRENT_BINARY_DIR}")
kamerton_library(throttling
  SOURCES throttling/embedded_ptx.cpp throttling/instructions.cpp throttling/ptx_index.cpp
          throttling/ptx_rewriter.cpp
  PUBLIC kamerton::base)

add_subdirectory(host)

add_library(kamerton-cuda MODULE
  arena.cpp attention.cpp batch_buffer.cpp blas.cpp cache_memory.cpp conformer.cpp courier.cpp
  device.cpp diagnosis.cpp energy.cpp expert_cache.cpp experts.cpp index.cpp latent_attention.cpp
  linear.cpp media.cpp mixers.cpp module.cpp passes.cpp pinned_region.cpp plan.cpp prefetcher.cpp
  restricted_kernels.cpp results.cpp rows.cpp runtime.cpp settings.cpp stage.cpp streamer.cpp
  support.cpp terms.cpp tiling.cpp upload.cpp
  kernels/probe_instructions.cu ${kernels})
target_link_libraries(kamerton-cuda PRIVATE
  kamerton::cuda_host kamerton::throttling CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_options(kamerton-cuda PRIVATE -Wl,--no-undefined)
set_target_properties(kamerton-cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}"
  # cuBLAS is opened by name, and the toolkit's folder is often not on the loader's path.
  BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR}"
  INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")

set(hopper OFF)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90(-real|a|a-real)?(;|$)")
  # Earlier assemblers can take many minutes over long runs of wgmma.
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)
    message(STATUS "Not building Hopper's fastest kernels for prompts: install CUDA 12.8 or later")
  else()
    set(hopper ON)
  endif()
endif()
if(hopper)
  add_library(kamerton_cuda_hopper OBJECT
    kernels/attention_wgmma.cu kernels/latent_wgmma.cu kernels/matmul_wgmma.cu kernels/probe_wgmma.cu)
  set_target_properties(kamerton_cuda_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(kamerton_cuda_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(kamerton-cuda PRIVATE kamerton_cuda_hopper)
else()
  target_sources(kamerton-cuda PRIVATE without_hopper.cpp)
endif()
