#include "backends/gpu/matrix.h"

#include <algorithm>
#include <thread>

#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/layout.h"
#include "base/arithmetic.h"
#include "base/parallel_for.h"
#include "base/storage.h"

namespace kamerton::gpu {
namespace {

/// What is repacked at a time, and so the most that the host holds beside the file.
constexpr std::size_t staging_bytes = std::size_t{32} << 20U;
/// Less than this is not worth a thread.
constexpr std::size_t thread_bytes = std::size_t{256} << 10U;

/// The tensor that holds a row of an expert's matrix, and the row's index in it.
std::pair<const Tensor*, std::int64_t> locate(const MatrixParts& parts, int expert,
                                              std::int64_t index) {
  const Tensor* tensor = parts.tensors.data();
  if (parts.paired) {
    tensor += index % 2;
    index /= 2;
  }
  for (; index >= tensor->shape[1]; ++tensor) {
    index -= tensor->shape[1];
  }
  return {tensor, expert * tensor->shape[1] + index};
}

class MatrixBuilder {
 public:
  MatrixBuilder(Resources& resources, const MatrixParts& parts)
      : resources_(resources),
        parts_(parts),
        first_(parts.tensors.front()),
        width_(padded_width(first_.columns())),
        experts_(static_cast<int>(first_.rows() / first_.shape[1])),
        panel_rows_(resources.settings().panel_rows),
        row_words_(layout_of(first_.format).row_words(width_)),
        panel_bytes_(sizeof(std::uint32_t) * row_words_ * panel_rows_),
        codebook_(codebook_of(first_.format)),
        codebook_bytes_(std::span(codebook_).size_bytes()) {}

  Matrix build() {
    int rows = 0;
    for (const Tensor& tensor : parts_.tensors) {
      rows += static_cast<int>(tensor.shape[1]);
    }
    const std::size_t room = std::max(resources_.settings().piece_bytes, codebook_bytes_);
    const auto most_panels = static_cast<int>(std::clamp<std::size_t>(
        (room - codebook_bytes_) / (panel_bytes_ * experts_), 1, divide_up(rows, panel_rows_)));
    Matrix matrix{first_.format, width_};
    for (int row = 0; row < rows; row += most_panels * panel_rows_) {
      const int count = std::min(most_panels * panel_rows_, rows - row);
      const std::size_t bytes = codebook_bytes_ + panel_bytes_ * panels_of(count);
      matrix.pieces.push_back({&resources_.allocate(bytes, &MemoryUse::weights), row, count});
      if (Queue* queue = resources_.queue()) {
        upload(*queue, matrix.pieces.back());
        add_image(matrix.pieces.back());
      }
    }
    for (const Tensor& tensor : parts_.tensors) {
      if (resources_.queue() != nullptr && tensor.storage) {
        tensor.storage->release(tensor.bytes);
      }
    }
    return matrix;
  }

 private:
  [[nodiscard]] int panels_of(int rows) const { return experts_ * divide_up(rows, panel_rows_); }

  void add_image(Matrix::Piece& piece) const {
    if (resources_.settings().vector_kernel == VectorKernel::images) {
      piece.image = resources_.context().create_image(*piece.buffer);
    }
  }

  /// The padding repeats the last row.
  void repack_panel(const Matrix::Piece& piece, int panel, std::uint32_t* target) const {
    const int expert_panels = divide_up(piece.rows, panel_rows_);
    const Layout layout = layout_of(first_.format);
    const int run_words = width_ / run_weights * layout.run_words();
    const int load_words = layout.load_words(resources_.settings());
    std::vector<std::uint32_t> words(row_words_);
    for (int lane = 0; lane < panel_rows_; ++lane) {
      const int row = std::min(panel % expert_panels * panel_rows_ + lane, piece.rows - 1);
      const auto [tensor, index] = locate(parts_, panel / expert_panels, piece.first_row + row);
      repack_row(first_.format, tensor->row(index), tensor->scale_of(index), words);
      for (int word = 0; word < row_words_; ++word) {
        // Details and scales are fetched a word at a time. A load's size is a power of two.
        const int load = word < run_words ? load_words : 1;
        const int within = word & (load - 1);
        target[(word - within) * panel_rows_ + lane * load + within] = words[word];
      }
    }
  }

  void upload(Queue& queue, const Matrix::Piece& piece) const {
    const int panels = panels_of(piece.rows);
    const auto batch =
        static_cast<int>(std::clamp<std::size_t>(staging_bytes / panel_bytes_, 1, panels));
    const std::size_t panel_words = panel_bytes_ / sizeof(std::uint32_t);
    const auto threads = static_cast<int>(std::clamp<std::size_t>(
        batch * panel_bytes_ / thread_bytes, 1, std::max(1U, std::thread::hardware_concurrency())));
    std::vector<std::uint32_t> staging(batch * panel_words);
    for (int first = 0; first < panels; first += batch) {
      const int count = std::min(batch, panels - first);
      parallel_for(count, threads, [&](int index) {
        repack_panel(piece, first + index, &staging[index * panel_words]);
      });
      queue.write(*piece.buffer, codebook_bytes_ + first * panel_bytes_,
                  std::as_bytes(std::span(staging).first(count * panel_words)));
      queue.finish();
    }
    queue.write(*piece.buffer, 0, std::as_bytes(std::span(codebook_)));
    queue.finish();
  }

  Resources& resources_;
  const MatrixParts& parts_;
  const Tensor& first_;
  int width_;
  int experts_;
  int panel_rows_;
  int row_words_;
  std::size_t panel_bytes_;
  std::vector<std::uint32_t> codebook_;
  std::size_t codebook_bytes_;
};

}  // namespace

int padded_width(std::int64_t columns) {
  return round_up(static_cast<int>(columns), int{run_weights});
}

std::span<const std::byte> MatrixParts::row(int expert, std::int64_t index) const {
  const auto [tensor, own] = locate(*this, expert, index);
  return tensor->row(own);
}

float MatrixParts::scale_of(int expert, std::int64_t index) const {
  const auto [tensor, own] = locate(*this, expert, index);
  return tensor->scale_of(own);
}

const Matrix& MatrixStore::add(const MatrixParts& parts) {
  Key key{parts.paired, {}};
  for (const Tensor& tensor : parts.tensors) {
    key.second.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  if (!matrices_.contains(key)) {
    matrices_.emplace(key, MatrixBuilder(resources_, parts).build());
  }
  return matrices_.at(key);
}

}  // namespace kamerton::gpu
