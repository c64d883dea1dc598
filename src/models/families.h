#pragma once

#include "models/model_reader.h"
#include "program/program.h"

/// One function per family. model.cpp maps `general.architecture` to them.
namespace kamerton {

Program build_llama(ModelReader& reader);
Program build_qwen2(ModelReader& reader);
Program build_qwen3(ModelReader& reader);

}  // namespace kamerton
