// Whatever is done to a file, reading it either works or gives one line that names it.

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/writer.h"
#include "formats/safetensors.h"
#include "support/files.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

std::string little_endian(std::uint64_t number) {
  return std::string(as_text(std::as_bytes(std::span(&number, 1))));
}

std::string sound_gguf() {
  Metadata metadata;
  metadata.set("general.architecture", "llama");
  metadata.set("general.alignment", std::uint32_t{16});
  metadata.set_array("words", std::vector<std::string>{"one", "", "three"});
  metadata.set_array("numbers", std::vector<float>{1, 2});
  const std::vector<std::byte> bytes(144, std::byte{0x11});
  const std::array tensors{Tensor{"first", WeightFormat::q4_0, {32, 2}, std::span(bytes).first(36)},
                           Tensor{"second", WeightFormat::q4_k, {256}, bytes}};
  const test::TemporaryDirectory folder;
  write_gguf(folder.path() / "sound", metadata, tensors);
  return test::read_file(folder.path() / "sound");
}

std::string safetensors_with(const std::string& second) {
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("a":{"dtype":"BF16","shape":[2,4],"data_offsets":[0,16]},"b":)" +
                             second + "}";
  return little_endian(header.size()) + header + std::string(28, '\x11');
}

std::string sound_safetensors() {
  return safetensors_with(R"({"dtype":"F32","shape":[3],"data_offsets":[16,28]})");
}

void read_all(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    EXPECT_EQ(std::ssize(tensor.to_floats()), tensor.elements());
  }
}

void read_gguf(const fs::path& path) {
  const GgufFile file = GgufFile::open(path);
  for (const MetadataEntry& entry : file.metadata().entries()) {
    EXPECT_FALSE(entry.summary().empty());
    if (entry.is_array && entry.type == ValueType::string) {
      EXPECT_EQ(file.metadata().get_array<std::string_view>(entry.key).size(), entry.count);
    }
  }
  read_all(file.tensors());
}

struct Container {
  std::string_view name;
  std::string (*sound)();
  void (*read)(const fs::path&);

  /// Empty if the bytes are accepted. Any other type of exception fails the test.
  [[nodiscard]] std::string complaint(std::string_view bytes) const {
    // Making a folder or overwriting a file for each of thousands of trials would wait on the disk.
    static const test::TemporaryDirectory folder;
    fs::remove(folder.path() / name);
    const fs::path path = folder.write(name, bytes);
    std::string message;
    try {
      read(path);
      return message;
    } catch (const FileError& error) {
      message = error.what();
    } catch (const UnsupportedError& error) {
      message = error.what();
    }
    EXPECT_TRUE(message.starts_with(path.string())) << message;
    EXPECT_EQ(message.find('\n'), std::string::npos) << message;
    return message;
  }

  friend std::ostream& operator<<(std::ostream& out, const Container& container) {
    return out << container.name;
  }
};

constexpr Container gguf_file{"model.gguf", sound_gguf, read_gguf};
constexpr Container safetensors_file{safetensors_name, sound_safetensors, [](const fs::path& path) {
                                       read_all(read_safetensors(path.parent_path()).all());
                                     }};

class DamagedFile : public testing::TestWithParam<Container> {};
INSTANTIATE_TEST_SUITE_P(Containers, DamagedFile, testing::Values(gguf_file, safetensors_file));

TEST_P(DamagedFile, IsCalledTruncatedWhereverItIsCut) {
  const std::string sound = GetParam().sound();
  ASSERT_EQ(GetParam().complaint(sound), "");
  for (std::size_t size = 1; size < sound.size(); ++size) {
    ASSERT_THAT(GetParam().complaint(sound.substr(0, size)), HasSubstr("is truncated")) << size;
  }
}

TEST_P(DamagedFile, IsRecognisedAsAFailedDownload) {
  EXPECT_THAT(GetParam().complaint(""), HasSubstr("is empty"));
  EXPECT_THAT(GetParam().complaint("version https://git-lfs.github.com/spec/v1\noid sha256:5a\n"),
              HasSubstr("git lfs pull"));
  EXPECT_THAT(GetParam().complaint("\n<!DOCTYPE html>\n<html>"), HasSubstr("HTML page"));
}

