#pragma once

#include <algorithm>
#include <map>
#include <unordered_map>

#include <spillway/store/detail/device/block_order.hpp>
#include <spillway/store/detail/device/slab_shape.hpp>
#include <spillway/store/detail/tier/catalog.hpp>
#include <spillway/store/detail/tier/slabs.hpp>

namespace spillway::detail {

/// How many blocks there are of each size.
using BlockCounts = std::map<std::size_t, std::size_t>;

/// Device memory for blocks, for which the driver never charges more than a limit.
///
/// Blocks of one size share a buffer where that saves the driver's rounding. There is no arena,
/// because a lease in one would keep all the memory round it from a larger block. Slots are
/// recycled with the work of their earlier holders still queued. Allocating or freeing a buffer may
/// stall the whole device, so `take` spares those that the plan counts on. The calls are those of
/// HostPool.
template <class Acc>
class DevicePool {
 public:
  DevicePool(const Acc& acc, BlockOrder<Acc>& order, const Catalog& catalog,
             std::size_t budget_bytes)
      : acc_(acc), order_(order), catalog_(catalog), shapes_{budget_bytes} {}

  static constexpr bool renewal_stalls() { return true; }
  static constexpr bool busy() { return false; }
  static void defragment() {}
  const SlabShapes& shapes() const { return shapes_; }
  std::size_t used_bytes() const { return total(used_); }
  std::size_t free_bytes() const { return limit_bytes_ - used_bytes(); }
  std::uint64_t remapped_bytes() const { return remapped_bytes_; }

  static std::size_t size_for(const Tensor& tensor, Extent range) {
    return round_up(tensor.room_for(range), device_alignment);
  }
  static std::size_t footprint(std::size_t size, std::size_t budget_bytes) {
    return SlabShapes{budget_bytes}.footprint(size);
  }

  void set_quotas(const BlockCounts& quotas) {
    if (quotas_ != quotas) quotas_ = quotas;
  }

  /// Fails if that would take a buffer that is within its quota.
  bool take(Block& block) {
    Slab* slab = slabs_.with_room(block.size);
    if (slab == nullptr && !fits(allocated_, block)) slab = roomier_slab(block);
    if (slab == nullptr && make_room_for(block, false)) slab = &allocate(block);
    if (slab == nullptr) return false;
    if (slab->used == 0) used_.add(*slab);
    slabs_.take(*slab, block);
    return true;
  }
  void give_back(const Block& block) noexcept {
    if (const Slab& slab = slabs_.give_back(block); slab.used == 0) used_.remove(slab);
  }

  std::size_t missing_for(const Block& block) const {
    if (slabs_.with_room(block.size) != nullptr) return 0;
    const std::size_t needed = total(with(used_, block));
    return needed - std::min(needed, limit_bytes_);
  }
  bool renew(Block& block) { return make_room_for(block, true) && take(block); }

  /// The new limit is at least `used_bytes()`.
  void set_limit(std::size_t bytes) {
    const auto within = [&] { return total(allocated_) <= bytes; };
    static_cast<void>(free_until(within, false) || free_until(within, true));
    limit_bytes_ = bytes;
  }
  void note_unwanted(std::size_t bytes) {
    if ((unwanted_bytes_ += bytes) < 64_MiB) return;
    unwanted_bytes_ = 0;
    free_until([] { return false; }, true);
  }

  /// False if a new buffer could only come out of another size's quota.
  bool may_grow(const Block& block) const {
    if (quotas_.empty() || slabs_.slots_of(block.size) == 0) return true;
    if (slabs_.with_room(block.size) != nullptr) return true;
    std::size_t room = limit_bytes_ - total(allocated_);
    for (const auto& [bytes, size] : slabs_.sizes()) {
      if (bytes != block.size)
        room += round_down(surplus_slots(bytes), size.most_in_a_slab) * bytes;
    }
    return room >= shapes_.single(block.size).bytes;
  }
  static std::size_t replacement_candidates(std::size_t) { return 256; }
  static std::uint16_t patience() { return 4096; }
  Fit fit(const Block& victim, const Block& block) {
    const Slab& slab = slabs_.slab_of(victim);
    return slab.slot_bytes == block.size ? Fit::tight
           : can_borrow(slab, block)     ? Fit::loose
                                         : Fit::none;
  }
  template <class Visit>
  void for_each_slab_mate(const Block& block, Visit visit) {
    for (Block* mate : slabs_.slab_of(block).slots) {
      if (mate != nullptr && mate != &block) visit(*mate);
    }
  }

 private:
  struct Charge {
    std::size_t paged = 0;
    std::size_t loose = 0;

    std::size_t& part(std::size_t bytes) { return SlabShape{bytes}.loose() ? loose : paged; }
    void add(const Slab& slab) { part(slab.bytes) += slab.bytes; }
    void remove(const Slab& slab) { part(slab.bytes) -= slab.bytes; }
  };

