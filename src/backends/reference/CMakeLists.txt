kamerton_library(reference OWN_FLAGS
  SOURCES attention.cpp block_conv.cpp conformer.cpp device.cpp experts.cpp linear.cpp media.cpp
    numerics.cpp recurrent.cpp rows.cpp select.cpp stage.cpp
  PUBLIC kamerton::backend)
target_compile_options(kamerton_reference PRIVATE $<$<CONFIG:Release>:-O3>)
