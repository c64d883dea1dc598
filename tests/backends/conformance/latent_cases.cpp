// LatentAttention and its cache.

#include <cmath>

#include "backends/conformance/compare.h"
#include "backends/conformance/heads.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;

enum : ActivationId { queries_id, output_id, latents_id };

struct LatentShape {
  int heads = 0;
  int rank = 0;
  int rope_width = 0;
  int plain_width = 0;
  int value_width = 0;
  WeightFormat key_up = f16;
  WeightFormat value_up = f16;
  WeightFormat cache = f16;
  RopePairing pairing = RopePairing::adjacent;
  bool scaled = false;  ///< Its RoPE has a magnitude, and its queries grow.
  /// Batches of more than `max_decode_rows` rows go to another op, which only stores.
  bool stores = false;
  Traffic traffic;
};

/// One LatentAttention op over several steps. Checks the cache, then each step's output.
class LatentTrial {
 public:
  explicit LatentTrial(const LatentShape& shape)
      : op_(make_op(shape)),
        schedule_(random_, shape.traffic.histories, shape.traffic.steps),
        options_{schedule_.limits(), {shape.cache, shape.cache}},
        program_(make_program(shape.stores)),
        pages_(program_, options_.cache, schedule_) {
    options_.limits.drafts = true;
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      make_sequence(sequence);
    }
    for (int step = 0; step < schedule_.steps(); ++step) {
      make_inputs(step);
    }
    // Each product with a matrix may add the noise of a Linear case, and the cache that of an
    // Attention case. An error in a score is the same relative error in its probability.
    const bool quantized =
        format_info(shape.key_up).quantized || format_info(shape.value_up).quantized;
    const float product_noise = (quantized ? 4.0F : 2.0F) * eight_bit_noise;
    const float noise = (score_spread + 1) * std::hypot(product_noise, query_noise(options_.cache) +
                                                                           angle_noise(schedule_));
    const Results results = play(reference_variant());
    for (const std::vector<float>& output : results.outputs) {
      outputs_.push_back({op_.heads() * op_.value_width(), output,
                          relative_noise(output, op_.value_width(), noise)});
    }
    cache_ = {entry_width(), results.cache,
              relative_noise(results.cache, entry_width(), 0x1p-10F + angle_noise(schedule_))};
  }

  void check(const Variant& variant) const {
    // As with a Linear op, a device may refuse rows that no common model has.
    const bool ragged = op_.rank() % 32 != 0 || op_.plain_width() % 32 != 0;
    if (ragged && variant.device->why_unsupported(program_, op_)) {
      return;
    }
    const Results results = play(variant);
    expect_close("cached latents", results.cache, cache_);
    for (int step = 0; step < schedule_.steps(); ++step) {
      expect_close(schedule_.describe(step), results.outputs[step], outputs_[step]);
    }
  }

 private:
  struct Results {
    std::vector<std::vector<float>> outputs;  ///< Empty for a step that only stores.
    std::vector<float> cache;
  };

  /// A token's entry, as the cache should hold it but for the norm's factor.
  struct Entry {
    Head latent;
    Head key;
  };

  [[nodiscard]] int entry_width() const { return op_.rank() + op_.rope_width(); }

  LatentAttentionOp make_op(const LatentShape& shape) {
    return {.queries = queries_id,
            .latents = latents_id,
            .norm = random_.norm(shape.rank),
            .rope = make_rope(shape.pairing, shape.rope_width / 2, shape.scaled ? 1.2F : 1),
            .key_up = random_.stack(shape.key_up, shape.heads, shape.rank, shape.plain_width),
            .value_up = random_.stack(shape.value_up, shape.heads, shape.value_width, shape.rank),
            .scale = score_spread / std::sqrt(static_cast<float>(shape.rank + shape.rope_width)),
            .growth = {.rate = shape.scaled ? 0.1F : 0, .period = 63},
            .shared_cache = shape.stores ? std::optional(0) : std::nullopt,
            .output = output_id};
  }

  [[nodiscard]] Program make_program(bool stores) const {
    Program program{{{"queries", op_.heads() * (op_.plain_width() + op_.rope_width())},
                     {"output", op_.heads() * op_.value_width()},
                     {"latents", entry_width()}},
                    {op_}};
    if (stores) {
      program.ops.emplace_back(LatentAttentionOp{.latents = latents_id,
                                                 .norm = op_.norm,
                                                 .rope = op_.rope,
                                                 .shared_cache = op_.shared_cache,
                                                 .stores_only = true});
    }
    return program;
  }

  void make_sequence(int sequence) {
    std::vector<Entry>& entries = entries_.emplace_back();
    for (int position = 0; position < schedule_.length(sequence); ++position) {
      entries.push_back({head_clear_of_ties(random_, options_.cache.keys, op_.rank()),
                         head_clear_of_ties(random_, options_.cache.keys, op_.rope_width())});
      Head whole = entries.back().latent;
      append(whole, entries.back().key);
      pages_.put(PagedHeads::key, sequence, position, 0, whole);
    }
  }

  /// The rotated part of a query that gives much of its weight to one position, however deep the
  /// cache is.
  Head aimed_query(int sequence, int position) {
    const int target = slippery_position(random_, 0, position, schedule_.length(sequence));
    const float score = std::log(static_cast<float>(position + 1)) + 1;
    const float pull = score / (op_.scale * static_cast<float>(op_.rope_width()));
    Head query = random_.values(op_.rope_width(), 0.85F);
    for (std::size_t i = 0; i < query.size(); ++i) {
      query[i] += pull * entries_[sequence][target].key[i];
    }
    return query;
  }

  void make_inputs(int step) {
    std::vector<float>& queries = queries_.emplace_back();
    std::vector<float>& latents = latents_.emplace_back();
    for (std::size_t turn = 0; turn < schedule_.turns(step).size(); ++turn) {
      const int sequence = schedule_.turns(step)[turn].sequence;
      const Segment& segment = schedule_.batch(step).segments[turn];
      for (int position = segment.position; position < segment.position + segment.rows;
           ++position) {
        for (int head = 0; head < op_.heads(); ++head) {
          append(queries, random_.values(op_.plain_width(), 0.85F));
          append(queries, undo_position(aimed_query(sequence, position), op_.rope, {}, position));
        }
        append(latents, undo_position(entries_[sequence][position].latent, {}, op_.norm, 0));
        append(latents, undo_position(entries_[sequence][position].key, op_.rope, {}, position));
      }
    }
  }

  [[nodiscard]] Results play(const Variant& variant) const {
    const std::unique_ptr<Stage> stage = variant.compile(program_, options_);
    pages_.install(*stage);
    const int width = program_.activations[output_id].width;
    Results results;
    for (int step = 0; step < schedule_.steps(); ++step) {
      const Batch batch = batch_of_either_phase(schedule_, step);
      const bool stores = program_.ops.size() > 1 && batch.rows() > max_decode_rows;
      stage->write(latents_id, latents_[step]);
      stage->write(queries_id, queries_[step]);
      stage->write(output_id, std::vector(std::size_t{1} * batch.rows() * width, not_a_number));
      stage->run(batch, stores ? OpRange{1, 2} : OpRange{0, 1});
      results.outputs.push_back(stores ? std::vector<float>()
                                       : read_rows(*stage, output_id, batch.rows(), width));
    }
    results.cache = pages_.read_written(*stage, PagedHeads::key);
    return results;
  }

  Random random_;
  LatentAttentionOp op_;
  Schedule schedule_;
  StageOptions options_;
  Program program_;
  PagedHeads pages_;
  std::vector<std::vector<Entry>> entries_;  ///< By sequence and position.
  std::vector<std::vector<float>> queries_;  ///< By step.
  std::vector<std::vector<float>> latents_;
  std::vector<Expected> outputs_;
  Expected cache_;
};

}  // namespace

