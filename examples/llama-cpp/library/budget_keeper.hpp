#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "library/store.hpp"
#include "shared/ledger.hpp"

namespace spillway_llama {

/// Owns the store, and keeps it within this process's share of the budget. An automatic budget is
/// the memory that is available less a margin: it shrinks at any time, and grows between graphs.
/// Thread-safe, and never destroyed, since it has a thread that runs until the process ends.
class BudgetKeeper {
 public:
  /// A budget of 0 is automatic.
  BudgetKeeper(std::uint64_t budget_bytes, const char* ledger_path);
  ~BudgetKeeper() = delete;

  /// These two throw if the weights have no place in the budget.
  void add_mapped(std::uint64_t bytes);
  void add_copied(std::uint64_t bytes);
  void remove(std::uint64_t mapped_bytes, std::uint64_t copied_bytes);

  /// Shrinks an automatic budget, because the host is about to fill so much more memory.
  void make_room(std::uint64_t bytes);

  /// Makes the store on first use, when the host has its own buffers.
  Store& store();
  Store* store_if_made() const { return store_; }

  /// Whether this process's share has room for all of its weights.
  bool holds_everything();

  struct Needs {
    std::uint64_t leased_bytes = 0;
    std::string largest_weight{};
    std::uint64_t host_growth_bytes = 0;
  };
  /// Waits until a graph's leases have room, or throws if they never will. `end_graph` follows.
  void begin_graph(const Needs& needs);
  void end_graph(const Needs& needs);

  /// Calls `change(totals)`, when they have all that the store has counted.
  template <class Change>
  void with_totals(Change change) {
    const std::lock_guard lock(mutex_);
    const std::lock_guard shared(ledger_);
    publish();
    change(ledger_.page().totals);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void watch();
  void announce();
  std::string too_small(const std::string& what, std::uint64_t needed_bytes) const;
  void measure(std::uint64_t growth_bytes, bool may_grow);
  void rebalance();
  void publish();
  /// Returns false if the budget, or what other processes leave of it, is too small.
  bool claim_least(Lock& lock);
  std::uint64_t least_bytes() const;
  std::uint64_t wanted_bytes() const;

  const bool is_automatic_;
  std::mutex mutex_;
  std::condition_variable graph_ended_;
  Ledger ledger_;
  Member* self_ = nullptr;
  std::atomic<Store*> store_ = nullptr;

  std::uint64_t mapped_bytes_ = 0;
  std::uint64_t copied_bytes_ = 0;
  std::uint64_t most_leased_bytes_ = 0;  ///< By any one graph.
  std::uint64_t admitted_bytes_ = 0;     ///< By the graphs that are running.
  std::size_t running_graphs_ = 0;
  std::uint64_t budget_bytes_ = 0;  ///< These three are as the ledger last had them.
  std::uint64_t held_bytes_ = 0;
  std::uint64_t others_least_bytes_ = 0;
  double no_growth_until_ = 0;
  bool announced_ = false;
  bool warned_ = false;
  spillway::StoreStats published_;
};

}  // namespace spillway_llama
