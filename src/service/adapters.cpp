#include "service/adapters.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>

#include "base/half.h"
#include "base/log.h"
#include "base/storage.h"
#include "base/units.h"
#include "formats/diagnosis.h"
#include "hub/convert/adapter.h"
#include "models/model_reader.h"

namespace kamerton {
namespace {

/// One of a term's tensors, while it is being put in the model's order.
struct FloatMatrix {
  std::int64_t columns = 0;
  std::vector<float> values;

  [[nodiscard]] std::int64_t rows() const { return std::ssize(values) / columns; }
};

/// Fills a matrix with `value(row, column)`.
FloatMatrix tabulate(std::int64_t rows, std::int64_t columns, const auto& value) {
  FloatMatrix matrix{columns, std::vector<float>(rows * columns)};
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      matrix.values[row * columns + column] = value(row, column);
    }
  }
  return matrix;
}

/// The file's index for each of the model's, along a dimension.
auto source_index(const hub::Reorder& reorder, std::int64_t length) {
  return [order = reorder ? reorder(length) : hub::Order()](std::int64_t index) {
    return order.empty() ? index : order[index];
  };
}

template <typename Narrow>
bool survives_as(const FloatMatrix& matrix) {
  return std::ranges::all_of(
      matrix.values, [](float value) { return Narrow::from_float(value).to_float() == value; });
}

/// Tools often save 16-bit weights as F32, which would double what each token must read.
WeightFormat narrowest_exact_format(const FloatMatrix& down, const FloatMatrix& up) {
  if (survives_as<BFloat16>(down) && survives_as<BFloat16>(up)) {
    return WeightFormat::bf16;
  }
  return survives_as<Half>(down) && survives_as<Half>(up) ? WeightFormat::f16 : WeightFormat::f32;
}

Tensor store_as(WeightFormat format, const FloatMatrix& matrix, std::string name) {
  std::vector<std::byte> bytes(packed_bytes(format, std::ssize(matrix.values)));
  const auto fill = [&](const auto& narrow) {
    for (std::byte* next = bytes.data(); const float value : matrix.values) {
      const auto stored = narrow(value);
      std::memcpy(next, &stored, sizeof stored);
      next += sizeof stored;
    }
  };
  if (format == WeightFormat::f32) {
    fill([](float value) { return value; });
  } else if (format == WeightFormat::f16) {
    fill([](float value) { return Half::from_float(value); });
  } else {
    fill([](float value) { return BFloat16::from_float(value); });
  }
  const auto storage = Storage::adopt(std::move(bytes));
  return {std::move(name), format, {matrix.columns, matrix.rows()}, storage->bytes(), storage};
}

std::uint64_t digest_of(const LowRankTerm& term) {
  const std::string label = fmt::format("{} {} {} {}", term.up.name,
                                        format_info(term.up.format).name, term.rank(), term.factor);
  std::uint64_t digest = XXH3_64bits(label.data(), label.size());
  for (const Tensor* tensor : {&term.down, &term.up}) {
    digest = XXH3_64bits_withSeed(tensor->bytes.data(), tensor->bytes.size(), digest);
  }
  return digest;
}

}  // namespace

/// Knows the model's matrices by the names that adapters have for them.
class Adapters::Fitter {
 public:
  explicit Fitter(const Model& model) : family_(model.family) {
    const std::vector<Op>& ops = model.program.ops;
    for (std::size_t index = 0; index < ops.size(); ++index) {
      if (const auto* embed = std::get_if<EmbedOp>(&ops[index])) {
        targets_[embed->table.name] = {&embed->table, TensorUse::lookup, 0, embed->table.rows()};
      } else if (const auto* linear = std::get_if<LinearOp>(&ops[index])) {
        add_matrices(*linear);
        if (index + 1 < ops.size() && std::holds_alternative<AttentionOp>(ops[index + 1])) {
          add_merged_heads(linear->projections.front().weights,
                           std::get<AttentionOp>(ops[index + 1]).heads);
        }
      } else {
        const OpTraits traits = traits_of(ops[index]);
        for (const Tensor* tensor : traits.tensors) {
          unchangeable_[tensor->name] = describe_use(traits.tensor_use);
        }
      }
    }
    std::erase_if(targets_, [&](const auto& named) { return unchangeable_.contains(named.first); });
  }