void add_latent_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string_view kind, const Traffic& traffic, LatentShape shape) {
    shape.traffic = traffic;
    const std::string name = fmt::format(
        "{}_h{}_r{}_{}_{}_{}", kind, shape.heads, shape.rank, format_info(shape.key_up).name,
        format_info(shape.value_up).name, format_info(shape.cache).name);
    cases.push_back(make_case<LatentTrial>("LatentAttention", name, shape));
  };
  constexpr RopePairing halves = RopePairing::halves;
  const Traffic mixed = mixed_traffic(size);
  const Traffic deep = deep_traffic(size);
  add("odd", mixed, {3, 40, 16, 24, 20, f32, f16});
  add("odd", mixed, {5, 96, 32, 32, 48, q8_0, q8_0, q8_0, halves});
  add("scaled", mixed, {4, 64, 32, 64, 32, f16, bf16, f16, halves, true});
  add("stored", mixed, {2, 128, 64, 32, 64, f16, f16, f16, halves, false, true});
  add("stored", mixed, {2, 64, 32, 32, 32, q8_0, q8_0, q4_0, halves, false, true});
  add("deep", deep, {4, 256, 64, 32, 32, q5_0, q4_k, q4_0});
  add("crowded", crowded_traffic(size == Size::full ? 65 : 18), {4, 64, 32, 32, 32});
  if (size == Size::small) {
    return;
  }
  // The reference decompresses a whole cache for each step, so the published shapes take few.
  const Traffic brief{{70, 0}, {{{0, 1}}, {{0, 3}}, {{1, 67}, {0, 2}}, decode_step(2)}};
  add("glm", mixed, {20, 512, 64, 192, 256, q5_0, q4_k});
  add("glm", brief, {20, 512, 64, 192, 256, q8_0, q8_0, q8_0});
  add("deepseek_lite", brief, {16, 512, 64, 128, 128, f16, f16, q4_0});
  add("deepseek_lite_deep", {{2100}, {{{0, 40}}, {{0, 1}}}}, {16, 512, 64, 128, 128});
  add("deepseek", brief, {128, 512, 64, 128, 128, q8_0, q8_0});
  add("mistral", brief, {32, 256, 64, 64, 128, q8_0, q4_k, f16, halves, true});
  add("deep", deep, {20, 512, 64, 32, 16, f16, f16, q8_0});
  add("long", {{0}, {{{0, 600}}, {{0, 300}}}}, {5, 512, 64, 64, 64});
}

}  // namespace kamerton::conformance
