#include "cli/bench/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <ctime>
#include <numeric>
#include <utility>

#include "base/build_id.h"
#include "base/units.h"
#include "cli/console.h"
#include "cli/values.h"

namespace kamerton::cli {
namespace {

struct Spread {
  explicit Spread(const std::vector<double>& samples)
      : mean(std::accumulate(samples.begin(), samples.end(), 0.0) /
             static_cast<double>(samples.size())) {
    for (const double sample : samples) {
      deviation += (sample - mean) * (sample - mean);
    }
    deviation = std::sqrt(deviation / std::max(static_cast<double>(samples.size()) - 1, 1.0));
  }

  double mean;
  double deviation = 0;
};

std::vector<double> token_rates(const BenchResult& result) {
  std::vector<double> rates = result.seconds;
  for (double& rate : rates) {
    rate = result.test.timed_tokens() / rate;
  }
  return rates;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

std::string utc_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts))};
}

/// One property of each device in use, or of each GPU.
std::string list_devices(const BenchResult& result, std::string DeviceInfo::*property,
                         std::string_view separator, bool gpus_only = false) {
  std::vector<std::string_view> items;
  for (const StagePlan& stage : result.engine->placement().stages) {
    if (!gpus_only || stage.device->info().kind == DeviceKind::gpu) {
      items.push_back(stage.device->info().*property);
    }
  }
  return fmt::to_string(fmt::join(items, separator));
}

/// Forced or tuned.
std::string list_picks(const Placement& placement) {
  Picks picks;
  for (const StagePlan& stage : placement.stages) {
    picks = picks.overridden_by(placement.options_for(stage).picks);
  }
  return picks.describe();
}

std::optional<double> joules_per_token(const BenchResult& result) {
  return result.watts ? std::optional(*result.watts * Spread(result.seconds).mean /
                                      result.test.timed_tokens())
                      : std::nullopt;
}

struct Field {
  Field(std::string_view field_name, std::string_view value)
      : name(field_name), text(value), json(json_string(value)) {}
  Field(std::string_view field_name, const char* value)
      : Field(field_name, std::string_view(value)) {}
  Field(std::string_view field_name, bool value)
      : name(field_name), text(value ? "1" : "0"), json(value ? "true" : "false") {}
  Field(std::string_view field_name, double value)
      : name(field_name), text(std::to_string(value)), json(text) {}
  Field(std::string_view field_name, std::optional<double> value)
      : name(field_name), text(value ? std::to_string(*value) : ""), json(value ? text : "null") {}
  Field(std::string_view field_name, std::integral auto value)
      : name(field_name), text(std::to_string(value)), json(text) {}

  std::string_view name;
  std::string text;
  std::string json;
};