  /// Shapes come first, since they say best that an adapter is another model's.
  void check(const std::string& source, std::span<const hub::SourceTerm> terms) const {
    for (const hub::SourceTerm& term : terms) {
      if (const auto target = targets_.find(term.matrix); target != targets_.end()) {
        check_shapes(source, term, target->second);
      }
    }
    for (const hub::SourceTerm& term : terms) {
      if (!targets_.contains(term.matrix)) {
        refuse_target(source, term);
      }
    }
  }

  /// For a term that has passed `check`.
  [[nodiscard]] std::pair<MatrixKey, LowRankTerm> fit(const std::string& source,
                                                      const hub::SourceTerm& term) const {
    const Target& target = targets_.at(term.matrix);
    const std::vector<float> down = term.down.to_floats();
    const std::vector<float> up = term.up.to_floats();
    const auto finite = [](float value) { return std::isfinite(value); };
    if (!(std::abs(term.factor) <= std::numeric_limits<float>::max()) ||
        !std::ranges::all_of(down, finite) || !std::ranges::all_of(up, finite)) {
      throw FileError("{}: the weights for {} are not finite; use another of its checkpoints",
                      source, quote(term.name));
    }
    const std::int64_t rank = term.up.columns();
    const std::int64_t inputs = target.inputs();
    const auto input_at = source_index(term.edits.columns, inputs);
    const auto output_at = source_index(term.edits.rows, target.outputs());
    const auto down_at = [&](std::int64_t component, std::int64_t input) {
      return down[term.down_by_token ? input * rank + component
                                     : component * inputs + input_at(input)];
    };
    const bool table = target.use == TensorUse::lookup;
    const FloatMatrix own_down =
        table ? tabulate(inputs, rank,
                         [&](auto token, auto component) { return down_at(component, token); })
              : tabulate(rank, inputs, down_at);
    const FloatMatrix own_up = tabulate(
        table ? target.outputs() : target.tensor->rows(), rank,
        [&](std::int64_t row, std::int64_t component) {
          row -= target.first_row;
          return row >= 0 && row < target.outputs() ? up[output_at(row) * rank + component] : 0.0F;
        });
    const WeightFormat format = narrowest_exact_format(own_down, own_up);
    LowRankTerm fitted{.factor = static_cast<float>(term.factor)};
    fitted.down = store_as(format, own_down, term.matrix + ".lora_a");
    fitted.up = store_as(format, own_up, term.matrix + ".lora_b");
    return {MatrixKey{target.tensor->bytes.data(), target.use}, std::move(fitted)};
  }

 private:
  /// The rows of a tensor that have one name.
  struct Target {
    const Tensor* tensor = nullptr;
    TensorUse use = TensorUse::product;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;

    [[nodiscard]] std::int64_t inputs() const {
      return use == TensorUse::lookup ? rows : tensor->columns();
    }
    [[nodiscard]] std::int64_t outputs() const {
      return use == TensorUse::lookup ? tensor->columns() : rows;
    }
  };

  static std::string_view describe_use(TensorUse use) {
    return use == TensorUse::heads      ? "a matrix inside latent attention"
           : use == TensorUse::unloaded ? "a table that stays in the model's file"
                                        : "a part of the routed experts";
  }

  void add_matrices(const LinearOp& linear) {
    for (const Projection& projection : linear.projections) {
      const Tensor& weights = projection.weights;
      const std::string name = weights.name == "token_embd.weight" ? "output.weight" : weights.name;
      const Target target{&weights, TensorUse::product, 0, weights.rows()};
      const Target& first = targets_.try_emplace(name, target).first->second;
      if (first.tensor->bytes.data() != weights.bytes.data()) {
        unchangeable_[name] = "a matrix that runs in several parts";
      }
    }
  }

  /// A model's file may merge the three matrices that its checkpoint keeps apart.
  void add_merged_heads(const Tensor& weights, const Heads& heads) {
    constexpr std::string_view ending = "qkv.weight";
    if (!weights.name.ends_with(ending)) {
      return;
    }
    const std::string stem = weights.name.substr(0, weights.name.size() - ending.size());
    const std::int64_t keys = std::int64_t{heads.kv} * heads.width;
    const std::int64_t queries = weights.rows() - 2 * keys;
    targets_[stem + "q.weight"] = {&weights, TensorUse::product, 0, queries};
    targets_[stem + "k.weight"] = {&weights, TensorUse::product, queries, keys};
    targets_[stem + "v.weight"] = {&weights, TensorUse::product, queries + keys, keys};
  }

