// Exposes the formats and hub libraries to the Python tests, whose oracles are Python packages.
//
//   hub_driver decode|encode FORMAT INPUT OUTPUT
//   hub_driver copy INPUT OUTPUT
//   hub_driver convert INPUT OUTPUT FILE_TYPE [layers=N] [threads=N]
//   hub_driver pull MODEL [file=NAME] [token=TOKEN] [offline=1] [repair=1]
//
// An error prints its type and message, and exits with 1.

#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/writer.h"
#include "formats/quant/encode.h"
#include "hub/convert/convert.h"
#include "hub/pull.h"

namespace kamerton {
namespace {

struct Arguments {
  std::vector<std::string> words;
  std::map<std::string, std::string> settings;

  [[nodiscard]] std::string setting(const std::string& name,
                                    const std::string& fallback = "") const {
    return settings.contains(name) ? settings.at(name) : fallback;
  }
};

void print_progress(const hub::Progress& progress) {
  fmt::print("{}\t{}\t{}\n", progress.task, progress.done_bytes, progress.total_bytes);
  std::fflush(stdout);
}

void recode(const Arguments& arguments) {
  const FormatInfo& info = format_info(find_weight_format(arguments.words.at(1)).value());
  const auto input = Storage::map(arguments.words.at(2));
  const auto bytes = input->bytes();
  if (arguments.words[0] == "decode") {
    std::vector<float> weights(bytes.size() / info.block_bytes * info.block_weights);
    decode_weights(info.format, bytes, weights);
    write_atomically(arguments.words.at(3), as_text(std::as_bytes(std::span(weights))));
  } else {
    std::vector<float> weights(bytes.size() / sizeof(float));
    std::memcpy(weights.data(), bytes.data(), bytes.size());
    std::vector<std::byte> packed(packed_bytes(info.format, weights.size()));
    encode_weights(info.format, weights, packed);
    write_atomically(arguments.words.at(3), as_text(packed));
  }
}

void convert(const Arguments& arguments) {
  hub::ConvertOptions options{.file_type = arguments.words.at(3),
                              .threads = std::stoi(arguments.setting("threads", "0")),
                              .progress = print_progress};
  if (arguments.settings.contains("layers")) {
    options.layers = std::stoi(arguments.setting("layers"));
  }
  hub::convert_model(arguments.words.at(1), arguments.words.at(2), options);
}

void run(const Arguments& arguments) {
  const std::string& command = arguments.words.at(0);
  if (command == "copy") {
    const GgufFile file = GgufFile::open(arguments.words.at(1));
    write_gguf(arguments.words.at(2), file.metadata(), file.tensors());
  } else if (command == "convert") {
    convert(arguments);
  } else if (command == "pull") {
    const auto path =
        hub::pull_model({arguments.words.at(1), arguments.setting("file"),
                         arguments.setting("token"), arguments.settings.contains("offline"),
                         print_progress, arguments.settings.contains("repair")});
    fmt::print("{}\n", path.string());
  } else {
    recode(arguments);
  }
}

int report(std::string_view type, const std::exception& error) {
  fmt::print(stderr, "{}: {}\n", type, error.what());
  return 1;
}

}  // namespace
}  // namespace kamerton

int main(int count, char** words) {
  using namespace kamerton;
  try {
    Arguments arguments;
    for (const std::string word : std::span(words, count).subspan(1)) {
      if (const std::size_t equals = word.find('='); equals != std::string::npos) {
        arguments.settings[word.substr(0, equals)] = word.substr(equals + 1);
      } else {
        arguments.words.push_back(word);
      }
    }
    run(arguments);
    return 0;
  } catch (const ArgumentError& error) {
    return report("ArgumentError", error);
  } catch (const FileError& error) {
    return report("FileError", error);
  } catch (const UnsupportedError& error) {
    return report("UnsupportedError", error);
  } catch (const ResourceError& error) {
    return report("ResourceError", error);
  } catch (const NetworkError& error) {
    return report("NetworkError", error);
  } catch (const std::exception& error) {
    return report("unexpected", error);
  }
}