/// llama-bench's columns in its order, then ours.
std::vector<Field> fields_of(const BenchResult& result) {
  const EngineOptions& options = result.options;
  const StageOptions& stage = options.stage;
  const int rows = step_rows(options, result.engine->placement().uses_gpu());
  const Spread seconds(result.seconds);
  const Spread rate(token_rates(result));
  const std::array load_modes{"mmap", "none", "mmap+mlock", "mlock"};
  return {
      {"build_commit", fmt::format("kamerton-{}", version())},
      {"build_number", 0},
      {"cpu_info", result.cpu->info().description},
      {"gpu_info", list_devices(result, &DeviceInfo::description, ", ", true)},
      {"backends", list_devices(result, &DeviceInfo::backend, ",")},
      {"model_filename", result.model_path},
      {"model_type", result.model_type},
      {"model_size", result.engine->model().weight_bytes},
      {"model_n_params", result.engine->model().parameters},
      {"n_batch", options.batch_rows > 0 ? options.batch_rows : rows},
      {"n_ubatch", rows},
      {"n_threads",
       stage.threads.decode > 0 ? stage.threads.decode : result.cpu->info().default_threads},
      {"cpu_mask", format_cpu_mask(stage.threads.cpus)},
      {"cpu_strict", stage.threads.strict},
      {"poll", 0},
      {"type_k", lower_case(format_info(stage.cache.keys).name)},
      {"type_v", lower_case(format_info(stage.cache.values).name)},
      {"n_gpu_layers", options.gpu_layers.value_or(-1)},
      {"n_cpu_moe", options.cpu_expert_layers.value_or(0)},
      {"split_mode", options.split ? "layer" : "none"},
      {"main_gpu", options.main_device},
      {"no_kv_offload", false},
      {"flash_attn", 1},
      {"devices", list_devices(result, &DeviceInfo::name, "/")},
      {"tensor_split", options.tensor_split.empty()
                           ? "0.00"
                           : fmt::format("{:.2f}", fmt::join(options.tensor_split, "/"))},
      {"tensor_buft_overrides", "none"},
      {"load_mode", load_modes.at((stage.copy_weights ? 1 : 0) + (stage.lock_memory ? 2 : 0))},
      {"embeddings", result.engine->model().embedding.has_value()},
      {"no_op_offload", options.stream ? 0 : 1},
      {"no_host", false},
      {"fit_target", options.gpu_layers ? 0 : options.fit_margin >> 20U},
      {"fit_min_ctx", 0},
      {"n_prompt", result.test.prompt},
      {"n_gen", result.test.generated},
      {"n_depth", result.test.depth},
      {"test_time", utc_now()},
      {"avg_ns", std::llround(seconds.mean * 1e9)},
      {"stddev_ns", std::llround(seconds.deviation * 1e9)},
      {"avg_ts", rate.mean},
      {"stddev_ts", rate.deviation},
      // Until llama-bench had load_mode, it had these.
      {"use_mmap", !stage.copy_weights},
      {"use_direct_io", false},
      {"n_parallel", result.test.sequences},
      {"gb_per_second", result.work.bytes / seconds.mean / 1e9},
      {"tflop_per_second", result.work.operations / seconds.mean / 1e12},
      {"share_of_limit", result.limit_seconds / seconds.mean},
      {"peak_host_bytes", result.host_memory},
      {"device_bytes", result.device_memory},
      {"choices", list_picks(result.engine->placement())},
      {"watts", result.watts},
      {"joules_per_token", joules_per_token(result)},
      {"percent_over_first_device", result.device_gain},
  };
}

std::string titled_profile(const BenchResult& result) {
  return result.profile.empty() ? "" : fmt::format("\n{}\n\n{}", result.title(), result.profile);
}

class CsvReport : public Report {
 public:
  void add(const BenchResult& result) override {
    std::vector<std::string_view> names;
    std::vector<std::string> values;
    for (const Field& field : fields_of(result)) {
      names.push_back(field.name);
      values.push_back(fmt::format("\"{}\"", fmt::join(split(field.text, "\""), "\"\"")));
    }
    if (!std::exchange(started_, true)) {
      output("{}\n", fmt::join(names, ","));
    }
    output("{}\n", fmt::join(values, ","));
    write_status(titled_profile(result));
  }

 private:
  bool started_ = false;
};

class JsonReport : public Report {
 public:
  explicit JsonReport(bool lines) : lines_(lines) {}

  void add(const BenchResult& result) override {
    std::vector<std::string> members;
    for (const Field& field : fields_of(result)) {
      members.push_back(fmt::format("\"{}\": {}", field.name, field.json));
    }
    std::vector<double> nanoseconds = result.seconds;
    std::ranges::for_each(nanoseconds, [](double& time) { time *= 1e9; });
    members.push_back(fmt::format("\"samples_ns\": [{:.0f}]", fmt::join(nanoseconds, ", ")));
    members.push_back(fmt::format("\"samples_ts\": [{:f}]", fmt::join(token_rates(result), ", ")));
    if (lines_) {
      output("{{{}}}\n", fmt::join(members, ", "));
    } else {
      output("{}\n  {{\n    {}\n  }}", std::exchange(started_, true) ? "," : "[",
             fmt::join(members, ",\n    "));
    }
    write_status(titled_profile(result));
  }