TEST_P(DamagedFile, SurvivesRandomDamage) {
  constexpr int trials = 3000;
  constexpr auto extremes = std::to_array<std::uint64_t>(
      {0, 1, 0x7FFFFFFF, 0xFFFFFFFF, 1ULL << 32U, 1ULL << 48U, 1ULL << 63U, ~0ULL});
  const std::string sound = GetParam().sound();
  int refusals = 0;
  for (int seed = 0; seed < trials; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::string bytes = sound;
    for (int edit = 0; edit <= seed % 3; ++edit) {
      const std::size_t at = random() % bytes.size();
      switch (random() % 4) {
        case 0:
          bytes.replace(at, 8, little_endian(extremes[random() % extremes.size()]));
          break;
        case 1:
          bytes[at] = static_cast<char>('0' + random() % 10);
          break;
        case 2:
          bytes.erase(at, 1 + random() % 8);
          break;
        default:
          bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
      }
    }
    refusals += GetParam().complaint(bytes).empty() ? 0 : 1;
  }
  // Damage to a weight or a name cannot be seen, so both outcomes must occur.
  EXPECT_GT(refusals, trials / 2);
  EXPECT_LT(refusals, trials);
}

TEST(DamagedGguf, NamesTheFault) {
  const std::string sound = sound_gguf();
  const auto with = [&](std::size_t at, std::string_view bytes) {
    return gguf_file.complaint(std::string(sound).replace(at, bytes.size(), bytes));
  };
  const std::size_t shape = sound.find("second") + 6 + 4;
  const std::size_t type = shape + 8;
  const std::size_t offset = type + 4;
  EXPECT_THAT(with(0, "tjgg"), HasSubstr("old GGML format"));
  EXPECT_THAT(with(0, "PK\x03\x04"), HasSubstr("zip archive"));
  EXPECT_THAT(with(4, "\x01"), HasSubstr("version 1"));
  EXPECT_THAT(with(4, "\x04"), HasSubstr("version 4"));
  EXPECT_THAT(with(4, {"\0\0\0\x03", 4}), HasSubstr("big-endian"));
  EXPECT_THAT(with(8, little_endian(1ULL << 40U)), HasSubstr("the tensor count"));
  EXPECT_THAT(with(shape, little_endian(255)), HasSubstr("needs a multiple of 256"));
  EXPECT_THAT(with(shape, little_endian(1ULL << 62U)), HasSubstr("dimension 0"));
  EXPECT_THAT(with(type, "\x22"), HasSubstr(R"("second" is in TQ1_0)"));
  EXPECT_THAT(with(offset, little_endian(16)), HasSubstr("overlaps"));
  EXPECT_THAT(with(offset, little_endian(40)), HasSubstr("not a multiple of 16"));
  EXPECT_THAT(gguf_file.complaint(sound_safetensors()), HasSubstr("kamerton convert"));
}

TEST(DamagedSafetensors, NamesTheFault) {
  const auto with = [](std::string_view type, std::string_view shape, std::string_view offsets) {
    return safetensors_file.complaint(safetensors_with(
        fmt::format(R"({{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", type, shape, offsets)));
  };
  EXPECT_THAT(with("I32", "3", "16,28"), HasSubstr(R"("b.dtype" is "I32")"));
  EXPECT_THAT(with("Q4_0", "3", "16,28"), HasSubstr("F32, F16 or BF16"));
  EXPECT_THAT(with("F32", "4", "16,28"), HasSubstr("12 bytes for 4 F32 values"));
  EXPECT_THAT(with("F32", "3", "8,20"), HasSubstr("overlaps"));
  EXPECT_THAT(with("F32", "3", "28,16"), HasSubstr("data_offsets[1]"));
  EXPECT_THAT(with("F32", "3", "16"), HasSubstr("a start and an end"));
  EXPECT_THAT(with("F32", "4294967296,4294967296", "16,16"), HasSubstr("shape[1]"));
  EXPECT_THAT(with("F32", "1e999", "16,28"), HasSubstr("too large"));
  const std::string deep = std::string(100000, '[') + std::string(100000, ']');
  EXPECT_THAT(safetensors_file.complaint(safetensors_with(deep)), HasSubstr("is a list"));
  EXPECT_THAT(safetensors_file.complaint(sound_gguf()), HasSubstr("not a safetensors file"));
}

}  // namespace
}  // namespace kamerton
