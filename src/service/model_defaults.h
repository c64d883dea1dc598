#pragma once

#include "engine/sampler.h"

namespace kamerton {

class Metadata;

/// The usual sampling settings, overridden by the model's `general.sampling.*` keys. Logs a warning
/// for a sampler that the model recommends and Kamerton lacks. Throws FileError for a bad value.
SamplingOptions sampling_defaults(const Metadata& metadata);

}  // namespace kamerton
