kamerton_library(models
  SOURCES attention.cpp bert.cpp conformer.cpp decoder.cpp deepseek2.cpp dflash.cpp draft_head.cpp
    drafter_builder.cpp encoder.cpp gemma.cpp gemma4.cpp gemma4_assistant.cpp glm4_moe.cpp
    gpt_oss.cpp hadamard.cpp heads.cpp keys.cpp latent_attention.cpp lfm2.cpp llama.cpp mamba.cpp
    media_input.cpp model.cpp model_reader.cpp modern_bert.cpp phi3.cpp program_builder.cpp qwen.cpp
    qwen35.cpp qwen4.cpp reranker.cpp rope.cpp vision/gemma4.cpp vision/qwen3_vl.cpp
    vision/siglip.cpp vision/tower_builder.cpp whisper.cpp
  PUBLIC kamerton::program kamerton::gguf)
