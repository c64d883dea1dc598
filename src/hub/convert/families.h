#pragma once

#include "hub/convert/model_config.h"
#include "hub/convert/tensor_mapper.h"

/// One function per family, which sets its own keys and maps its tensors. checkpoint.cpp maps
/// `model_type` to them.
namespace kamerton::hub {

/// Runs the function for a GGUF architecture on no weights, to learn what it does with each name.
TensorMapper map_names(std::string_view architecture, const JsonView& settings);

void convert_llama(ModelConfig& config, TensorMapper& tensors);
void convert_mistral(ModelConfig& config, TensorMapper& tensors);
void convert_mixtral(ModelConfig& config, TensorMapper& tensors);
void convert_ministral3(ModelConfig& config, TensorMapper& tensors);
void convert_phi3(ModelConfig& config, TensorMapper& tensors);
void convert_gpt_oss(ModelConfig& config, TensorMapper& tensors);
void convert_glm4_moe(ModelConfig& config, TensorMapper& tensors);
void convert_deepseek_v2(ModelConfig& config, TensorMapper& tensors);
void convert_deepseek_v3(ModelConfig& config, TensorMapper& tensors);
void convert_mamba(ModelConfig& config, TensorMapper& tensors);
void convert_falcon_mamba(ModelConfig& config, TensorMapper& tensors);
void convert_mamba2(ModelConfig& config, TensorMapper& tensors);
void convert_nemotron_h(ModelConfig& config, TensorMapper& tensors);
void convert_granite_hybrid(ModelConfig& config, TensorMapper& tensors);
void convert_qwen2(ModelConfig& config, TensorMapper& tensors);
void convert_qwen3(ModelConfig& config, TensorMapper& tensors);
void convert_qwen3_moe(ModelConfig& config, TensorMapper& tensors);
void convert_qwen3_vl(ModelConfig& config, TensorMapper& tensors);
void convert_qwen3_vl_moe(ModelConfig& config, TensorMapper& tensors);
void convert_gemma3(ModelConfig& config, TensorMapper& tensors);
void convert_gemma4(ModelConfig& config, TensorMapper& tensors);
void convert_gemma4_assistant(ModelConfig& config, TensorMapper& tensors);
void convert_qwen3_next(ModelConfig& config, TensorMapper& tensors);
void convert_qwen35(ModelConfig& config, TensorMapper& tensors);
void convert_qwen35_moe(ModelConfig& config, TensorMapper& tensors);
void convert_qwen4_exp(ModelConfig& config, TensorMapper& tensors);
void convert_lfm2(ModelConfig& config, TensorMapper& tensors);
void convert_lfm2_moe(ModelConfig& config, TensorMapper& tensors);
void convert_lfm3(ModelConfig& config, TensorMapper& tensors);
void convert_dflash(ModelConfig& config, TensorMapper& tensors);
void convert_gemma_embedding(ModelConfig& config, TensorMapper& tensors);
void convert_bert(ModelConfig& config, TensorMapper& tensors);
void convert_roberta(ModelConfig& config, TensorMapper& tensors);
void convert_nomic_bert(ModelConfig& config, TensorMapper& tensors);
void convert_modern_bert(ModelConfig& config, TensorMapper& tensors);

}  // namespace kamerton::hub