  void finish() override { write_output(started_ ? "\n]\n" : ""); }

 private:
  bool lines_;
  bool started_ = false;
};

class MarkdownReport : public Report {
 public:
  void add(const BenchResult& result) override {
    const std::vector<Cell> cells = cells_of(result);
    if (!std::exchange(started_, true)) {
      print_row(cells, [](const Cell& cell) { return cell.title; });
      print_row(cells, [](const Cell& cell) { return std::string(cell.columns() - 1, '-') + ':'; });
    }
    print_row(cells, [](const Cell& cell) { return cell.text; });
    profiles_ += titled_profile(result);
  }

  void finish() override { write_output(profiles_); }

 private:
  struct Cell {
    std::string title;
    std::size_t width;
    std::string text;

    [[nodiscard]] std::size_t columns() const { return std::max(width, title.size()); }
  };

  static std::vector<Cell> cells_of(const BenchResult& result) {
    const double seconds = Spread(result.seconds).mean;
    const Spread rate(token_rates(result));
    std::vector<Cell> cells{{"model", 18, result.model_type},
                            {"device", 9, list_devices(result, &DeviceInfo::name, "/")}};
    for (const auto& [name, value] : result.varied) {
      cells.push_back({name, 6, value});
    }
    const bool gpu = result.engine->placement().uses_gpu();
    cells.insert(cells.end(),
                 {{"test", 16, result.test.name()},
                  {"t/s", 18, fmt::format("{:.2f} ± {:.2f}", rate.mean, rate.deviation)},
                  {"GB/s", 7, fmt::format("{:.1f}", result.work.bytes / seconds / 1e9)},
                  {"TFLOP/s", 7, fmt::format("{:.3f}", result.work.operations / seconds / 1e12)},
                  {"of limit", 8, fmt::format("{:.0f}%", 100 * result.limit_seconds / seconds)},
                  {"memory", 10, format_bytes(gpu ? result.device_memory : result.host_memory)}});
    if (result.device_gain) {
      const auto rates = std::ranges::find(cells, "t/s", &Cell::title);
      cells.insert(rates + 1, {"vs first", 8, fmt::format("{:+.1f}%", *result.device_gain)});
    }
    const std::optional<double> joules = joules_per_token(result);
    cells.push_back({"W", 5, result.watts ? fmt::format("{:.1f}", *result.watts) : ""});
    cells.push_back({"J/token", 7, joules ? fmt::format("{:.4f}", *joules) : ""});
    return cells;
  }

  static void print_row(const std::vector<Cell>& cells, std::string (*text_of)(const Cell&)) {
    std::string line = "|";
    for (const Cell& cell : cells) {
      line += fmt::format(" {:>{}} |", text_of(cell), cell.columns());
    }
    output("{}\n", line);
  }

  bool started_ = false;
  std::string profiles_;
};

}  // namespace

std::string BenchResult::title() const {
  std::string text = fmt::format("{}, {}", model_type, test.name());
  for (const auto& [name, value] : varied) {
    text += fmt::format(", {}={}", name, value);
  }
  return text;
}

std::optional<double> DeviceComparison::add(const BenchResult& result) {
  BenchResult others = result;
  if (std::erase_if(others.varied, [](const auto& flag) { return flag.first == "dev"; }) == 0) {
    return std::nullopt;
  }
  const double rate = Spread(token_rates(result)).mean;
  const double first =
      first_rates_.try_emplace(result.model_path + others.title(), rate).first->second;
  return 100 * (rate / first - 1);
}

std::unique_ptr<Report> Report::create(std::string_view format) {
  parse_word(format, {"md", "csv", "json", "jsonl"});
  if (format == "md") {
    return std::make_unique<MarkdownReport>();
  }
  if (format == "csv") {
    return std::make_unique<CsvReport>();
  }
  return std::make_unique<JsonReport>(format == "jsonl");
}

}  // namespace kamerton::cli
