#include "engine/cache/disk_tier.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/cache/entry_file.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::weeks lifetime{1};
/// How often, at least, the folder is trimmed, since entries expire and other programs fill the
/// disk.
constexpr std::chrono::minutes trim_interval{10};
constexpr std::chrono::seconds pause_after_failure{30};
/// A file from further in the future than this was dated by a wrong clock, and would never expire.
constexpr std::chrono::days clock_tolerance{1};
/// The cache leaves a disk this share of its size free, up to `largest_reserve`.
constexpr std::uint64_t reserve_parts = 10;
constexpr std::uint64_t largest_reserve = std::uint64_t{4} << 30U;
constexpr std::size_t most_waiting_tasks = 1 << 16;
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

DiskTier::DiskTier(DiskOptions options, std::uint64_t queue_bytes)
    : options_(std::move(options)), queue_bytes_(queue_bytes) {
  trim(0);  // First, because the rest cannot be written on a full disk.
  if (options_.secret_file.empty()) {
    throw FileError("there is no place for the cache's secret; set HOME or XDG_STATE_HOME");
  }
  secret_ = read_or_create_secret(options_.secret_file);
  folder_ = open_model_folder(options_.folder, options_.key, options_.description);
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

ScopeKeys DiskTier::keys_of(const CacheScope& scope) const {
  return derive_scope_keys(secret_, options_.key, scope);
}

std::vector<DiskTier::Stored> DiskTier::list() const {
  std::vector<Stored> stored;
  for (const EntryFile& file : list_entry_files(folder_)) {
    const std::optional<EntryLabel> label = read_label(file.path);
    if (label && file.path == entry_path(folder_, label->id)) {
      stored.push_back({*label, file.used});
    } else {
      remove_file(file.path);
    }
  }
  std::ranges::sort(stored, {}, [](const Stored& item) {
    return std::pair(item.label.group != CacheGroup::full, item.label.end);
  });
  return stored;
}

bool DiskTier::read(const EntryLabel& label, const Key& key, std::span<std::byte> payload) const {
  SharedBytes unwritten;
  {
    const std::scoped_lock lock(mutex_);
    const auto task = std::ranges::find_if(
        tasks_, [&](const Task& any) { return any.payload && any.label.id == label.id; });
    unwritten = task != tasks_.end() ? task->payload : nullptr;
  }
  if (unwritten) {
    std::ranges::copy(*unwritten, payload.begin());
    return true;
  }
  return read_entry(entry_path(folder_, label.id), label, key, payload);
}

bool DiskTier::has_room() const {
  const std::scoped_lock lock(mutex_);
  return waiting_bytes_ <= queue_bytes_;
}

void DiskTier::write(const EntryLabel& label, const Key& key, std::int64_t used,
                     SharedBytes payload) {
  ask({.kind = Task::Kind::write,
       .label = label,
       .key = key,
       .used = used,
       .payload = std::move(payload)});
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
    if (task.kind == Task::Kind::touch && tasks_.size() > most_waiting_tasks) {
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
    changed_.wait_until(lock, next_trim_, [&] { return closing_ || !tasks_.empty(); });
    if (std::chrono::steady_clock::now() >= next_trim_) {
      tasks_.push_front({.kind = Task::Kind::trim});
    }
    if (tasks_.empty()) {
      return;
    }
    // The copy outlives the lock, so the payload is not freed while the engine's thread waits.
    std::optional<Task> task = tasks_.front();
    lock.unlock();
    try {
      perform(*task);
    } catch (const std::exception& error) {
      if (!std::exchange(failing_, true)) {
        log::warning("prompts are not being saved to disk: {}", error.what());
      }
      capacity_ = 0;
      next_trim_ = std::chrono::steady_clock::now() + pause_after_failure;
      report_lost(task->label.id);
    }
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
  switch (task.kind) {
    case Task::Kind::trim:
      trim(0);
      return;
    case Task::Kind::erase: {
      std::error_code error;
      const std::uint64_t size = fs::file_size(path, error);
      bytes_ -= error ? 0 : std::min<std::uint64_t>(size, bytes_);
      remove_file(path);
      return;
    }
    case Task::Kind::write:
      store(task);
      [[fallthrough]];
    case Task::Kind::touch:
      if (!set_time_of_use(path, task.used)) {
        report_lost(task.label.id);
      }
  }
}

void DiskTier::store(const Task& task) {
  const std::uint64_t size = task.payload->size() + header_allowance;
  if (size > options_.budget) {
    return;
  }
  const std::uint64_t allowed = allowance(bytes_);
  if (size > allowed) {
    trim(0);
    throw ResourceError("the disk of {} is nearly full", options_.folder.string());
  }
  if (bytes_ + size > allowed || written_since_trim_ > allowed / trim_parts) {
    trim(size);
  }
  if (!fs::exists(folder_)) {
    open_model_folder(options_.folder, options_.key, options_.description);
  }
  const std::uint64_t written =
      write_entry(entry_path(folder_, task.label.id), task.label, task.key, *task.payload);
  bytes_ += written;
  written_since_trim_ += written;
  failing_ = false;
}

std::uint64_t DiskTier::allowance(std::uint64_t bytes) const {
  std::error_code error;
  const fs::space_info disk = fs::space(options_.folder, error);
  // Some network file systems report no size.
  if (error || disk.capacity == 0) {
    return options_.budget;
  }
  const std::uint64_t reserve =
      std::min<std::uint64_t>(disk.capacity / reserve_parts, largest_reserve);
  const std::uint64_t usable = bytes + disk.available;
  return std::min(options_.budget, usable - std::min(usable, reserve));
}

void DiskTier::trim(std::uint64_t incoming) {
  const std::vector<CachedModel> models = list_cached_models(options_.folder);
  std::vector<EntryFile> files;
  std::uint64_t total = 0;
  for (const CachedModel& model : models) {
    for (const EntryFile& file : model.files) {
      files.push_back(file);
      total += file.bytes;
    }
  }
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const auto is_current = [&](const EntryFile& file) {
    const std::chrono::nanoseconds age = now - std::chrono::nanoseconds(file.used);
    return !file.unencrypted && age < lifetime && -age < clock_tolerance;
  };
  std::ranges::sort(files, {},
                    [&](const EntryFile& file) { return std::pair(is_current(file), file.used); });
  const std::uint64_t allowed = allowance(total);
  const std::uint64_t after_trimming = allowed - allowed / trim_parts;
  const std::uint64_t target = total + incoming > allowed ? after_trimming : allowed;
  for (const EntryFile& file : files) {
    if (is_current(file) && total + incoming <= target) {
      break;
    }
    remove_file(file.path);
    total -= file.bytes;
    if (file.path.parent_path() == folder_) {
      report_lost(std::stoull(file.path.stem(), nullptr, 16));
    }
  }
  for (const CachedModel& model : models) {
    const auto remains = [](const EntryFile& file) { return fs::exists(file.path); };
    if (model.folder != folder_ && std::ranges::none_of(model.files, remains)) {
      remove_cached_model(model);
    }
  }
  bytes_ = total;
  capacity_ = after_trimming;
  next_trim_ = std::chrono::steady_clock::now() + trim_interval;
  written_since_trim_ = 0;
}

void DiskTier::report_lost(EntryId id) {
  const std::scoped_lock lock(mutex_);
  lost_.push_back(id);
}

}  // namespace kamerton
