#include "hub/download/cached_repository.h"

#include <algorithm>
#include <map>
#include <system_error>

#include "base/atomic_file.h"
#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "hub/download/file_lock.h"
#include "hub/download/partial_file.h"
#include "hub/download/retries.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

bool has_size(const fs::path& path, std::uint64_t size) {
  std::error_code error;
  return fs::file_size(path, error) == size && !error;
}

/// Fills one blob.
class Download {
 public:
  Download(const fs::path& blob, const RepositoryFile& file, std::string_view task,
           const ProgressCallback& progress)
      : blob_(blob),
        file_(file),
        task_(task),
        progress_(progress),
        partial_(blob.string() + ".incomplete", file) {}

  void run(RemoteRepository& remote, const Revision& revision) {
    // What an earlier attempt left may itself be damaged, so that earns one fresh start.
    for (int rounds = partial_.size() > 0 ? 2 : 1; rounds > 0; --rounds) {
      partial_.require_room();
      transfer(remote, revision);
      if (partial_.finish(blob_)) {
        return;
      }
    }
    throw NetworkError("{} arrived damaged: its hash is not {}; try again, and check any proxy",
                       file_.path, file_.hash);
  }

 private:
  /// Resumes after each interruption for as long as the attempts get further.
  void transfer(RemoteRepository& remote, const Revision& revision) {
    std::uint64_t furthest = partial_.size();
    for (Retries retries; partial_.size() < file_.size;) {
      try {
        remote.fetch(
            revision, file_, partial_.size(),
            [this](std::uint64_t position, std::string_view bytes) { take(position, bytes); });
        if (partial_.size() < file_.size) {
          throw TransientError("{} ended after {} of its {} bytes; try again", file_.path,
                               partial_.size(), file_.size);
        }
      } catch (const TransientError& error) {
        if (partial_.size() > furthest) {
          furthest = partial_.size();
          retries.reset();
        }
        retries.wait_after(error);
      }
    }
  }

  void take(std::uint64_t position, std::string_view bytes) {
    if (position == 0 && partial_.size() > 0) {
      partial_.restart();
    }
    if (position != partial_.size() || bytes.size() > file_.size - position) {
      throw NetworkError(
          "the server sent bytes of {} that were not asked for; check any proxy and HF_ENDPOINT or "
          "MODEL_ENDPOINT",
          file_.path);
    }
    partial_.append(bytes);
    if (progress_) {
      progress_({task_, partial_.size(), file_.size});
    }
  }

  const fs::path& blob_;
  const RepositoryFile& file_;
  std::string_view task_;
  const ProgressCallback& progress_;
  PartialFile partial_;
};

void link_blob(const fs::path& blob, const fs::path& link) {
  create_folders(link.parent_path());
  std::error_code error;
  fs::remove(link, error);
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (error == std::errc::operation_not_permitted || error == std::errc::operation_not_supported) {
    // The file system has no links, so the snapshot holds the file itself.
    fs::rename(blob, link, error);
  }
  if (error) {
    throw_write_error(link, error.value());
  }
}

Revision read_snapshot(const fs::path& folder) {
  Revision revision{folder.filename()};
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(folder, ignored), end; entry != end;
       entry.increment(ignored)) {
    if (entry->is_regular_file(ignored)) {
      const std::string blob = fs::read_symlink(*entry, ignored).filename();
      revision.files.push_back({entry->path().lexically_relative(folder),
                                blob.empty() ? revision.commit : blob, entry->file_size(ignored)});
    }
  }
  return revision;
}

}  // namespace

CachedRepository::CachedRepository(const fs::path& hub_cache, const std::string& name)
    : folder_(hub_cache / ("models--" + folder_name(name))),
      locks_(hub_cache / ".locks" / folder_.filename()) {}

std::vector<Revision> CachedRepository::revisions() const {
  std::vector<Revision> revisions;
  for (const fs::path& folder : newest_first(folder_ / "snapshots")) {
    revisions.push_back(read_snapshot(folder));
  }
  const std::string main = main_commit();
  std::ranges::stable_partition(revisions,
                                [&](const Revision& found) { return found.commit == main; });
  return revisions;
}

fs::path CachedRepository::snapshot(const Revision& revision) const {
  return folder_ / "snapshots" / revision.commit;
}

bool CachedRepository::has(const Revision& revision, const RepositoryFile& file) const {
  return has_size(snapshot(revision) / file.path, file.size) ||
         has_size(folder_ / "blobs" / file.hash, file.size);
}

void CachedRepository::fetch(RemoteRepository& remote, const Revision& revision,
                             const RepositoryFile& file, const ProgressCallback& progress) const {
  const fs::path link = snapshot(revision) / file.path;
  if (has_size(link, file.size)) {
    return;
  }
  if (file.hash.empty()) {
    remote.throw_gated();
  }
  const std::string task = "downloading " + file.path;
  const Descriptor lock = lock_file(locks_ / (file.hash + ".lock"), task);
  if (has_size(link, file.size)) {
    return;
  }
  const fs::path blob = folder_ / "blobs" / file.hash;
  if (!has_size(blob, file.size)) {
    create_folders(blob.parent_path());
    Download(blob, file, task, progress).run(remote, revision);
  }
  link_blob(blob, link);
}

void CachedRepository::drop_if_damaged(const Revision& revision, const RepositoryFile& file) const {
  if (file.hash.empty()) {
    return;
  }
  for (const fs::path& path : {folder_ / "blobs" / file.hash, snapshot(revision) / file.path}) {
    // A link to the blob has just been checked.
    std::error_code error;
    if (fs::is_symlink(path, error) || !has_size(path, file.size) ||
        hash_file(path, start_digest(file)) == file.hash) {
      continue;
    }
    log::warning("the cached {} is damaged, and is downloaded again", file.path);
    if (fs::remove(path, error); error) {
      throw_write_error(path, error.value());
    }
  }
}

void CachedRepository::set_main(const Revision& revision) const {
  if (!is_absent(snapshot(revision)) && main_commit() != revision.commit) {
    create_folders(folder_ / "refs");
    write_atomically(folder_ / "refs" / "main", revision.commit);
  }
}

std::string CachedRepository::main_commit() const {
  const fs::path path = folder_ / "refs" / "main";
  return is_absent(path) ? "" : std::string(trim(as_text(Storage::map(path)->bytes())));
}

std::string folder_name(std::string repository) {
  if (const std::size_t slash = repository.find('/'); slash != std::string::npos) {
    repository.replace(slash, 1, "--");
  }
  return repository;
}

std::vector<fs::path> newest_first(const fs::path& folder) {
  std::error_code ignored;
  std::multimap<fs::file_time_type, fs::path, std::greater<>> by_time;
  for (fs::directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    by_time.emplace(entry->last_write_time(ignored), entry->path());
  }
  std::vector<fs::path> paths;
  paths.reserve(by_time.size());
  for (const auto& [time, path] : by_time) {
    paths.push_back(path);
  }
  return paths;
}

}  // namespace kamerton::hub
