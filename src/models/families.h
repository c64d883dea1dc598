#pragma once

#include "models/model_reader.h"
#include "program/program.h"

/// One function per family. model.cpp maps `general.architecture` to them.
namespace kamerton {

Program build_bert(ModelReader& reader);
Program build_deepseek2(ModelReader& reader);
Program build_gemma3(ModelReader& reader);
Program build_gemma4(ModelReader& reader);
Program build_gemma_embedding(ModelReader& reader);
Program build_glm4_moe(ModelReader& reader);
Program build_gpt_oss(ModelReader& reader);
Program build_granite(ModelReader& reader);
Program build_lfm2(ModelReader& reader);
Program build_lfm2_moe(ModelReader& reader);
Program build_lfm3(ModelReader& reader);
Program build_llama(ModelReader& reader);
Program build_mamba(ModelReader& reader);
Program build_mamba2(ModelReader& reader);
Program build_mistral3(ModelReader& reader);
Program build_modern_bert(ModelReader& reader);
Program build_nemotron_h(ModelReader& reader);
Program build_nomic_bert(ModelReader& reader);
Program build_phi3(ModelReader& reader);
Program build_qwen2(ModelReader& reader);
Program build_qwen3(ModelReader& reader);
Program build_qwen3_moe(ModelReader& reader);
Program build_qwen3_next(ModelReader& reader);
Program build_qwen3_vl(ModelReader& reader);
Program build_qwen3_vl_moe(ModelReader& reader);
Program build_qwen35(ModelReader& reader);
Program build_qwen35_moe(ModelReader& reader);
Program build_qwen4_exp(ModelReader& reader);

// For a family that has rerankers: sets the model's `reranker` and its pooling.
void read_bert_head(ModelReader& reader, Model& model);
void read_modern_bert_head(ModelReader& reader, Model& model);
void read_qwen3_head(ModelReader& reader, Model& model);

}  // namespace kamerton
