#pragma once

#include "models/model_reader.h"

namespace kamerton {

/// NeMo's FastConformer and LFM2-Audio's adapter, from an `mmproj` file's "clip.audio" keys. It
/// yields a row for each row of its three inputs: a SubsampleOp's input, and the sinusoids of the
/// row's position and of its negative.
Program build_conformer(ModelReader& reader);

}  // namespace kamerton
