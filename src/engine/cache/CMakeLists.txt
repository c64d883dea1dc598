find_package(OpenSSL REQUIRED COMPONENTS Crypto)

kamerton_library(prompt_cache
  SOURCES buffer_pool.cpp disk_tier.cpp entry_file.cpp prefix_tree.cpp prompt_cache.cpp sealing.cpp
          tiers.cpp transfer.cpp
  PUBLIC kamerton::engine
  PRIVATE OpenSSL::Crypto)
