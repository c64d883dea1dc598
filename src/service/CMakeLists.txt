kamerton_library(service
  SOURCES adapter_scales.cpp adapters.cpp
          batcher.cpp cache_key.cpp embedder.cpp generation.cpp loaded_model.cpp matcher_pool.cpp
          model_defaults.cpp opened_model.cpp pair_encoder.cpp prefill_plan.cpp preparer.cpp
          prompts.cpp service.cpp speech_service.cpp stop_matcher.cpp token_scorer.cpp
          tool_use.cpp footprint.cpp
          media/loaded_projector.cpp media/media_encoder.cpp media/media_reader.cpp
          speculation/block_drafter.cpp speculation/context_drafter.cpp speculation/controller.cpp
          speculation/draft_files.cpp speculation/model_drafters.cpp speculation/speculator.cpp
          speculation/verification.cpp
          voice/requests.cpp voice/speaker.cpp voice/spoken_reply.cpp
  PUBLIC kamerton::audio kamerton::chat kamerton::engine kamerton::grammar kamerton::media
         kamerton::prompt_cache
         kamerton::speech kamerton::tools kamerton::transcripts kamerton::voice
  PRIVATE kamerton::convert kamerton::reference PkgConfig::XXHASH)
