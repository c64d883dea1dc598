#pragma once

#include <cstdint>
#include <vector>

#include "hub/convert/tower_mapper.h"

/// One function per kind of vision tower. projector.cpp maps `model_type` to them.
namespace kamerton::hub {

void convert_gemma3_tower(TowerMapper& tower);
void convert_gemma4_tower(TowerMapper& tower);
void convert_gemma4_unified_tower(TowerMapper& tower);
void convert_idefics3_tower(TowerMapper& tower);
void convert_lfm2_tower(TowerMapper& tower);
void convert_qwen3_vl_tower(TowerMapper& tower);
void convert_qwen35_tower(TowerMapper& tower);

/// The layers of Qwen3-VL's tower that have a merger, given its `vision_config`.
std::vector<std::int64_t> deepstack_layers(const JsonView& vision);

}  // namespace kamerton::hub
