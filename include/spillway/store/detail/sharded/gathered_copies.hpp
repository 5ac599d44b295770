#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include <spillway/store/detail/sharded/gather_memory.hpp>

namespace spillway::detail {

/// The gathered ranges in one kind of memory. Each is leased from the store and never dirty, so it
/// leaves only when it is dropped here, and is never written to swap.
template <class Store>
class GatheredCopies {
 public:
  struct Copy {
    Hold hold;
    bool fresh = false;     ///< Gathered, or on its way, and this rank's rows have not changed.
    bool arriving = false;  ///< The communicator may be using the memory.
    std::uint64_t stamp = 0;
  };

  explicit GatheredCopies(const GatherMemory<Store>& memory) : memory_(memory) {}
  GatheredCopies(const GatheredCopies&) = delete;
  GatheredCopies& operator=(const GatheredCopies&) = delete;

  /// What a transport may still use stays leased, and so lives as long as this. A device's memory
  /// must not outlive its store, so there it is null.
  std::shared_ptr<const void> owner() const {
    return Store::is_discrete ? nullptr : memory_.store().shared_from_this();
  }
  /// For leased rows that a failed transport may still read.
  void strand(const ReadLease& rows, const Range& local) {
    if (rows)
      static_cast<void>(memory_.store().acquire(Catalog::id_of(local), Mode::read, unrecorded()));
  }
  std::size_t bytes() const { return bytes_; }
  bool any_arriving() const { return !arriving_.empty(); }

  Copy* find(const Range& range) {
    const auto found = copies_.find(key_of(range));
    return found == copies_.end() ? nullptr : &found->second;
  }
  /// Whether the engine holds a lease on it.
  bool leased(const Copy& copy) const {
    return memory_.store().with_catalog([&](Catalog&) { return copy.hold.block->leases > 1; });
  }

  /// Memory for a range that has none. It is spent until it is kept.
  void add(const Range& range) {
    const Hold hold = memory_.acquire_blank(range);
    try {
      spent_.insert(key_of(range));
      copies_[key_of(range)] = {.hold = hold, .stamp = ++clock_};
    } catch (...) {
      spent_.erase(key_of(range));
      memory_.store().release_blank(hold);
      throw;
    }
    bytes_ += hold.block->size;
  }

  /// A copy that is not kept goes at the first `drop_spent` that finds it idle.
  void set_kept(const Range& range, bool kept) {
    if (kept) {
      spent_.erase(key_of(range));
    } else if (find(range) != nullptr) {
      spent_.insert(key_of(range));
    }
  }
  template <class Keep>
  void keep_only(Keep keep) {
    for (const auto& [key, copy] : copies_) set_kept(copy.hold.range(), keep(copy.hold.range()));
  }

  void set_arriving(Copy& copy) {
    arriving_.push_back(&copy);
    copy.fresh = copy.arriving = true;
  }
  void set_all_arrived() {
    for (Copy* copy : arriving_) copy->arriving = false;
    arriving_.clear();
  }

  /// Calls `visit(copy)` for each copy of `tensor` that shares a byte with `extent`.
  template <class Visit>
  void for_each_overlap(const Tensor& tensor, Extent extent, Visit visit) {
    for (auto at = copies_.lower_bound({tensor.serial, 0, 0});
         at != copies_.end() && at->first[0] == tensor.serial; ++at) {
      if (overlap_of(at->second.hold.block->range, extent).bytes != 0) visit(at->second);
    }
  }

  void drop_spent(const Range* spared = nullptr) {
    for (auto next = spent_.begin(); next != spent_.end();) {
      const Key key = *next++;
      if (spared == nullptr || key != key_of(*spared)) drop_if_idle(key);
    }
  }

  /// Drops a spent copy, or else the newest, whose use is likely to be the furthest off. Returns
  /// false if none is idle.
  bool drop_one(const Range* spared) {
    const std::size_t before = copies_.size();
    drop_spent(spared);
    if (copies_.size() != before) return true;
    const Copy* newest = nullptr;
    for (const auto& [key, copy] : copies_) {
      if ((spared != nullptr && key == key_of(*spared)) || !idle(copy)) continue;
      if (newest == nullptr || copy.stamp > newest->stamp) newest = &copy;
    }
    return newest != nullptr && drop_if_idle(key_of(newest->hold.range()));
  }

 private:
  using Key = std::array<std::uint64_t, 3>;
  static Key key_of(const Range& range) {
    return {range.tensor->serial, range.bytes().offset, range.bytes().bytes};
  }
  static typename Store::Access unrecorded() {
    typename Store::Access access;
    access.record = false;
    return access;
  }

  bool idle(const Copy& copy) const { return !copy.arriving && !leased(copy); }

  bool drop_if_idle(Key key) {
    const Copy& copy = copies_.at(key);
    if (!idle(copy)) return false;
    bytes_ -= copy.hold.block->size;
    memory_.store().release_blank(copy.hold);
    copies_.erase(key);
    spent_.erase(key);
    return true;
  }

  const GatherMemory<Store>& memory_;
  std::map<Key, Copy> copies_;
  std::set<Key> spent_;
  std::vector<Copy*> arriving_;
  std::size_t bytes_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace spillway::detail
