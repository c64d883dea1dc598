#include "engine/cache/entry_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <type_traits>

#include "base/atomic_file.h"
#include "base/error.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t second = 1'000'000'000;
constexpr std::size_t name_digits = 16;
constexpr std::string_view description_name = "model.txt";

/// In the machine's byte order: under any other, the version does not match.
struct Header {
  std::array<char, 12> magic{"kamerton-kv"};
  std::uint32_t version = 1;
  std::uint64_t key = 0;
  EntryId id = 0;
  EntryId parent = 0;
  std::int32_t end = 0;
  std::uint32_t token_count = 0;
  std::array<Token, page_tokens> tokens{};
  std::uint64_t payload_bytes = 0;
  std::uint64_t payload_checksum = 0;
  std::uint64_t checksum = 0;

  [[nodiscard]] std::uint64_t own_checksum() const {
    return XXH3_64bits(this, offsetof(Header, checksum));
  }
};
static_assert(std::has_unique_object_representations_v<Header>);

bool read_all(const Descriptor& file, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = read(file.get(), bytes.data(), bytes.size());
    if (count > 0) {
      bytes = bytes.subspan(count);
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

/// The paths in `folder` that are named by a number and `extension`. None if it cannot be read.
std::vector<fs::path> numbered_paths(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator item(folder, error); !error && item != fs::end(item);
       item.increment(error)) {
    const std::string stem = item->path().stem();
    if (stem.size() == name_digits &&
        stem.find_first_not_of("0123456789abcdef") == std::string::npos &&
        item->path().extension() == extension) {
      paths.push_back(item->path());
    }
  }
  std::ranges::sort(paths);
  return paths;
}

void make_private(const fs::path& path, mode_t mode) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0 && status.st_uid != geteuid()) {
    throw FileError("{} belongs to another user; set XDG_CACHE_HOME to a folder of your own",
                    path.string());
  }
  if (chmod(path.c_str(), mode) != 0) {
    throw_write_error(path, errno);
  }
}

}  // namespace

fs::path open_model_folder(const fs::path& folder, std::uint64_t key,
                           const std::string& description) {
  fs::path own = folder / fmt::format("{:016x}", key);
  for (const fs::path& path : {folder, own}) {
    create_folders(path);
    make_private(path, S_IRWXU);
  }
  write_atomically(own / description_name, description + "\n");
  return own;
}

fs::path entry_path(const fs::path& model_folder, EntryId id) {
  return model_folder / fmt::format("{:016x}.kv", id);
}

std::vector<EntryFile> list_entry_files(const fs::path& model_folder) {
  std::vector<EntryFile> files;
  for (fs::path& path : numbered_paths(model_folder, ".kv")) {
    if (struct stat status{}; lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
      files.push_back({.path = std::move(path),
                       .bytes = static_cast<std::uint64_t>(status.st_size),
                       .used = status.st_mtim.tv_sec * second + status.st_mtim.tv_nsec});
    }
  }
  return files;
}

std::vector<CachedModel> list_cached_models(const fs::path& folder) {
  std::vector<CachedModel> models;
  for (const fs::path& path : numbered_paths(folder, "")) {
    if (std::error_code ignored; fs::is_directory(fs::symlink_status(path, ignored))) {
      CachedModel& model =
          models.emplace_back(CachedModel{.folder = path, .files = list_entry_files(path)});
      std::ifstream description(path / description_name);
      std::getline(description, model.description);
    }
  }
  return models;
}

void remove_cached_model(const CachedModel& model) {
  std::error_code error;
  for (const EntryFile& file : model.files) {
    if (fs::remove(file.path, error); error) {
      throw FileError("cannot delete {}: {}; check its folder's permissions", file.path.string(),
                      error.message());
    }
  }
  fs::remove(model.folder / description_name, error);
  fs::remove(model.folder, error);  // It stays if it holds anything else.
}

std::uint64_t write_entry(const fs::path& path, std::uint64_t key, const EntryLabel& label,
                          std::span<const std::byte> payload) {
  KAMERTON_ASSERT(label.tokens.size() <= page_tokens);
  Header header{.key = key,
                .id = label.id,
                .parent = label.parent,
                .end = label.end,
                .token_count = static_cast<std::uint32_t>(label.tokens.size()),
                .payload_bytes = payload.size(),
                .payload_checksum = XXH3_64bits(payload.data(), payload.size())};
  std::ranges::copy(label.tokens, header.tokens.begin());
  header.checksum = header.own_checksum();

  const std::uint64_t bytes = sizeof header + payload.size();
  AtomicFile file(path, bytes);
  file.write(std::as_bytes(std::span(&header, 1)));
  file.write(payload);
  file.commit();
  chmod(path.c_str(), S_IRUSR | S_IWUSR);  // Its folder is private already.
  return bytes;
}

bool set_time_of_use(const fs::path& path, std::int64_t used) {
  const timespec time{.tv_sec = used / second, .tv_nsec = used % second};
  return utimensat(AT_FDCWD, path.c_str(), std::array{time, time}.data(), 0) == 0 ||
         errno != ENOENT;
}

std::optional<EntryLabel> read_entry(const fs::path& path, std::uint64_t key,
                                     std::optional<std::span<std::byte>> payload) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  Header header;
  if (!read_all(file, std::as_writable_bytes(std::span(&header, 1))) ||
      header.magic != Header().magic || header.version != Header().version ||
      header.checksum != header.own_checksum() || header.key != key ||
      header.token_count > page_tokens) {
    return std::nullopt;
  }
  if (payload && (header.payload_bytes != payload->size() || !read_all(file, *payload) ||
                  header.payload_checksum != XXH3_64bits(payload->data(), payload->size()))) {
    return std::nullopt;
  }
  return EntryLabel{.id = header.id,
                    .parent = header.parent,
                    .end = header.end,
                    .tokens = {header.tokens.begin(), header.tokens.begin() + header.token_count}};
}

}  // namespace kamerton
