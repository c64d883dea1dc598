// ptx_driver FOLDER [no_fma] [dp2a] [multiply_add] [no_int8_mma] [no_f16_mma]
// Writes each kernel as a throttled card's driver would be given it.

#include <fstream>
#include <set>

#include "backends/cuda/throttling/ptx.h"

int main(int count, char** words) {
  using namespace kamerton::cuda;
  if (count < 2) {
    return 2;
  }
  const std::set<std::string> flags(words + 2, words + count);
  const InstructionSet allowed{.fma = !flags.contains("no_fma"),
                               .dot = flags.contains("dp2a")           ? Dot::dp2a
                                      : flags.contains("multiply_add") ? Dot::multiply_add
                                                                       : Dot::dp4a,
                               .int8_mma = !flags.contains("no_int8_mma"),
                               .f16_mma = !flags.contains("no_f16_mma")};
  const PtxIndex index(embedded_ptx());
  for (int number = 0; const std::string& symbol : index.symbols()) {
    std::ofstream(std::string(words[1]) + "/" + std::to_string(number++) + ".ptx")
        << restrict_instructions(index.extract(symbol).module, allowed);
  }
}
