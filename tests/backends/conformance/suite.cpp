#include "backends/conformance/suite.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "backends/reference/device.h"
#include "base/arithmetic.h"

namespace kamerton::conformance {

bool Variant::sums_in_halves() const {
  static const std::set<std::string> in_halves{"cuda.f16_mma=off", "cuda.gemm=half2",
                                               "cuda.gemm=pedantic", "opencl.prompt_kernel=halves"};
  return std::ranges::any_of(device->choices(), [&](const Choice& choice) {
    return in_halves.contains(choice.name + "=" + picks.get(choice));
  });
}

bool Variant::leaves_to_cpu(const Program& program) const {
  return device->info().backend != "CPU" && std::ranges::any_of(program.ops, [&](const Op& op) {
           return traits_of(op).tensor_use == TensorUse::unloaded &&
                  device->why_unsupported(program, op);
         });
}

std::unique_ptr<Stage> Variant::compile(const Program& program, StageOptions options) const {
  return compile(program, program.all(), std::move(options));
}

std::unique_ptr<Stage> Variant::compile(const Program& program, OpRange ops,
                                        StageOptions options) const {
  program.validate();
  options.picks = picks;
  return device->compile(program, ops, options);
}

const Variant& reference_variant() {
  static const std::unique_ptr<Device> device = reference::make_device();
  static const Variant variant{device.get(), {}, device->info().name};
  return variant;
}

std::vector<Case> all_cases(Size size) {
  std::vector<Case> cases;
  add_row_cases(cases);
  add_select_cases(cases, size);
  add_linear_cases(cases, size);
  add_adapter_cases(cases, size);
  add_attention_cases(cases, size);
  add_latent_cases(cases, size);
  add_index_cases(cases, size);
  add_block_conv_cases(cases);
  add_conformer_cases(cases, size);
  add_norm_cases(cases, size);
  add_expert_cases(cases, size);
  add_recurrent_cases(cases, size);
  add_state_space_cases(cases, size);
  add_ngram_cases(cases, size);
  add_stream_cases(cases, size);
  add_encoder_cases(cases, size);
  add_media_cases(cases, size);
  add_model_cases(cases, size);
  add_decode_cases(cases, size);
  return cases;
}

StageOptions options_for_rows(int rows) {
  return {.limits = {.rows = rows,
                     .segments = 1,
                     .outputs = rows,
                     .context = rows,
                     .pages = divide_up(rows, page_tokens)}};
}

std::span<const Prediction> run_rows(Stage& stage, int rows, std::span<const OutputRequest> outputs,
                                     std::span<const Token> tokens) {
  std::vector<PageId> pages(divide_up(rows, page_tokens));
  std::iota(pages.begin(), pages.end(), 0);
  const Segment segment{.rows = rows, .pages = pages};
  return stage.run({tokens, {&segment, 1}, outputs});
}

std::vector<float> read_rows(Stage& stage, ActivationId activation, int rows, int width) {
  std::vector<float> values(static_cast<std::size_t>(rows) * width);
  stage.read(activation, values);
  return values;
}

}  // namespace kamerton::conformance
