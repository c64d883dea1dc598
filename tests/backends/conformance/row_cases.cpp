// The cases that only move data: Embed, KeepOutputs and cache pages.

#include <algorithm>
#include <array>

#include "backends/conformance/compare.h"
#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"
#include "formats/quant/encode.h"

namespace kamerton::conformance {
namespace {

class EmbedTrial {
 public:
  explicit EmbedTrial(const FormatInfo& format) : width_(format.block_weights > 32 ? 768 : 160) {
    constexpr int vocabulary = 203;
    Random random;
    const float scale = format.quantized ? 1.7F : 1;
    program_ = {
        {{"output", width_}},
        {EmbedOp{.table = random.matrix(format.format, vocabulary, width_), .scale = scale}}};
    const auto stage = reference_variant().compile(program_, options_for_rows(most_rows));
    for (const int rows : {1, 3, most_rows, 1}) {
      std::vector<Token> tokens(rows);
      std::ranges::generate(tokens, [&] { return random.below(vocabulary); });
      if (rows > 1) {
        tokens.front() = vocabulary - 1;
        tokens.back() = 0;
      }
      const std::vector<float> values = run(*stage, tokens);
      batches_.emplace_back(tokens,
                            Expected{width_, values, relative_noise(values, width_, 0x1p-21F)});
    }
  }

  void check(const Variant& variant) const {
    const auto stage = variant.compile(program_, options_for_rows(most_rows));
    for (const auto& [tokens, expected] : batches_) {
      expect_close(fmt::format("{} rows", tokens.size()), run(*stage, tokens), expected);
    }
  }

 private:
  static constexpr int most_rows = 130;

  std::vector<float> run(Stage& stage, std::span<const Token> tokens) const {
    const auto rows = static_cast<int>(tokens.size());
    run_rows(stage, rows, {}, tokens);
    return read_rows(stage, 0, rows, width_);
  }

  int width_;
  Program program_;
  std::vector<std::pair<std::vector<Token>, Expected>> batches_;
};

/// Learned positions and a bias, for sequences that stand at different positions.
Check prepare_positions(WeightFormat table, WeightFormat positions) {
  constexpr int width = 96;
  Random random;
  const auto schedule = std::make_shared<Schedule>(
      random, std::vector{0, 70, 5},
      std::vector<Step>{
          {{1, 1}}, {{2, 3}, {0, 66}, {1, 2}}, decode_step(3), decode_step(3), decode_step(3)});
  const Program program{{{"output", width}},
                        {EmbedOp{random.matrix(table, 80, width), 1.5F,
                                 random.matrix(positions, schedule->limits().context, width),
                                 random.values(width, 0.1F)}}};
  const auto play = [=, tokens = random.permutation(80)](const Variant& variant) {
    const auto stage = variant.compile(program, {schedule->limits()});
    std::vector<float> values;
    for (int step = 0; step < schedule->steps(); ++step) {
      Batch batch = schedule->batch(step);
      batch.tokens = std::span(tokens).subspan(step, batch.rows());
      stage->run(batch);
      append(values, read_rows(*stage, 0, batch.rows(), width));
    }
    return values;
  };
  const std::vector<float> values = play(reference_variant());
  return [=](const Variant& variant) {
    expect_close("all steps", play(variant),
                 {width, values, relative_noise(values, width, 0x1p-21F)});
  };
}

/// Keeps every `stride`th of `rows` rows, from `first` on.
void check_kept_rows(Stage& stage, const Program& program, int rows, int first, int stride) {
  std::vector<OutputRequest> outputs;
  for (int row = first; row < rows; row += stride) {
    outputs.push_back({row});
  }
  Random random;
  std::vector<std::vector<float>> expected(program.activations.size());
  for (ActivationId id = 0; id < std::ssize(expected); ++id) {
    const std::size_t width = program.activations[id].width;
    const std::vector<float> values = random.values(rows * width);
    stage.write(id, values);
    for (const OutputRequest& output : outputs) {
      const auto row = std::span(values).subspan(output.row * width, width);
      expected[id].insert(expected[id].end(), row.begin(), row.end());
    }
  }
  run_rows(stage, rows, outputs);
  const auto kept = static_cast<int>(outputs.size());
  for (ActivationId id = 0; id < std::ssize(expected); ++id) {
    const int width = program.activations[id].width;
    expect_equal(fmt::format("{} of {} rows", kept, rows), read_rows(stage, id, kept, width),
                 expected[id], width);
  }
}

void check_keep_outputs(const Variant& variant) {
  const Program program{{{"wide", 1120}, {"odd", 33}}, {KeepOutputsOp{{0, 1}}}};
  const auto stage = variant.compile(program, options_for_rows(130));
  for (const int rows : {1, 2, 9, 130}) {
    check_kept_rows(*stage, program, rows, rows, 1);
    check_kept_rows(*stage, program, rows, 0, 1);
    check_kept_rows(*stage, program, rows, rows - 1, 1);
    // Here each row lands where another has yet to be read.
    check_kept_rows(*stage, program, rows, 1, 1);
    check_kept_rows(*stage, program, rows, 0, 3);
  }
}

Program attention_program(int first_width, int second_width) {
  Program program;
  for (const auto& [kv_heads, width] : {std::pair(3, first_width), std::pair(1, second_width)}) {
    const auto input = static_cast<ActivationId>(program.activations.size());
    program.activations.push_back({"input", 4 * kv_heads * width});
    program.activations.push_back({"output", 2 * kv_heads * width});
    program.ops.emplace_back(
        AttentionOp{.input = input,
                    .heads = {.queries = 2 * kv_heads,
                              .kv = kv_heads,
                              .width = width,
                              .rope = make_rope(RopePairing::adjacent, width / 2)},
                    .output = input + 1});
  }
  return program;
}

/// Pages of two unlike layers come back byte for byte, and a copy changes no other page.
class PageTrial {
 public:
  explicit PageTrial(CacheFormats cache) : options_(options_for_rows(pages * page_tokens)) {
    options_.cache = cache;
    Random random;
    for (std::vector<std::byte>& page : contents_) {
      for (const Op& op : program_.ops) {
        const auto& attention = std::get<AttentionOp>(op);
        const int count = attention.heads.kv * page_tokens * attention.heads.width;
        for (const WeightFormat format : {cache.keys, cache.values}) {
          const std::size_t bytes = packed_bytes(format, count);
          page.resize(page.size() + bytes);
          encode_weights(format, random.values(count), std::span(page).last(bytes));
        }
      }
    }
  }

