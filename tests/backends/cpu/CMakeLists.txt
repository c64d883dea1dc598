add_library(kamerton_emulated_amx OBJECT emulated_amx.cpp)
target_link_libraries(kamerton_emulated_amx PRIVATE kamerton::backend)
target_compile_definitions(kamerton_emulated_amx
  PRIVATE KAMERTON_ISA=emulated_amx KAMERTON_ISA_PORTABLE)

kamerton_test(cpu
  SOURCES device_test.cpp thread_pool_test.cpp topology_test.cpp
  LIBRARIES kamerton::cpu kamerton_conformance kamerton_emulated_amx)

get_target_property(instruction_sets kamerton_cpu KAMERTON_INSTRUCTION_SETS)
list(REMOVE_ITEM instruction_sets portable neon)
if(TARGET kamerton_cpu_avx2_tiles)
  list(APPEND instruction_sets avx2_tiles)
endif()
foreach(isa IN LISTS instruction_sets)
  add_test(NAME cpu_kernel_symbols_${isa}
    COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" -DISA=${isa}
            "-DOBJECT=$<TARGET_OBJECTS:kamerton_cpu_${isa}>"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/CheckSymbols.cmake")
endforeach()
