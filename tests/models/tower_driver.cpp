// Prepares images and runs a projector's tower on one device, for tests/e2e/test_towers.py.
//
//   tower_driver MODEL MMPROJ DEVICE LEAST_TOKENS MOST_TOKENS IMAGE...
//
// For each image, stdout gets records that are a 32-bit length and that many bytes: each piece's
// markup, its pixels and its tokens' rows as floats; and then the closing markup and two empty
// ones. With the device "none", the tower does not run, and the tokens' rows are zeros.

#include <cstdio>
#include <numeric>

#include "backends/registry/registry.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/storage.h"
#include "formats/gguf/reader.h"
#include "media/projector.h"

namespace kamerton {
namespace {

template <typename Values>
void print_record(const Values& values) {
  const auto length = static_cast<std::uint32_t>(std::span(values).size_bytes());
  std::fwrite(&length, sizeof length, 1, stdout);
  std::fwrite(values.data(), 1, length, stdout);
}

void run_tower(const Model& tower, Stage& stage, const TowerInput& input, std::span<float> rows) {
  const EntryPoint& entry = tower.text();
  for (std::size_t index = 0; index < entry.inputs.size(); ++index) {
    stage.write(entry.inputs[index], input.inputs[index]);
  }
  std::vector<PageId> pages(divide_up(input.rows, page_tokens));
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<Token> tokens(input.rows);
  const Segment segment{0, input.rows, 0, pages};
  std::vector<OutputRequest> outputs(rows.size() / tower.embedding_width());
  for (int index = 0; OutputRequest & output : outputs) {
    output.row = index++;
  }
  stage.run(
      {.tokens = tokens, .segments = {&segment, 1}, .outputs = outputs, .places = input.places});
  stage.read(entry.output, rows);
}

void print_images(const Projector& projector, Stage* stage, std::span<char*> paths) {
  const Projector::Description& description = projector.description();
  TowerInput input;
  for (const char* path : paths) {
    const auto image = projector.prepare(Storage::map(path)->bytes(), path);
    const MediaLayout layout = image->layout();
    for (int index = 0; const MediaLayout::Piece& piece : layout.pieces) {
      image->fill(index++, input);
      KAMERTON_ASSERT(input.rows <= description.most_rows &&
                      piece.tokens <= description.most_tokens);
      std::vector<float> rows(static_cast<std::size_t>(piece.tokens) * description.use.width);
      if (stage != nullptr) {
        run_tower(description.tower, *stage, input, rows);
      }
      print_record(piece.markup);
      print_record(input.inputs.front());
      print_record(rows);
    }
    for (const std::string& last : {layout.closing, {}, {}}) {
      print_record(last);
    }
  }
}

}  // namespace
}  // namespace kamerton

int main(int argc, char** argv) {
  using namespace kamerton;
  try {
    KAMERTON_ASSERT(argc >= 6);
    const GgufFile model = GgufFile::open(argv[1]);
    const GgufFile file = GgufFile::open(argv[2]);
    const auto projector = open_projector(file.metadata(), file.tensors(), model.metadata(),
                                          {std::stoi(argv[4]), std::stoi(argv[5])});
    const Projector::Description& description = projector->description();
    const int pages = divide_up(description.most_rows, page_tokens);
    const StageLimits limits{.rows = description.most_rows,
                             .segments = 1,
                             .outputs = description.most_tokens,
                             .context = pages * page_tokens,
                             .pages = pages};
    const Program& program = description.tower.program;
    DeviceRegistry registry;
    const auto stage = std::string_view(argv[3]) == "none"
                           ? nullptr
                           : registry.find(argv[3]).compile(program, program.all(), {limits});
    print_images(*projector, stage.get(), std::span(argv, argc).subspan(6));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
