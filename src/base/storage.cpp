#include "base/storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/units.h"

namespace kamerton {

std::shared_ptr<const Storage> Storage::map(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) {
    throw FileError("cannot open {}: {}; check the path", path.string(), system_message(errno));
  }
  if (!S_ISREG(status.st_mode)) {
    throw FileError("{} is {}; give the path of a file", path.string(),
                    S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  }
  std::shared_ptr<Storage> storage(new Storage);
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) {
    return storage;
  }
  void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED && errno == ENOMEM) {
    throw ResourceError("no memory to map the {} of {}; raise the limit (ulimit -v)",
                        format_bytes(size), path.string());
  }
  if (address == MAP_FAILED) {
    throw FileError("cannot map {}: {}; copy it to a local disk", path.string(),
                    system_message(errno));
  }
  storage->bytes_ = {static_cast<const std::byte*>(address), size};
  storage->mapped_ = true;
  return storage;
}

std::shared_ptr<const Storage> Storage::adopt(std::vector<std::byte> bytes) {
  std::shared_ptr<Storage> storage(new Storage);
  storage->owned_ = std::move(bytes);
  storage->bytes_ = storage->owned_;
  return storage;
}

Storage::~Storage() {
  if (mapped_) {
    munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
  }
}

void Storage::release(std::span<const std::byte> part) const {
  advise(part, MADV_DONTNEED);
}

void Storage::read_ahead(std::span<const std::byte> part) const {
  advise(part, MADV_WILLNEED);
}

void Storage::expect_random_reads(std::span<const std::byte> part) const {
  advise(part, MADV_RANDOM);
}

void Storage::advise(std::span<const std::byte> part, int advice) const {
  if (!mapped_ || part.empty()) {
    return;
  }
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = static_cast<std::size_t>(part.data() - bytes_.data()) % page;
  // Only a hint: if it fails, the pages merely stay where they are.
  madvise(const_cast<std::byte*>(part.data() - lead), lead + part.size(), advice);
}

}  // namespace kamerton
