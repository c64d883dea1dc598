kamerton_test(matvec_plan SOURCES matvec_plan_test.cpp LIBRARIES kamerton::base)

if(TARGET kamerton::cuda_host)
  kamerton_test(host_experts
    SOURCES host_experts_test.cpp tiles.cpp LIBRARIES kamerton::cuda_host kamerton_conformance)
endif()

if(TARGET kamerton::throttling)
  kamerton_test(throttling SOURCES throttling_test.cpp LIBRARIES kamerton::throttling)

  add_executable(ptx_driver ptx_driver.cpp)
  target_link_libraries(ptx_driver PRIVATE kamerton::throttling)
endif()
