#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/backend.h"
#include "base/error.h"

/// The cases that hold every device to the reference. They know nothing of the test framework.
namespace kamerton::conformance {

/// A device with some picks: what a case is run on.
struct Variant {
  const Device* device = nullptr;
  Picks picks;
  std::string label;

  /// Whether some of its products keep partial sums in 16-bit floats.
  [[nodiscard]] bool sums_in_halves() const;

  /// Whether it declines a table that stays in its file, as a GPU's back end may.
  [[nodiscard]] bool leaves_to_cpu(const Program& program) const;

  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, StageOptions options) const;
  [[nodiscard]] std::unique_ptr<Stage> compile(const Program& program, OpRange ops,
                                               StageOptions options) const;
};

const Variant& reference_variant();

/// A variant's answer is wrong. The message is one short line.
class Mismatch : public Error {
  using Error::Error;
};

/// Holds a variant to answers that are already computed. Throws Mismatch.
using Check = std::function<void(const Variant&)>;

struct Case {
  std::string group;
  std::string name;
  /// Makes the data and asks the reference, once for all variants.
  std::function<Check()> prepare;
};

/// A case that constructs a `Trial` from `specification`, and calls its `check`.
template <typename Trial, typename Specification>
Case make_case(std::string group, std::string name, const Specification& specification) {
  return {std::move(group), std::move(name), [specification]() -> Check {
            return std::bind_front(&Trial::check, std::make_shared<const Trial>(specification));
          }};
}

/// `small` keeps every kind of case but drops the large shapes, for emulators and sanitizers.
enum class Size { small, full };

void add_linear_cases(std::vector<Case>& cases, Size size);
void add_adapter_cases(std::vector<Case>& cases, Size size);
void add_attention_cases(std::vector<Case>& cases, Size size);
void add_latent_cases(std::vector<Case>& cases, Size size);
void add_index_cases(std::vector<Case>& cases, Size size);
void add_block_conv_cases(std::vector<Case>& cases);
void add_conformer_cases(std::vector<Case>& cases, Size size);
void add_norm_cases(std::vector<Case>& cases, Size size);
void add_expert_cases(std::vector<Case>& cases, Size size);
void add_recurrent_cases(std::vector<Case>& cases, Size size);
void add_state_space_cases(std::vector<Case>& cases, Size size);
void add_ngram_cases(std::vector<Case>& cases, Size size);
void add_stream_cases(std::vector<Case>& cases, Size size);
void add_row_cases(std::vector<Case>& cases);
void add_select_cases(std::vector<Case>& cases, Size size);
void add_encoder_cases(std::vector<Case>& cases, Size size);
void add_media_cases(std::vector<Case>& cases, Size size);
void add_model_cases(std::vector<Case>& cases, Size size);
void add_decode_cases(std::vector<Case>& cases, Size size);

/// Three layers with F32 weights, which between them have both convolving mixers, attention and
/// experts.
Program make_hybrid_model(int width);

std::vector<Case> all_cases(Size size);

/// Limits for one segment of up to `rows` rows, all of which may be outputs.
StageOptions options_for_rows(int rows);

/// Runs one segment of `rows` rows on a stage that has no cache.
std::span<const Prediction> run_rows(Stage& stage, int rows,
                                     std::span<const OutputRequest> outputs = {},
                                     std::span<const Token> tokens = {});

std::vector<float> read_rows(Stage& stage, ActivationId activation, int rows, int width);

}  // namespace kamerton::conformance
