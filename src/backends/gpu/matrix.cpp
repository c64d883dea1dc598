#include "backends/gpu/matrix.h"

#include <algorithm>
#include <thread>

#include "backends/gpu/layout.h"
#include "base/arithmetic.h"
#include "base/error.h"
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

int quads_in(std::size_t bytes) {
  constexpr std::size_t quad_bytes = 16;
  KAMERTON_ASSERT(bytes % quad_bytes == 0);
  return static_cast<int>(bytes / quad_bytes);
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

  Matrix build_on_device() {
    return build([&](Matrix& matrix, int row, int count) {
      matrix.pieces.push_back(
          {&resources_.allocate(bytes_of(count, experts_), &MemoryUse::weights), row, count});
      if (Queue* queue = resources_.queue()) {
        upload(*queue, matrix.pieces.back());
        add_image(matrix.pieces.back());
      }
    });
  }

  /// Matrices of different `turn` share no landing, so one can be fetched while the other is read.
  Matrix build_on_host(int slots, std::size_t turn) {
    slots = std::min(slots, experts_);
    Matrix::Copies copies{.fetch = resources_.kernel({{"hosted.glsl"}}, "fetch_weights")};
    Matrix hosted = build([&](Matrix& matrix, int row, int count) {
      const HostBuffer& home = resources_.allocate_on_host(bytes_of(count, experts_));
      const Buffer& kept = resources_.allocate(bytes_of(count, slots), &MemoryUse::experts);
      const Buffer& landing =
          resources_.landing(2 * matrix.pieces.size() + turn, bytes_of(count, experts_ - slots));
      matrix.pieces.push_back({&home.buffer, row, count});
      copies.kept.push_back({&kept, row, count});
      copies.landed.push_back({&landing, row, count});
      copies.shapes.push_back(
          {quads_in(codebook_bytes_), quads_in(panel_bytes_ * panels_of(count)), experts_, slots});
      if (Queue* queue = resources_.queue()) {
        fill(home.bytes, matrix.pieces.back());
        queue->write(kept, 0, home.bytes.first(slots > 0 ? codebook_bytes_ : 0));
      }
    });
    hosted.copies = std::move(copies);
    return hosted;
  }

 private:
  /// Calls `add_piece` with the first row and the rows of each.
  Matrix build(const auto& add_piece) {
    int rows = 0;
    for (const Tensor& tensor : parts_.tensors) {
      rows += static_cast<int>(tensor.shape[1]);
    }
    const std::size_t room = std::max(resources_.settings().piece_bytes, codebook_bytes_);
    const auto most_panels = static_cast<int>(std::clamp<std::size_t>(
        (room - codebook_bytes_) / (panel_bytes_ * experts_), 1, panels_of(rows)));
    Matrix matrix{first_.format, width_, experts_};
    for (int row = 0; row < rows; row += most_panels * panel_rows_) {
      add_piece(matrix, row, std::min(most_panels * panel_rows_, rows - row));
    }
    for (const Tensor& tensor : parts_.tensors) {
      if (resources_.queue() != nullptr && tensor.storage) {
        tensor.storage->release(tensor.bytes);
      }
    }
    return matrix;
  }

  /// Of one expert.
  [[nodiscard]] int panels_of(int rows) const { return divide_up(rows, panel_rows_); }

  [[nodiscard]] std::size_t bytes_of(int rows, int experts) const {
    return experts > 0 ? codebook_bytes_ + panel_bytes_ * panels_of(rows) * experts : 0;
  }

  void add_image(Matrix::Piece& piece) const {
    if (resources_.settings().vector_kernel == VectorKernel::images) {
      piece.image = resources_.context().create_image(*piece.buffer);
    }
  }

  /// The padding repeats the last row.
  void repack_panel(const Matrix::Piece& piece, int panel, std::uint32_t* target) const {
    const int expert_panels = panels_of(piece.rows);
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

  void repack_panels(const Matrix::Piece& piece, int first, int count,
                     std::uint32_t* target) const {
    const auto threads = static_cast<int>(std::clamp<std::size_t>(
        count * panel_bytes_ / thread_bytes, 1, std::max(1U, std::thread::hardware_concurrency())));
    parallel_for(count, threads, [&](int index) {
      repack_panel(piece, first + index, target + index * (panel_bytes_ / sizeof(std::uint32_t)));
    });
  }

  void fill(std::span<std::byte> home, const Matrix::Piece& piece) const {
    auto* words = reinterpret_cast<std::uint32_t*>(home.data());
    repack_panels(piece, 0, experts_ * panels_of(piece.rows),
                  std::ranges::copy(codebook_, words).out);
  }

  void upload(Queue& queue, const Matrix::Piece& piece) const {
    const int panels = experts_ * panels_of(piece.rows);
    const auto batch =
        static_cast<int>(std::clamp<std::size_t>(staging_bytes / panel_bytes_, 1, panels));
    const std::size_t panel_words = panel_bytes_ / sizeof(std::uint32_t);
    std::vector<std::uint32_t> staging(batch * panel_words);
    for (int first = 0; first < panels; first += batch) {
      const int count = std::min(batch, panels - first);
      repack_panels(piece, first, count, staging.data());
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
  if (slots_) {
    return hosted_.emplace_back(
        MatrixBuilder(resources_, parts).build_on_host(*slots_, hosted_.size() % 2));
  }
  Key key{parts.paired, {}};
  for (const Tensor& tensor : parts.tensors) {
    key.second.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  if (!uploaded_.contains(key)) {
    uploaded_.emplace(key, MatrixBuilder(resources_, parts).build_on_device());
  }
  return uploaded_.at(key);
}

}  // namespace kamerton::gpu
