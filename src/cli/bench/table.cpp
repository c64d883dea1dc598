#include "cli/bench/table.h"

#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <ctime>
#include <map>
#include <numeric>
#include <utility>

#include "cli/values.h"

namespace kamerton::cli {
namespace {

class CsvReport : public Report {
 public:
  void add(const Row& row) override {
    std::vector<std::string_view> names;
    std::vector<std::string> values;
    for (const Field& field : row.fields) {
      names.push_back(field.name);
      values.push_back(fmt::format("\"{}\"", fmt::join(split(field.text, "\""), "\"\"")));
    }
    if (!std::exchange(started_, true)) {
      output("{}\n", fmt::join(names, ","));
    }
    output("{}\n", fmt::join(values, ","));
    write_status(row.note);
  }

 private:
  bool started_ = false;
};

class JsonReport : public Report {
 public:
  explicit JsonReport(bool lines) : lines_(lines) {}

  void add(const Row& row) override {
    std::vector<std::string> members;
    members.reserve(row.fields.size() + 2);
    for (const Field& field : row.fields) {
      members.push_back(fmt::format("\"{}\": {}", field.name, field.json));
    }
    std::vector<double> nanoseconds = row.seconds;
    std::ranges::for_each(nanoseconds, [](double& time) { time *= 1e9; });
    members.push_back(fmt::format("\"samples_ns\": [{:.0f}]", fmt::join(nanoseconds, ", ")));
    members.push_back(fmt::format("\"samples_ts\": [{:f}]", fmt::join(row.rates, ", ")));
    if (lines_) {
      output("{{{}}}\n", fmt::join(members, ", "));
    } else {
      output("{}\n  {{\n    {}\n  }}", std::exchange(started_, true) ? "," : "[",
             fmt::join(members, ",\n    "));
    }
    write_status(row.note);
  }

  void finish() override { write_output(started_ ? "\n]\n" : ""); }

 private:
  bool lines_;
  bool started_ = false;
};

class MarkdownReport : public Report {
 public:
  void add(const Row& row) override {
    if (!std::exchange(started_, true)) {
      print_row(row.cells, [](const Cell& cell) { return cell.title; });
      print_row(row.cells,
                [](const Cell& cell) { return std::string(cell.columns() - 1, '-') + ':'; });
    }
    print_row(row.cells, [](const Cell& cell) { return cell.text; });
    notes_ += row.note;
  }

  void finish() override { write_output(notes_); }

 private:
  static void print_row(const std::vector<Cell>& cells, std::string (*text_of)(const Cell&)) {
    std::string line = "|";
    for (const Cell& cell : cells) {
      line += fmt::format(" {:>{}} |", text_of(cell), cell.columns());
    }
    output("{}\n", line);
  }

  bool started_ = false;
  std::string notes_;
};

/// Where -dev has several values, adds how much faster each row is than the first device's.
class DeviceComparison : public Report {
 public:
  explicit DeviceComparison(std::unique_ptr<Report> report) : report_(std::move(report)) {}

  void add(const Row& measured) override {
    Row row = measured;
    std::optional<double> percent;
    if (std::ranges::count(row.cells, "dev", &Cell::title) > 0) {
      const double rate = Spread(row.rates).mean;
      percent = 100 * (rate / first_rates_.try_emplace(conditions_of(row), rate).first->second - 1);
      row.cells.insert(std::ranges::find(row.cells, "t/s", &Cell::title) + 1,
                       {"vs first", 8, fmt::format("{:+.1f}%", *percent)});
    }
    row.fields.emplace_back("percent_over_first_device", percent);
    report_->add(row);
  }

  void finish() override { report_->finish(); }

 private:
  /// The file, the settings and the test, which end with the column "test".
  static std::string conditions_of(const Row& row) {
    std::string text = std::ranges::find(row.fields, "model_filename", &Field::name)->text;
    for (const Cell& cell : row.cells) {
      text += cell.title == "dev" || cell.title == "device" ? "" : "|" + cell.text;
      if (cell.title == "test") {
        break;
      }
    }
    return text;
  }

  std::unique_ptr<Report> report_;
  std::map<std::string, double> first_rates_;
};

std::unique_ptr<Report> create_printer(std::string_view format) {
  if (format == "md") {
    return std::make_unique<MarkdownReport>();
  }
  if (format == "csv") {
    return std::make_unique<CsvReport>();
  }
  return std::make_unique<JsonReport>(format == "jsonl");
}

}  // namespace

Spread::Spread(const std::vector<double>& samples)
    : mean(std::accumulate(samples.begin(), samples.end(), 0.0) /
           static_cast<double>(samples.size())) {
  for (const double sample : samples) {
    deviation += (sample - mean) * (sample - mean);
  }
  deviation = std::sqrt(deviation / std::max(static_cast<double>(samples.size()) - 1, 1.0));
}

std::unique_ptr<Report> Report::create(std::string_view format) {
  parse_word(format, {"md", "csv", "json", "jsonl"});
  return std::make_unique<DeviceComparison>(create_printer(format));
}

std::string utc_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts))};
}

}  // namespace kamerton::cli
