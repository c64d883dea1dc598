#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "backends/cuda/throttling/ptx.h"

namespace kamerton::cuda {
namespace {

/// A line of PTX, read as an instruction. The braces of vector operands are left out.
struct Statement {
  explicit Statement(std::string_view line) {
    const auto take = [&] {
      constexpr std::string_view separators = " \t,{};";
      line.remove_prefix(std::min(line.find_first_not_of(separators), line.size()));
      const std::string_view word = line.substr(0, line.find_first_of(separators));
      line.remove_prefix(word.size());
      return word;
    };
    opcode = take();
    std::ranges::generate(operands, take);
  }

  /// "fma" of "fma.rn.ftz.f32".
  [[nodiscard]] std::string_view operation() const { return opcode.substr(0, opcode.find('.')); }
  /// ".rn.ftz.f32" of the same.
  [[nodiscard]] std::string_view modifiers() const { return opcode.substr(operation().size()); }

  std::string_view opcode;
  std::array<std::string_view, 11> operands;
};

class Rewriter {
 public:
  explicit Rewriter(const InstructionSet& allowed) : allowed_(allowed) {}

  /// Replacements come through here too, so one may use an instruction that another replaces.
  void add(std::string_view line) {
    const Statement statement(line);
    const std::string_view opcode = statement.opcode;
    if (!allowed_.fma && opcode.ends_with(".f32") && avoid_fusion(statement)) {
      return;
    }
    if (allowed_.dot != Dot::dp4a && opcode.starts_with("dp4a.")) {
      replace_dp4a(statement);
    } else if (!allowed_.int8_mma && opcode.starts_with("mma.sync.aligned.m8n8k16.")) {
      call(opcode.ends_with(".s8.s8.s32") ? "multiply_s32" : "multiply_u32", 4, 2, statement);
    } else if (!allowed_.f16_mma && opcode.starts_with("mma.sync.aligned.m16n8k8.")) {
      call("multiply_f16", 7, 4, statement);
    } else {
      (text_ += line) += '\n';
    }
    const bool ends_header = opcode == ".address_size";
    if (ends_header && !allowed_.int8_mma) {
      define_int8_mma("s32");
      define_int8_mma("u32");
    }
    if (ends_header && !allowed_.f16_mma) {
      define_f16_mma();
    }
  }

  std::string finish() { return std::move(text_); }

 private:
  template <typename... Arguments>
  void emit(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    add(fmt::format(format, std::forward<Arguments>(arguments)...));
  }

  /// Returns false if the statement can stay.
  bool avoid_fusion(const Statement& statement) {
    const std::string_view operation = statement.operation();
    const std::string_view modifiers = statement.modifiers();
    const auto& operands = statement.operands;
    const bool rounded = modifiers.starts_with(".r");
    if (operation == "fma") {
      emit("{{ .reg .f32 product;");
      emit("mul.rn.ftz.f32 product, {}, {};", operands[1], operands[2]);
      emit("add{} {}, product, {}; }}", modifiers, operands[0], operands[3]);
    } else if (!rounded && (operation == "mul" || operation == "add" || operation == "sub")) {
      // Without a rounding mode, the assembler is free to fuse these.
      emit("{}.rn{} {}, {}, {};", operation, modifiers, operands[0], operands[1], operands[2]);
    } else if (rounded && operation == "div") {
      // The correctly rounded forms refine their result with FMA.
      emit("div.full.ftz.f32 {}, {}, {};", operands[0], operands[1], operands[2]);
    } else if (rounded && (operation == "rcp" || operation == "sqrt")) {
      emit("{}.approx.ftz.f32 {}, {};", operation, operands[0], operands[1]);
    } else {
      return false;
    }
    return true;
  }

  /// The first factor's bytes may be unsigned. A selector nibble of 8 or more copies a byte's sign,
  /// and one of 4 takes a zero.
  void replace_dp4a(const Statement& statement) {
    const auto& [result, left, right, addend] = first_operands<4>(statement);
    const bool is_signed = statement.opcode == "dp4a.s32.s32";
    emit("{{ .reg .b32 wide_left, wide_right, running;");
    emit("mov.b32 running, {};", addend);
    if (allowed_.dot == Dot::dp2a) {
      for (const int pair : {0, 1}) {
        emit("prmt.b32 wide_left, {}, 0, {};", left,
             is_signed ? 0x9180 + pair * 0x2222 : 0x4140 + pair * 0x0202);
        emit("dp2a.{}{} running, wide_left, {}, running;", pair == 0 ? "lo" : "hi",
             statement.modifiers(), right);
      }
    } else {
      for (int byte = 0; byte < 4; ++byte) {
        const int extended = 0x8880 + byte * 0x1111;
        emit("prmt.b32 wide_left, {}, 0, {};", left, is_signed ? extended : 0x4440 + byte);
        emit("prmt.b32 wide_right, {}, 0, {};", right, extended);
        emit("mad.lo.s32 running, wide_left, wide_right, running;");
      }
    }
    emit("mov.b32 {}, running; }}", result);
  }