  void check(const Variant& variant) const {
    const auto stage = variant.compile(program_, options_);
    for (PageId page = 0; page < pages; ++page) {
      stage->import_slot({CacheGroup::full, page}, contents_[page]);
    }
    stage->copy_slots(CacheGroup::full, std::array<SlotCopy, 2>{{{3, 1}, {3, 4}}});
    stage->copy_slot(CacheGroup::full, {0, 3});
    constexpr std::array<PageId, pages> sources{0, 3, 2, 0, 3};
    std::vector<std::byte> bytes(contents_[0].size());
    for (PageId page = 0; page < pages; ++page) {
      stage->export_slot({CacheGroup::full, page}, bytes);
      const auto differs = std::ranges::mismatch(bytes, contents_[sources[page]]).in1;
      if (differs != bytes.end()) {
        throw Mismatch("page {} differs from byte {} of {}", page, differs - bytes.begin(),
                       bytes.size());
      }
    }
  }

 private:
  static constexpr int pages = 5;

  Program program_ = attention_program(64, 128);
  StageOptions options_;
  std::array<std::vector<std::byte>, pages> contents_;
};

/// A stage with only the second layer leaves the first one's part of a page alone.
void check_own_part(const Variant& variant) {
  const Program program = attention_program(64, 128);
  const CacheLayout layout(program, {});
  const auto stage = variant.compile(program, {1, 2}, options_for_rows(page_tokens));
  std::vector<std::byte> page(layout.slot_bytes(CacheGroup::full));
  Random random;
  encode_weights(WeightFormat::f16, random.values(page.size() / 2), page);
  stage->import_slot({}, page);
  std::fill_n(page.begin(), layout.parts().back().offset, std::byte{});
  std::vector<std::byte> exported(page.size());
  stage->export_slot({}, exported);
  if (exported != page) {
    throw Mismatch("the page's second part did not come back alone, and in its place");
  }
}

void check_refusals(const Variant& variant) {
  const Program program = attention_program(64, 80);
  for (const WeightFormat format : {WeightFormat::q8_0, WeightFormat::q4_k}) {
    StageOptions options = options_for_rows(1);
    options.cache.values = format;
    try {
      const auto stage = variant.compile(program, options);
    } catch (const UnsupportedError&) {
      continue;
    }
    throw Mismatch("accepted a {} cache for heads of width 80", format_info(format).name);
  }
}

}  // namespace

void add_row_cases(std::vector<Case>& cases) {
  using enum WeightFormat;
  for (const FormatInfo& format : weight_formats()) {
    cases.push_back(make_case<EmbedTrial>("Embed", std::string(format.name), format));
  }
  cases.push_back({"Embed", "positions_F32", [] { return prepare_positions(q8_0, f32); }});
  cases.push_back({"Embed", "positions_F16", [] { return prepare_positions(f16, f16); }});
  cases.push_back({"KeepOutputs", "rows", [] { return check_keep_outputs; }});
  for (const CacheFormats cache : {CacheFormats{f16, f16}, {q8_0, q4_0}, {q4_0, q8_0}}) {
    const std::string name =
        fmt::format("{}_{}", format_info(cache.keys).name, format_info(cache.values).name);
    cases.push_back(make_case<PageTrial>("Pages", name, cache));
  }
  cases.push_back({"Pages", "own_part", [] { return check_own_part; }});
  cases.push_back({"Pages", "refusals", [] { return check_refusals; }});
}

}  // namespace kamerton::conformance
