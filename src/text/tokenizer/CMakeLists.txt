find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

kamerton_library(tokenizer
  SOURCES added_tokens.cpp byte_level_bpe.cpp character_map.cpp end_markers.cpp merge_table.cpp
          nfc.cpp pre_tokenizer.cpp pre_tokenizer_rules.cpp sentence_piece.cpp space_stripper.cpp
          tokenizer.cpp unigram.cpp vocabulary.cpp word_piece.cpp
  PUBLIC kamerton::marked_text
  PRIVATE kamerton::gguf PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::XXHASH)
