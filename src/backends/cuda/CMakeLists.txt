find_package(CUDAToolkit 12.0 REQUIRED)

# Kernels differ between Turing, Ampere and Hopper. Ada runs Ampere's code, and later cards compile
# Hopper's PTX. `native` builds for this machine's cards alone, which is three times quicker.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 CACHE STRING "CUDA architectures")
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # Debian 12's CMake predates nvcc's C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--ftz=true>")
include_directories("${PROJECT_SOURCE_DIR}/src")

add_library(kamerton-cuda MODULE
  arena.cpp attention.cpp blas.cpp device.cpp experts.cpp linear.cpp module.cpp plan.cpp runtime.cpp
  mixers.cpp settings.cpp stage.cpp step_buffer.cpp tiling.cpp upload.cpp
  kernels/attention_prompt.cu kernels/attention_single.cu kernels/cache.cu kernels/matmul_int8.cu
  kernels/matrix.cu kernels/matvec.cu kernels/matvec_float.cu kernels/operand.cu kernels/probe.cu
  kernels/delta_chunks.cu kernels/delta_single.cu kernels/mixers.cu
  kernels/experts.cu kernels/route.cu kernels/select.cu kernels/step.cu)
target_link_libraries(kamerton-cuda PRIVATE kamerton::backend CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_options(kamerton-cuda PRIVATE -Wl,--no-undefined)
set_target_properties(kamerton-cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${KAMERTON_MODULE_DIRECTORY}"
  # cuBLAS is opened by name, and the toolkit's folder is often not on the loader's path.
  BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR}"
  INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")

set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(architectures STREQUAL "native")
  set(architectures "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
endif()
if(architectures MATCHES "(^|;)(90|all)")
  add_library(kamerton_cuda_hopper OBJECT
    kernels/attention_wgmma.cu kernels/matmul_wgmma.cu kernels/probe_wgmma.cu)
  set_target_properties(kamerton_cuda_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(kamerton_cuda_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(kamerton-cuda PRIVATE kamerton_cuda_hopper)
else()
  target_sources(kamerton-cuda PRIVATE without_hopper.cpp)
endif()
