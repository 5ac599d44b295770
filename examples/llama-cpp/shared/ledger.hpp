// A page of memory through which all processes under one launcher share a budget and its figures.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace spillway_llama {

/// What the launcher tells the library: bytes, or 0 for an automatic budget; and a ledger's path.
inline constexpr const char* budget_variable = "SPILLWAY_LLAMA_BUDGET";
inline constexpr const char* ledger_variable = "SPILLWAY_LLAMA_LEDGER";

inline constexpr std::size_t least_budget_bytes = std::size_t{1} << 20;

/// One process.
struct Member {
  bool taken = false;
  std::uint64_t least_bytes = 0;     ///< It cannot run in less.
  std::uint64_t wanted_bytes = 0;    ///< It has no use for more.
  std::uint64_t held_bytes = 0;      ///< Its part of the budget now.
  std::uint64_t resident_bytes = 0;  ///< How much of that it has filled.
  double active_at = 0;              ///< Seconds on the steady clock.
};

struct Totals {
  std::uint64_t budget_bytes = 0;
  std::uint64_t largest_budget_bytes = 0;
  std::uint64_t last_budget_bytes = 0;  ///< When a graph last ended.
  std::uint64_t peak_bytes = 0;
  std::uint64_t bytes_read = 0;
  std::uint64_t expert_uses = 0;
  std::uint64_t expert_hits = 0;
  std::uint64_t streamed_bytes = 0;  ///< Of all weights that were ever loaded,
  std::uint64_t copied_bytes = 0;    ///< by where they went.
  std::uint64_t device_bytes = 0;
  std::uint64_t refusals = 0;
  std::uint64_t graphs = 0;
  std::uint64_t failed_graphs = 0;
  double stall_seconds = 0;
};

/// It is `BasicLockable` between processes. Threads need a lock of their own.
class Ledger {
 public:
  struct Page {
    Totals totals;
    std::array<Member, 64> members;
  };

  /// Opens the ledger at `path`, or makes a new one if that is null or its launcher has gone.
  explicit Ledger(const char* path = nullptr);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  ~Ledger();

  /// Others can open this for as long as this process lives.
  std::string path() const;

  /// Whether it is the one that was asked for.
  bool is_shared() const { return is_shared_; }

  void lock();
  void unlock() noexcept;

  // These need the lock.
  Page& page() { return *page_; }
  /// Takes a place among the members until this process ends.
  std::size_t join();
  /// Clears the places of processes that have ended, however they did.
  void sweep();

 private:
  int fd_ = -1;
  bool is_shared_ = false;
  Page* page_ = nullptr;
  std::size_t own_ = SIZE_MAX;
};

/// A path by which other processes can open this one's descriptor.
std::string path_of_descriptor(int fd);

}  // namespace spillway_llama