  /// In an mma, lane 4g + t holds quarter t of rows g (and g + 8) of A and of column g of B, and
  /// owns the sums of those rows with columns 2t and 2t + 1. This fetches each quarter that it
  /// needs into `left0`, `left1` and `right`, and calls `multiply(quarter, row, column)`. Every
  /// lane takes them in the same order, so that a sum's rounding does not depend on its column.
  void gather_factors(std::initializer_list<std::string_view> rows, std::string_view column,
                      const auto& multiply) {
    emit(".reg .b32 lane, row_lane, column_lane, source, left<2>, right;");
    emit("mov.u32 lane, %laneid;");
    emit("and.b32 row_lane, lane, 28;");
    emit("and.b32 column_lane, lane, 3;");
    emit("mul.lo.s32 column_lane, column_lane, 8;");
    for (int quarter = 0; quarter < 4; ++quarter) {
      emit("add.s32 source, row_lane, {};", quarter);
      for (int row = 0; const std::string_view word : rows) {
        emit("shfl.sync.idx.b32 left{}, {}, source, 31, -1;", row++, word);
      }
      for (const int own_column : {0, 1}) {
        emit("add.s32 source, column_lane, {};", own_column * 4 + quarter);
        emit("shfl.sync.idx.b32 right, {}, source, 31, -1;", column);
        for (int row = 0; row < std::ssize(rows); ++row) {
          multiply(quarter, row, own_column);
        }
      }
    }
  }

  /// Stand-ins for mma are functions, since the assembler takes many minutes over a kernel with
  /// thousands of shuffles. Each takes the instruction's sources as `in0` onwards, and `body`
  /// leaves its results in `out0` onwards.
  void define(std::string_view name, int sources, int results, const auto& body) {
    emit(".func (.param .align 4 .b8 results[{}]) {}(.param .align 4 .b8 sources[{}])", 4 * results,
         name, 4 * sources);
    emit("{{ .reg .b32 in<{}>, out<{}>;", sources, results);
    for (int index = 0; index < sources; ++index) {
      emit("ld.param.b32 in{}, [sources+{}];", index, 4 * index);
    }
    body();
    for (int index = 0; index < results; ++index) {
      emit("st.param.b32 [results+{}], out{};", 4 * index, index);
    }
    emit("ret; }}");
  }

  void call(std::string_view name, int sources, int results, const Statement& statement) {
    emit("{{ .param .align 4 .b8 sources[{}];", 4 * sources);
    emit(".param .align 4 .b8 results[{}];", 4 * results);
    for (int index = 0; index < sources; ++index) {
      emit("st.param.b32 [sources+{}], {};", 4 * index, statement.operands.at(results + index));
    }
    emit("call.uni (results), {}, (sources);", name);
    for (int index = 0; index < results; ++index) {
      emit("ld.param.b32 {}, [results+{}];", statement.operands.at(index), 4 * index);
    }
    emit("}}");
  }

  void define_int8_mma(std::string_view type) {
    define(fmt::format("multiply_{}", type), 4, 2, [&] {
      gather_factors({"in0"}, "in1", [&](int quarter, int /*row*/, int column) {
        emit("dp4a.{0}.s32 out{1}, left0, right, {2}{3};", type, column,
             quarter == 0 ? "in" : "out", quarter == 0 ? 2 + column : column);
      });
    });
  }

  /// Only four products are summed as halves, so little precision or range is lost.
  void define_f16_mma() {
    define("multiply_f16", 7, 4, [&] {
      emit(".reg .b32 pair<4>, widened; .reg .b16 low, high;");
      gather_factors({"in0", "in1"}, "in2", [&](int quarter, int row, int column) {
        if (quarter == 0) {
          emit("mul.f16x2 pair{}, left{}, right;", 2 * row + column, row);
        } else {
          emit("fma.rn.f16x2 pair{0}, left{1}, right, pair{0};", 2 * row + column, row);
        }
      });
      for (int sum = 0; sum < 4; ++sum) {
        emit("mov.b32 {{low, high}}, pair{};", sum);
        emit("cvt.f32.f16 widened, low;");
        emit("add.rn.f32 out{}, in{}, widened;", sum, 3 + sum);
        emit("cvt.f32.f16 widened, high;");
        emit("add.rn.f32 out{0}, out{0}, widened;", sum);
      }
    });
  }

  template <std::size_t Count>
  static std::array<std::string_view, Count> first_operands(const Statement& statement) {
    std::array<std::string_view, Count> operands;
    std::copy_n(statement.operands.begin(), Count, operands.begin());
    return operands;
  }

  InstructionSet allowed_;
  std::string text_;
};

}  // namespace

std::string restrict_instructions(std::string_view ptx, const InstructionSet& allowed) {
  Rewriter rewriter(allowed);
  while (!ptx.empty()) {
    const std::size_t end = std::min(ptx.find('\n'), ptx.size());
    rewriter.add(ptx.substr(0, end));
    ptx.remove_prefix(std::min(end + 1, ptx.size()));
  }
  return rewriter.finish();
}

}  // namespace kamerton::cuda
