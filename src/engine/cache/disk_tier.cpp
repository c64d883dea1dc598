#include "engine/cache/disk_tier.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "engine/cache/entry_file.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t most_waiting_bytes = std::uint64_t{128} << 20U;
/// The folder is measured again, and trimmed ahead, in steps of this share of the budget.
constexpr std::uint64_t trim_parts = 16;
/// More than a file's header takes.
constexpr std::uint64_t header_allowance = 512;
/// Generation keeps the cores; the writer takes what is left.
constexpr int writer_niceness = 10;

void remove_file(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

}  // namespace

DiskTier::DiskTier(DiskOptions options)
    : options_(std::move(options)),
      folder_(open_model_folder(options_.folder, options_.key, options_.description)) {
  trim(0);
  thread_ = std::thread([this] { work(); });
}

DiskTier::~DiskTier() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

std::vector<DiskTier::Stored> DiskTier::list() const {
  std::vector<Stored> stored;
  for (const EntryFile& file : list_entry_files(folder_)) {
    std::optional<EntryLabel> label = read_entry(file.path, options_.key);
    if (label && file.path == entry_path(folder_, label->id)) {
      stored.push_back({std::move(*label), file.used});
    } else {
      remove_file(file.path);
    }
  }
  std::ranges::sort(stored, {}, [](const Stored& item) {
    return std::pair(item.label.is_snapshot(), item.label.end);
  });
  return stored;
}

bool DiskTier::read(const EntryLabel& label, std::span<std::byte> payload) const {
  {
    const std::scoped_lock lock(mutex_);
    for (const Task& task : tasks_) {
      if (task.payload && task.label.id == label.id) {
        std::ranges::copy(*task.payload, payload.begin());
        return true;
      }
    }
  }
  return read_entry(entry_path(folder_, label.id), options_.key, payload) == label;
}

bool DiskTier::has_room() const {
  const std::scoped_lock lock(mutex_);
  return waiting_bytes_ < most_waiting_bytes;
}

void DiskTier::write(const EntryLabel& label, std::int64_t used, SharedBytes payload) {
  ask({.kind = Task::Kind::write, .label = label, .used = used, .payload = std::move(payload)});
}

void DiskTier::touch(EntryId id, std::int64_t used) {
  ask({.kind = Task::Kind::touch, .label = {.id = id}, .used = used});
}

void DiskTier::erase(EntryId id) {
  ask({.kind = Task::Kind::erase, .label = {.id = id}});
}

void DiskTier::wait() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return tasks_.empty(); });
}

std::vector<EntryId> DiskTier::take_lost() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(lost_, {});
}

void DiskTier::ask(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    // A disk that has stalled must not let the queue grow for ever, and a time of use can be
    // spared.
    if (task.kind == Task::Kind::touch &&
        tasks_.size() * sizeof(Task) > most_waiting_bytes / trim_parts) {
      return;
    }
    waiting_bytes_ += task.payload ? task.payload->size() : 0;
    tasks_.push_back(std::move(task));
  }
  changed_.notify_all();
}

void DiskTier::work() {
  setpriority(PRIO_PROCESS, gettid(), std::max(getpriority(PRIO_PROCESS, 0), writer_niceness));
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) {
      return;
    }
    // The copy outlives the lock, so the payload is not freed while the engine's thread waits.
    std::optional<Task> task = tasks_.front();
    lock.unlock();
    perform(*task);
    lock.lock();
    waiting_bytes_ -= task->payload ? task->payload->size() : 0;
    tasks_.pop_front();
    lock.unlock();
    task.reset();
    changed_.notify_all();
    lock.lock();
  }
}

void DiskTier::perform(const Task& task) {
  const fs::path path = entry_path(folder_, task.label.id);
  if (task.kind == Task::Kind::erase) {
    std::error_code error;
    const std::uint64_t size = fs::file_size(path, error);
    bytes_ -= error ? 0 : std::min<std::uint64_t>(size, bytes_);
    remove_file(path);
    return;
  }
  if (task.kind == Task::Kind::write) {
    try {
      store(task);
      failing_ = false;
    } catch (const std::exception& error) {
      if (!std::exchange(failing_, true)) {
        log::warning("prompts are not being saved to disk: {}", error.what());
      }
    }
  }
  if (!set_time_of_use(path, task.used)) {
    report_lost(task.label.id);
  }
}

void DiskTier::store(const Task& task) {
  const std::uint64_t size = task.payload->size() + header_allowance;
  if (size > options_.budget) {
    return;
  }
  if (bytes_ + size > options_.budget || written_since_trim_ > options_.budget / trim_parts) {
    trim(size);
  }
  if (!fs::exists(folder_)) {
    open_model_folder(options_.folder, options_.key, options_.description);
  }
  const std::uint64_t written =
      write_entry(entry_path(folder_, task.label.id), options_.key, task.label, *task.payload);
  bytes_ += written;
  written_since_trim_ += written;
}

void DiskTier::trim(std::uint64_t incoming) {
  std::vector<EntryFile> files;
  for (const CachedModel& model : list_cached_models(options_.folder)) {
    files.insert(files.end(), model.files.begin(), model.files.end());
    if (model.files.empty() && model.folder != folder_) {
      remove_cached_model(model);
    }
  }
  std::uint64_t total = 0;
  for (const EntryFile& file : files) {
    total += file.bytes;
  }
  if (total + incoming > options_.budget) {
    std::ranges::sort(files, {}, &EntryFile::used);
    const std::uint64_t target = options_.budget - options_.budget / trim_parts;
    for (auto file = files.begin(); file != files.end() && total + incoming > target; ++file) {
      remove_file(file->path);
      total -= file->bytes;
      if (file->path.parent_path() == folder_) {
        report_lost(std::stoull(file->path.stem(), nullptr, 16));
      }
    }
  }
  bytes_ = total;
  written_since_trim_ = 0;
}

void DiskTier::report_lost(EntryId id) {
  const std::scoped_lock lock(mutex_);
  lost_.push_back(id);
}

}  // namespace kamerton