  static void check_shapes(const std::string& source, const hub::SourceTerm& term,
                           const Target& target) {
    const Tensor& down = term.down;
    if (down.shape.size() > 2 || term.up.shape.size() > 2 ||
        (term.down_by_token ? down.columns() : down.rows()) != term.up.columns()) {
      throw_corrupt(source, "the tensors for {} are {} and {}, which have no rank in common",
                    quote(term.name), format_shape(down.shape), format_shape(term.up.shape));
    }
    const std::int64_t inputs = term.down_by_token ? down.rows() : down.columns();
    if (inputs != target.inputs() || term.up.rows() != target.outputs()) {
      throw ArgumentError(
          "the adapter {} is for another model: its {} is {} x {}, and the model's is {} x {}; use "
          "the model that it was trained on",
          source, quote(term.name), inputs, term.up.rows(), target.inputs(), target.outputs());
    }
  }

  [[noreturn]] void refuse_target(const std::string& source, const hub::SourceTerm& term) const {
    const auto refuse = [&](std::string_view what) {
      hub::refuse_adapter(fmt::format("{} changes {}, {}", source, quote(term.name), what));
    };
    if (const auto found = unchangeable_.find(term.matrix); found != unchangeable_.end()) {
      refuse(found->second);
    }
    // A checkpoint has these in other pieces than the model's file.
    const std::string names = term.name + " " + term.matrix;
    for (const auto& [sign, use] : {std::pair{".experts", TensorUse::experts},
                                    {"_exps", TensorUse::experts},
                                    {"ffn_gate_inp", TensorUse::routing},
                                    {"kv_b", TensorUse::heads},
                                    {"ngram_embedding", TensorUse::unloaded}}) {
      if (names.find(sign) != std::string::npos) {
        refuse(describe_use(use));
      }
    }
    throw ArgumentError(
        "the adapter {} changes {}, which is not one of this {} model's linear layers; use the "
        "model that it was trained on, or merge it into that",
        source, quote(term.name), family_);
  }

  std::string family_;
  std::map<std::string, Target> targets_;
  /// What each of the model's other tensors is, for the message that refuses it.
  std::map<std::string, std::string_view> unchangeable_;
};

Adapters::Adapters(std::span<const AdapterFile> files, const Model& model) {
  if (files.empty()) {
    return;
  }
  const Fitter fitter(model);
  for (const AdapterFile& file : files) {
    const std::string source = file.path.string();
    if (!std::isfinite(file.scale)) {
      throw ArgumentError("the scale of the adapter {} must be finite", source);
    }
    const std::vector<hub::SourceTerm> terms = hub::read_adapter(file.path, model);
    fitter.check(source, terms);
    AttachedAdapter adapter{file};
    std::uint64_t bytes = 0;
    for (const hub::SourceTerm& term : terms) {
      auto [key, fitted] = fitter.fit(source, term);
      fitted.adapter = static_cast<int>(adapters_.size());
      adapter.digest += digest_of(fitted);  // A sum, since the terms' order means nothing.
      bytes += fitted.down.bytes.size() + fitted.up.bytes.size();
      terms_[key].push_back(std::move(fitted));
    }
    log::info("adapter {} is {}: {} for {} matrices, at scale {}", adapters_.size(), source,
              format_bytes(bytes), terms.size(), file.scale);
    adapters_.push_back(std::move(adapter));
  }
}

void Adapters::attach_to(Model& model) const {
  const auto terms_of = [&](const Tensor& tensor, TensorUse use) {
    const auto found = terms_.find({tensor.bytes.data(), use});
    return found != terms_.end() ? found->second : std::vector<LowRankTerm>();
  };
  for (Op& op : model.program.ops) {
    if (auto* embed = std::get_if<EmbedOp>(&op)) {
      embed->terms = terms_of(embed->table, TensorUse::lookup);
    } else if (auto* linear = std::get_if<LinearOp>(&op)) {
      for (Projection& projection : linear->projections) {
        projection.terms = terms_of(projection.weights, TensorUse::product);
      }
    }
  }
  model.adapters = adapters_;
  if (!adapters_.empty()) {
    model.program.validate();
  }
}

Model with_adapters(Model model, std::span<const AdapterFile> files) {
  Adapters(files, model).attach_to(model);
  return model;
}

}  // namespace kamerton
