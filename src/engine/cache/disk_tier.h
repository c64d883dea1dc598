#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/cache/prefix_tree.h"

namespace kamerton {

struct DiskOptions {
  std::filesystem::path folder;
  std::filesystem::path secret_file;  ///< Outside the folder, so that a copy of that opens nothing.
  std::uint64_t budget = 0;           ///< Bytes, under all keys together.
  std::uint64_t key = 0;    ///< Stands for the model and every setting that changes its cache.
  std::string description;  ///< The same, in one line for people.
};

/// The prompt cache's files. A thread of its own makes every change to them, in the order asked.
/// It deletes those unused for a week, and the least recently used to stay within the budget and to
/// leave the disk a reserve. Other processes may share the folder, so any entry may vanish.
class DiskTier {
 public:
  struct Stored {
    EntryLabel label;
    std::int64_t used = 0;
  };

  /// Writes that wait may hold `queue_bytes` of memory. Throws FileError or ResourceError if the
  /// folder and the secret cannot be made private and written.
  DiskTier(DiskOptions options, std::uint64_t queue_bytes);
  DiskTier(const DiskTier&) = delete;
  DiskTier& operator=(const DiskTier&) = delete;
  /// Finishes what has been asked.
  ~DiskTier();

  [[nodiscard]] ScopeKeys keys_of(const CacheScope& scope) const;

  /// The entries under this key, parents first. Deletes those whose headers are damaged.
  [[nodiscard]] std::vector<Stored> list() const;
  /// Returns false if the entry is missing or damaged. Any thread may call it.
  [[nodiscard]] bool read(const EntryLabel& label, const Key& key,
                          std::span<std::byte> payload) const;

  /// Whether the writes that wait hold little enough memory to take another.
  [[nodiscard]] bool has_room() const;
  void write(const EntryLabel& label, const Key& key, std::int64_t used, SharedBytes payload);
  void touch(EntryId id, std::int64_t used);
  void erase(EntryId id);
  /// Returns once all that has been asked is done.
  void wait() const;

  /// The entries that, since the last call, could not be written or turned out to be gone.
  std::vector<EntryId> take_lost();
  /// Under all keys, as last seen.
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  /// What it could hold, as last seen. For a while after a write has failed, nothing.
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }

 private:
  struct Task {
    enum class Kind { write, touch, erase, trim };

    Kind kind = Kind::write;
    EntryLabel label;
    Key key{};
    std::int64_t used = 0;
    SharedBytes payload;
  };

  void ask(Task task);
  void work();
  void perform(const Task& task);
  void store(const Task& task);
  /// The most that the folder may hold, given that it holds `bytes` now.
  [[nodiscard]] std::uint64_t allowance(std::uint64_t bytes) const;
  /// Measures the folder, and deletes files that have expired, and more if `incoming` more bytes
  /// would not fit.
  void trim(std::uint64_t incoming);
  void report_lost(EntryId id);

  DiskOptions options_;
  std::uint64_t queue_bytes_;
  Key secret_{};
  std::filesystem::path folder_;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> capacity_ = 0;
  std::chrono::steady_clock::time_point next_trim_;
  std::uint64_t written_since_trim_ = 0;
  bool failing_ = false;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::deque<Task> tasks_;  ///< The first stays here while it is performed.
  std::uint64_t waiting_bytes_ = 0;
  std::vector<EntryId> lost_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace kamerton