  std::size_t total(Charge charge) const {
    return charge.paged +
           (shapes_.counts_pages() ? round_up(charge.loose, device_page_bytes) : charge.loose);
  }
  Charge with(Charge charge, const Block& block) const {
    const std::size_t bytes = shapes_.single(block.size).bytes;
    charge.part(bytes) += bytes;
    return charge;
  }
  bool fits(Charge charge, const Block& block) const {
    return total(with(charge, block)) <= limit_bytes_;
  }

  std::size_t quota_of(std::size_t size) const {
    const auto found = quotas_.find(size);
    return found == quotas_.end() ? 0 : found->second;
  }
  std::size_t surplus_slots(std::size_t size) const {
    return slabs_.slots_of(size) - std::min(slabs_.slots_of(size), quota_of(size));
  }

  /// Where sizes seldom repeat, a block takes a larger slot sooner than stall the device.
  bool can_borrow(const Slab& slab, const Block& block) const {
    return slab.slot_bytes > block.size && slab.slot_bytes <= 2 * block.size &&
           block.size > 4_KiB && quota_of(block.size) + quota_of(slab.slot_bytes) == 0 &&
           slab.bytes <= shapes_.footprint(block.size);
  }
  Slab* roomier_slab(const Block& block) const {
    for (auto size = slabs_.sizes().upper_bound(block.size);
         size != slabs_.sizes().end() && size->first <= 2 * block.size; ++size) {
      Slab* const slab = size->second.with_room();
      if (slab != nullptr && can_borrow(*slab, block)) return slab;
    }
    return nullptr;
  }

  /// Frees nothing unless that is enough.
  bool make_room_for(const Block& block, bool within_quotas) {
    Charge least = within_quotas ? used_ : allocated_;
    for (const auto& [bytes, size] : slabs_.sizes()) {
      std::size_t surplus = within_quotas ? 0 : surplus_slots(bytes);
      size.empty.for_each([&](const Slab& slab) {
        if (slab.slots.size() > surplus) return void(surplus = 0);
        surplus -= slab.slots.size();
        least.remove(slab);
      });
    }
    const auto enough = [&] { return fits(allocated_, block); };
    return fits(least, block) && (free_until(enough, false) || free_until(enough, within_quotas));
  }

  /// Frees empty buffers, the large before the small.
  template <class Enough>
  bool free_until(Enough enough, bool within_quotas) {
    if (enough()) return true;
    for (std::size_t below = unlimited; !enough();) {
      const auto above = slabs_.sizes().upper_bound(below);
      if (above == slabs_.sizes().begin()) break;
      const auto& [bytes, size] = *std::prev(above);
      if (size.empty.empty() ||
          (!within_quotas && size.empty.front().slots.size() > surplus_slots(bytes))) {
        below = bytes - 1;
      } else {
        free(size.empty.front());
      }
    }
    acc_.empty_cache();  // Or the accelerator would keep them, outside the budget.
    return enough();
  }

  void free(const Slab& slab) {
    for (std::size_t i = 0; i < slab.slots.size(); ++i)
      order_.retire(slab.memory + i * slab.slot_bytes);
    buffers_.erase(slab.memory);
    allocated_.remove(slab);
    remapped_bytes_ += slab.bytes;
    slabs_.remove(slab);
  }

  /// It has no more slots than are likely to be filled.
  Slab& allocate(const Block& block) {
    const std::size_t have = slabs_.slots_of(block.size);
    const std::size_t quota = quota_of(block.size);
    const std::size_t expected =
        quota > have ? quota : std::max(catalog_.count_like(block), 2 * have);
    SlabShape shape = shapes_.best(block.size, std::max<std::size_t>(expected - have, 1),
                                   limit_bytes_ - total(allocated_));
    const auto request = [&] {
      return acc_.allocate({.bytes = shape.slots * block.size, .alignment = device_alignment});
    };
    typename Acc::Buffer buffer;
    try {
      buffer = request();
    } catch (const Error& error) {
      if (error.code() != Errc::over_budget) throw;
      free_until([] { return false; }, true);  // The device has less than the budget.
      shape = shapes_.single(block.size);
      buffer = request();
    }
    std::byte* const memory = buffer.data();
    const auto kept = buffers_.emplace(memory, std::move(buffer)).first;
    try {
      Slab& slab = slabs_.add(memory, shape.bytes, block.size, shape.slots);
      allocated_.add(slab);
      return slab;
    } catch (...) {
      buffers_.erase(kept);
      throw;
    }
  }

  const Acc& acc_;
  BlockOrder<Acc>& order_;
  const Catalog& catalog_;
  SlabShapes shapes_;
  Slabs slabs_;
  std::unordered_map<const std::byte*, typename Acc::Buffer> buffers_;
  BlockCounts quotas_;
  std::size_t limit_bytes_ = 0;
  Charge allocated_;
  Charge used_;  ///< The buffers that are not empty.
  std::size_t unwanted_bytes_ = 0;
  std::uint64_t remapped_bytes_ = 0;
};

}  // namespace spillway::detail
