#pragma once

#include "models/model_reader.h"
#include "program/program.h"

/// One function per family. model.cpp maps `general.architecture` to them.
namespace kamerton {

Program build_bert(ModelReader& reader);
Program build_gemma3(ModelReader& reader);
Program build_lfm2(ModelReader& reader);
Program build_lfm2_moe(ModelReader& reader);
Program build_llama(ModelReader& reader);
Program build_qwen2(ModelReader& reader);
Program build_qwen3(ModelReader& reader);
Program build_qwen3_moe(ModelReader& reader);
Program build_qwen35(ModelReader& reader);
Program build_qwen35_moe(ModelReader& reader);

}  // namespace kamerton
