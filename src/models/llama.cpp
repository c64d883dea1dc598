#include "base/error.h"
#include "models/decoder.h"
#include "models/families.h"

namespace kamerton {

/// Llama 2 and 3, Mistral and SmolLM2. Converters reorder the query and key rows of this family so
/// that RoPE pairs neighbours.
Program build_llama(ModelReader& reader) {
  const std::string experts = reader.key("expert_count");
  if (const auto count = reader.metadata().get<std::int64_t>(experts, 0); count > 0) {
    throw UnsupportedError(
        "{}: {} is {}, but Kamerton runs only dense models of this family; use another model",
        reader.metadata().source(), experts, count);
  }
  return Decoder(reader, {.rope_pairing = RopePairing::adjacent}).build_dense();
}

}  // namespace kamerton
