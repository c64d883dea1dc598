// The ops that are one matrix's work: Embed and Linear.

#include "backends/gpu/layout.h"
#include "backends/gpu/low_rank.h"
#include "backends/gpu/operation.h"
#include "backends/gpu/product.h"
#include "base/error.h"

namespace kamerton::gpu {
namespace {

class Embed final : public Operation {
 public:
  Embed(const Workshop& shop, const EmbedOp& op)
      : bias_(shop.resources.upload(op.bias)),
        output_(shop.resources.activation(op.output)),
        accumulates_(op.accumulates),
        terms_(shop.resources, op, shop.most_rows) {
    add_table(shop, op.table, op.scale);
    if (op.positions) {
      add_table(shop, *op.positions, 1);
    }
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    KAMERTON_ASSERT(std::ssize(batch.host.tokens) == rows);
    for (const Table& table : tables_) {
      const int width = table.matrix->width;
      for (const Matrix::Piece& piece : table.matrix->pieces) {
        queue.launch(table.kernel, {groups_for(width / run_weights), rows}, *piece.buffer, bias_,
                     output_, batch.buffer, width, piece.first_row, piece.rows,
                     flag(&table != &tables_.front()), flag(accumulates_), table.scale);
      }
    }
    if (terms_.is_used_by(batch.host)) {
      terms_.reduce(queue, batch, rows, {}, {});
      terms_.expand(queue, batch, rows, 0, nullptr, output_);
    }
  }

 private:
  struct Table {
    const Matrix* matrix;
    Kernel kernel;
    float scale;
  };

  void add_table(const Workshop& shop, const Tensor& table, float scale) {
    Recipe recipe = weights_recipe(table.format, shop.resources.settings());
    recipe.files.emplace_back("embed.cl");
    tables_.push_back(
        {&shop.matrices.add({{table}}), shop.resources.kernel(recipe, "embed"), scale});
  }

  const Buffer& bias_;
  const Buffer& output_;
  bool accumulates_;
  LowRank terms_;
  std::vector<Table> tables_;
};

class Linear final : public Operation {
 public:
  Linear(const Workshop& shop, const LinearOp& op)
      : products_(shop.resources, shop.matrices, op, shop.most_rows, shop.on_outputs),
        input_(shop.resources.activation(op.input)),
        output_(shop.resources.activation(op.output)),
        width_(shop.resources.width(op.output)) {
    if (const int columns = shop.resources.width(op.input); padded_width(columns) > columns) {
      const std::size_t bytes = sizeof(float) * padded_width(columns) * shop.most_rows;
      padding_ = {shop.resources.kernel({{"rows.cl"}}, "pad_rows"),
                  &shop.resources.scratch(Scratch::hidden, bytes), columns};
    }
    if (op.factors) {
      factors_ = {shop.resources.kernel({{"rows.cl"}}, "multiply_rows"),
                  &shop.resources.activation(op.factors->activation),
                  shop.resources.width(op.factors->activation), op.factors->first};
    }
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    if (padding_) {
      const int padded = padded_width(padding_->columns);
      queue.launch(padding_->kernel, {groups_for(padded), rows}, input_, *padding_->rows,
                   padding_->columns, padded);
    }
    products_.enqueue(queue, padding_ ? *padding_->rows : input_, output_, rows, batch);
    if (factors_) {
      queue.launch(factors_->kernel, {groups_for(width_), rows}, output_, *factors_->buffer, width_,
                   factors_->width, factors_->first);
    }
  }

 private:
  /// Copies input rows that are not whole runs, so that no product's kernel has a ragged edge.
  struct Padding {
    Kernel kernel;
    const Buffer* rows;
    int columns;
  };

  struct Factors {
    Kernel kernel;
    const Buffer* buffer;
    int width;
    int first;
  };

  Products products_;
  const Buffer& input_;
  const Buffer& output_;
  int width_;
  std::optional<Padding> padding_;
  std::optional<Factors> factors_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const EmbedOp& op) {
  return std::make_unique<Embed>(shop, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const LinearOp& op) {
  return std::make_unique<Linear>(shop, op);
}

}  // namespace kamerton::gpu
