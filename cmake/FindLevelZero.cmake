# What the Level Zero launcher needs to be built: LevelZero::Headers, and LevelZero::Validator, the
# library behind spirv-val. The loader and the compiler are opened at run time.

find_path(LevelZero_INCLUDE_DIR level_zero/ze_api.h)
find_path(LevelZero_VALIDATOR_INCLUDE_DIR spirv-tools/libspirv.hpp)
find_library(LevelZero_VALIDATOR SPIRV-Tools)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LevelZero
  REQUIRED_VARS LevelZero_INCLUDE_DIR LevelZero_VALIDATOR_INCLUDE_DIR LevelZero_VALIDATOR)

if(LevelZero_FOUND AND NOT TARGET LevelZero::Headers)
  add_library(LevelZero::Headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(LevelZero::Headers INTERFACE "${LevelZero_INCLUDE_DIR}")
  add_library(LevelZero::Validator INTERFACE IMPORTED GLOBAL)
  target_include_directories(LevelZero::Validator INTERFACE "${LevelZero_VALIDATOR_INCLUDE_DIR}")
  target_link_libraries(LevelZero::Validator INTERFACE "${LevelZero_VALIDATOR}")
endif()
