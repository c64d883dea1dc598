#include "hub/convert/transcode.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <vector>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/quant/encode.h"

namespace kamerton::hub {
namespace {

/// Enough work to hide the start of a thread.
constexpr std::int64_t least_task_weights = 1 << 16;
constexpr std::int64_t most_task_weights = 1 << 20;

std::span<const Tensor> parts_of(const SourceTensor& source) {
  return source.parts.empty() ? std::span(&source.tensor, 1) : source.parts;
}

/// Copies it into `bytes`, and returns those.
std::span<const std::byte> read_column(const Tensor& matrix, std::int64_t column,
                                       std::vector<std::byte>& bytes) {
  const std::size_t size = packed_bytes(matrix.format, 1);
  const std::size_t stride = size * matrix.columns();
  bytes.resize(size * matrix.rows());
  for (std::size_t to = 0, from = size * column; to < bytes.size(); to += size, from += stride) {
    std::copy_n(&matrix.bytes[from], size, &bytes[to]);
  }
  return bytes;
}

/// Takes the input of those rows out of memory, if no other row needs it. A table may be larger
/// than the machine's memory.
void release_rows(const SourceTensor& source, std::int64_t first, std::int64_t count) {
  if (source.transposed || !source.row_order.empty()) {
    return;
  }
  const std::span<const Tensor> parts = parts_of(source);
  const std::int64_t part_rows = parts.front().rows();
  while (count > 0) {
    const Tensor& part = parts[first / part_rows];
    const std::int64_t rows = std::min(count, part_rows - first % part_rows);
    part.storage->release(part.row_range(first % part_rows, rows));
    first += rows;
    count -= rows;
  }
}

class RowTranscoder {
 public:
  RowTranscoder(const SourceTensor& source, WeightFormat format, std::string_view input)
      : source_(source), format_(format), input_(input) {}

  /// Fills `packed` with whole rows, starting at row `first` of the output.
  void operator()(std::int64_t first, std::span<std::byte> packed) const {
    const Tensor& tensor = source_.tensor;
    std::vector<float> weights(tensor.columns());
    std::vector<std::byte> column;
    const std::size_t row_bytes = packed_bytes(format_, weights.size());
    for (std::int64_t row = first; !packed.empty(); ++row) {
      const std::int64_t index = source_.row_order.empty() ? row : source_.row_order[row];
      const std::span<const Tensor> parts = parts_of(source_);
      const std::int64_t part_rows =
          source_.transposed ? parts.front().columns() : parts.front().rows();
      const Tensor& part = parts[index / part_rows];
      const auto stored = source_.transposed ? read_column(part, index % part_rows, column)
                                             : part.row(index % part_rows);
      decode_weights(part.format, stored, weights);
      weights = reordered(std::move(weights), source_.column_order);
      const float magnitude = largest_magnitude(weights);
      if (!std::isfinite(magnitude)) {
        throw_inconsistent(input_, "tensor {} holds {}", quote(tensor.name), magnitude);
      }
      if (part.format == format_ && source_.column_order.empty()) {
        std::ranges::copy(stored, packed.begin());
      } else {
        encode(weights, magnitude, packed.first(row_bytes));
      }
      packed = packed.subspan(row_bytes);
    }
  }

 private:
  void encode(std::span<const float> weights, float magnitude, std::span<std::byte> packed) const {
    if (format_ == WeightFormat::f16 && std::isinf(Half::from_float(magnitude).to_float())) {
      throw_too_large(magnitude);
    }
    try {
      encode_weights(format_, weights, packed);
    } catch (const ArgumentError&) {
      throw_too_large(magnitude);
    }
  }

  [[noreturn]] void throw_too_large(float magnitude) const {
    throw ArgumentError("{}: tensor {} reaches {}, which {} cannot hold; convert to BF16 or F32",
                        input_, quote(source_.tensor.name), magnitude, format_info(format_).name);
  }

  const SourceTensor& source_;
  WeightFormat format_;
  std::string_view input_;
};

}  // namespace

void transcode(const SourceTensor& source, WeightFormat format, int threads, std::string_view input,
               const std::function<void(std::span<const std::byte>)>& sink) {
  const Tensor& tensor = source.tensor;
  const RowTranscoder transcoder(source, format, input);
  const std::size_t row_bytes = packed_bytes(format, tensor.columns());
  const std::int64_t task_weights =
      std::clamp(divide_up(tensor.elements(), threads), least_task_weights, most_task_weights);
  const std::int64_t task_rows = divide_up(task_weights, tensor.columns());

  std::int64_t written = 0;
  // A window of tasks slides along the rows: the oldest is written while the others still run.
  std::deque<std::future<std::vector<std::byte>>> tasks;
  for (std::int64_t next = 0; next < tensor.rows() || !tasks.empty();) {
    if (next < tensor.rows() && std::ssize(tasks) < threads) {
      const std::int64_t rows = std::min(task_rows, tensor.rows() - next);
      // With both policies, a task that can get no thread runs when its result is asked for.
      tasks.push_back(std::async(std::launch::async | std::launch::deferred, [&, next, rows] {
        std::vector<std::byte> packed(rows * row_bytes);
        transcoder(next, packed);
        return packed;
      }));
      next += rows;
    } else {
      const std::vector<std::byte> packed = tasks.front().get();
      tasks.pop_front();
      sink(packed);
      const auto rows = static_cast<std::int64_t>(packed.size() / row_bytes);
      release_rows(source, written, rows);
      written += rows;
    }
  }
  for (const Tensor& part : parts_of(source)) {
    part.storage->release(part.bytes);
  }
}

}  // namespace kamerton::hub
