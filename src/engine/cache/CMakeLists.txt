kamerton_library(prompt_cache
  SOURCES disk_tier.cpp entry_file.cpp prefix_tree.cpp prompt_cache.cpp
  PUBLIC kamerton::engine
  PRIVATE PkgConfig::XXHASH)
