#include "hub/convert/adapter.h"

#include <algorithm>
#include <array>
#include <map>
#include <system_error>

#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"

namespace kamerton::hub {
namespace {

std::vector<SourceTerm> read_gguf_adapter(const std::filesystem::path& path, const Model& model) {
  const GgufFile file = GgufFile::open(path);
  const Metadata& metadata = file.metadata();
  const std::string& source = metadata.source();
  if (metadata.get<std::string_view>("general.type", "") != "adapter") {
    throw FileError("{} is no adapter; give what convert_lora_to_gguf.py wrote, or a PEFT folder",
                    source);
  }
  if (const auto type = metadata.get<std::string_view>("adapter.type"); type != "lora") {
    refuse_adapter(fmt::format("{}: adapter.type is {}", source, quote(type)));
  }
  if (metadata.contains("adapter.alora.invocation_tokens")) {
    refuse_adapter(fmt::format("{} is an activated LoRA (aLoRA)", source));
  }
  if (const auto family = metadata.get<std::string_view>("general.architecture");
      family != model.family) {
    throw ArgumentError(
        "the adapter {} is for the family {}, and the model is {}; use the model that it was "
        "trained on",
        source, quote(family), model.family);
  }
  const auto alpha = metadata.get<double>("adapter.lora.alpha", 0);
  constexpr std::array endings{TermEndings{".lora_a", ".lora_b"}};
  std::vector<SourceTerm> terms = pair_tensors(source, file.tensors(), endings);
  for (SourceTerm& term : terms) {
    term.matrix = term.name;
    term.down_by_token = term.matrix == "token_embd.weight";
    term.factor = alpha != 0 ? alpha / static_cast<double>(term.up.columns()) : 1;
  }
  return terms;
}

}  // namespace

void refuse_adapter(std::string_view finding) {
  throw UnsupportedError(
      "{}, which Kamerton cannot apply; merge the adapter into its model (merge_and_unload in "
      "peft), and convert that",
      finding);
}

std::vector<SourceTerm> pair_tensors(std::string_view source, std::span<const Tensor> tensors,
                                     std::span<const TermEndings> endings) {
  std::map<std::string, SourceTerm> by_name;
  for (const Tensor& tensor : tensors) {
    const auto found = std::ranges::find_if(endings, [&](const TermEndings& pair) {
      return tensor.name.ends_with(pair.down) || tensor.name.ends_with(pair.up);
    });
    if (found == endings.end()) {
      refuse_adapter(fmt::format("{} holds {}, a tensor that is no part of a low-rank pair", source,
                                 quote(tensor.name)));
    }
    const bool down = tensor.name.ends_with(found->down);
    const std::string name =
        tensor.name.substr(0, tensor.name.size() - (down ? found->down : found->up).size());
    SourceTerm& term = by_name[name];
    term.name = name;
    Tensor& own = down ? term.down : term.up;
    if (!own.shape.empty() || tensor.elements() == 0) {
      throw_corrupt(source, "tensor {} is empty, or repeats another", quote(tensor.name));
    }
    own = tensor;
  }
  std::vector<SourceTerm> terms;
  for (auto& [name, term] : by_name) {
    if (term.down.shape.empty() || term.up.shape.empty()) {
      throw_corrupt(source, "it has only one of the two tensors for {}", quote(name));
    }
    terms.push_back(std::move(term));
  }
  if (terms.empty()) {
    throw FileError("{} holds no LoRA weights; save the adapter again", source);
  }
  return terms;
}

std::vector<SourceTerm> read_adapter(const std::filesystem::path& path, const Model& model) {
  if (std::ranges::any_of(model.program.ops,
                          [](const Op& op) { return std::holds_alternative<HadamardOp>(op); })) {
    throw UnsupportedError(
        "the adapter {} cannot join a model whose matrices are rotated, as prism.hadamard says of "
        "this one's; use a file of the model that has no such keys",
        path.string());
  }
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    return read_peft_adapter(path, model);
  }
  if (path.filename() == peft_config_name || path.filename() == peft_weights_name) {
    return read_peft_adapter(path.has_parent_path() ? path.parent_path() : ".", model);
  }
  return read_gguf_adapter(path, model);
}

}  // namespace kamerton::hub
