#include "engine/cache/entry_file.h"

#include <fcntl.h>
#include <sys/stat.h>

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
constexpr std::int64_t latest_second = 8'000'000'000;
constexpr std::size_t name_digits = 16;
constexpr std::string_view description_name = "model.txt";

/// Small enough to stay in the processor's cache between the cipher and the system call.
constexpr std::size_t piece_bytes = std::size_t{256} << 10U;

/// In the machine's byte order: under any other, the version does not match.
struct Header {
  std::array<char, 16> magic{"kamerton-kv"};
  std::uint32_t version = 3;
  Nonce nonce{};
  EntryLabel label;

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(this, 1));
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

Descriptor open_to_read(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file.get() < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) {
    throw ResourceError("cannot open {}: {}", path.string(), system_message(errno));
  }
  return file;
}

std::optional<Header> read_header(const Descriptor& file) {
  Header header;
  const bool ours = read_all(file, std::as_writable_bytes(std::span(&header, 1))) &&
                    header.magic == Header().magic && header.version == Header().version;
  return ours ? std::optional(header) : std::nullopt;
}

/// Calls `function(piece)` for each piece in order, until one returns false.
template <typename Byte, typename Function>
bool for_each_piece(std::span<Byte> bytes, const Function& function) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += piece_bytes) {
    if (!function(bytes.subspan(offset, std::min(piece_bytes, bytes.size() - offset)))) {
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
  return model_folder / fmt::format("{:016x}.sealed", id);
}

std::vector<EntryFile> list_entry_files(const fs::path& model_folder) {
  std::vector<EntryFile> files;
  for (const std::string_view extension : {".sealed", ".kv"}) {
    for (fs::path& path : numbered_paths(model_folder, extension)) {
      if (struct stat status{}; lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
        // A time that the clock cannot count to would overflow.
        const std::int64_t seconds =
            std::clamp<std::int64_t>(status.st_mtim.tv_sec, 0, latest_second);
        files.push_back({.path = std::move(path),
                         .bytes = static_cast<std::uint64_t>(status.st_size),
                         .used = seconds * second + status.st_mtim.tv_nsec,
                         .unencrypted = extension == ".kv"});
      }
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

std::uint64_t write_entry(const fs::path& path, const EntryLabel& label, const Key& key,
                          std::span<const std::byte> payload) {
  const Header header{.nonce = random_nonce(), .label = label};
  const std::uint64_t bytes = sizeof header + payload.size() + sizeof(Tag);
  AtomicFile file(path, bytes);
  file.write(header.bytes());
  Cipher cipher(Cipher::Direction::encrypt, key, header.nonce, header.bytes());
  Bytes buffer(std::min(piece_bytes, payload.size()));
  for_each_piece(payload, [&](std::span<const std::byte> piece) {
    const auto sealed = std::span(buffer).first(piece.size());
    cipher.apply(piece, sealed);
    file.write(sealed);
    return true;
  });
  const Tag tag = cipher.tag();
  file.write(std::as_bytes(std::span(tag)));
  file.commit();
  chmod(path.c_str(), S_IRUSR | S_IWUSR);  // Its folder is private already.
  return bytes;
}

bool set_time_of_use(const fs::path& path, std::int64_t used) {
  const timespec time{.tv_sec = used / second, .tv_nsec = used % second};
  return utimensat(AT_FDCWD, path.c_str(), std::array{time, time}.data(), 0) == 0 ||
         errno != ENOENT;
}

std::optional<EntryLabel> read_label(const fs::path& path) {
  const std::optional<Header> header = read_header(open_to_read(path));
  return header ? std::optional(header->label) : std::nullopt;
}

bool read_entry(const fs::path& path, const EntryLabel& label, const Key& key,
                std::span<std::byte> payload) {
  const Descriptor file = open_to_read(path);
  const std::optional<Header> header = read_header(file);
  if (!header || header->label != label) {
    return false;
  }
  Cipher cipher(Cipher::Direction::decrypt, key, header->nonce, header->bytes());
  const auto decrypt = [&](std::span<std::byte> piece) {
    if (!read_all(file, piece)) {
      return false;
    }
    cipher.apply(piece, piece);
    return true;
  };
  Tag tag{};
  return for_each_piece(payload, decrypt) &&
         read_all(file, std::as_writable_bytes(std::span(tag))) && cipher.matches(tag);
}

}  // namespace kamerton
