find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# Apart from the rest, so that what reads checkpoints need not link curl.
kamerton_library(convert
  SOURCES
    convert/adapter.cpp
    convert/checkpoint.cpp
    convert/convert.cpp
    convert/decoder_mapper.cpp
    convert/deepseek_families.cpp
    convert/dflash.cpp
    convert/encoder_families.cpp
    convert/file_type.cpp
    convert/gemma4_towers.cpp
    convert/gemma_families.cpp
    convert/hybrid_families.cpp
    convert/lfm2_audio.cpp
    convert/mamba_families.cpp
    convert/model_config.cpp
    convert/peft_adapter.cpp
    convert/projector.cpp
    convert/qwen_tower.cpp
    convert/sentence_piece_model.cpp
    convert/sentence_steps.cpp
    convert/siglip_towers.cpp
    convert/tensor_mapper.cpp
    convert/tokenizer_files.cpp
    convert/tokenizer_json.cpp
    convert/tower_mapper.cpp
    convert/transcode.cpp
    convert/transformer_families.cpp
    convert/whisper.cpp
    names.cpp
  PUBLIC kamerton::base
  PRIVATE kamerton::gguf kamerton::program kamerton::safetensors kamerton::tokenizer
          OpenSSL::Crypto PkgConfig::PCRE2)

kamerton_library(hub
  SOURCES
    checkpoint_folder.cpp
    conversion_cache.cpp
    download/cached_repository.cpp
    download/digest.cpp
    download/file_lock.cpp
    download/http.cpp
    download/partial_file.cpp
    download/remote_repository.cpp
    download/retries.cpp
    download/selection.cpp
    download/settings.cpp
    local_models.cpp
    model_summary.cpp
    ollama_store.cpp
    pull.cpp
  PUBLIC kamerton::base kamerton::convert
  PRIVATE kamerton::gguf kamerton::safetensors kamerton::tokenizer CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(download/http.cpp PROPERTIES
  COMPILE_DEFINITIONS "KAMERTON_VERSION=\"${PROJECT_VERSION}\"")
