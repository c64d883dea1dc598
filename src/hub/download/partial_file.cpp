#include "hub/download/partial_file.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "base/atomic_file.h"
#include "base/storage.h"
#include "formats/diagnosis.h"

namespace kamerton::hub {

PartialFile::PartialFile(std::filesystem::path path, const RepositoryFile& wanted)
    : path_(std::move(path)), wanted_(wanted), digest_(start_digest(wanted)) {
  file_ =
      Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (file_.get() < 0) {
    throw_write_error(path_, errno);
  }
  const auto earlier = Storage::map(path_);
  if (earlier->bytes().size() > wanted.size) {
    restart();
  } else {
    size_ = earlier->bytes().size();
    digest_.add(as_text(earlier->bytes()));
  }
}

PartialFile::~PartialFile() {
  if (size_ == 0) {
    unlink(path_.c_str());
  }
}

void PartialFile::require_room() const {
  require_disk_space(file_, path_.parent_path() / std::filesystem::path(wanted_.path).filename(),
                     wanted_.size - size_);
}

void PartialFile::append(std::string_view bytes) {
  write_all(file_, path_, std::as_bytes(std::span(bytes)));
  digest_.add(bytes);
  size_ += bytes.size();
}

void PartialFile::restart() {
  if (ftruncate(file_.get(), 0) != 0) {
    throw_write_error(path_, errno);
  }
  digest_ = start_digest(wanted_);
  size_ = 0;
}

bool PartialFile::finish(const std::filesystem::path& target) {
  if (digest_.finish() != wanted_.hash) {
    restart();
    return false;
  }
  if (fsync(file_.get()) != 0 || std::rename(path_.c_str(), target.c_str()) != 0) {
    throw_write_error(target, errno);
  }
  return true;
}

}  // namespace kamerton::hub
