#pragma once

#include <cstring>
#include <span>

#include <spillway/comm/communicator.hpp>
#include <spillway/io/detail/stream_copy.hpp>
#include <spillway/store/detail/tier/catalog.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

/// The memory that a sharded store gathers into: the host's, or a device's. Nothing else about a
/// gather differs between them.
///
/// On the device, a stream of this object's own waits for a copy's earlier users and for this
/// rank's rows, and the gather waits for that stream. The host waits for the gather before the copy
/// is leased or dropped, because only there can a failed or absent rank be noticed.
template <class Store>
class GatherMemory {
  using Access = typename Store::Access;

 public:
  GatherMemory(Store& store, bool on_device) : store_(store), on_device_(on_device) {
    if constexpr (Store::is_discrete) {
      access_.host = !on_device;
      if (on_device) access_.stream = store.accelerator().create_stream();
    }
  }

  Store& store() const { return store_; }
  /// What a copy takes while it is held.
  std::size_t size_of(const Range& range) const { return store_.block_size(range, access_); }
  Hold acquire_blank(const Range& range) const {
    return store_.acquire_blank(Catalog::id_of(range), access_);
  }
  ReadLease read_rows(const Range& local, bool record) const {
    Access access = access_;
    access.record = record;
    return {store_, store_.acquire(Catalog::id_of(local), Mode::read, access)};
  }

  /// Rows that would not stay in the core's own cache are written past it, which is a third faster.
  void fill(const Hold& copy, std::size_t offset, const ReadLease& rows) const {
    const ConstTensorView from = rows.view();
    std::byte* const to = copy.block->data + offset;
    if constexpr (Store::is_discrete) {
      if (on_device_) {
        store_.begin_fill(copy, access_.stream);
        store_.accelerator().copy({to, from.data(), from.size_bytes()}, access_.stream);
        return store_.end_fill(copy, access_.stream);
      }
    }
    if (from.size_bytes() < 512_KiB) return void(std::memcpy(to, from.data(), from.size_bytes()));
    stream_copy(to, from.data(), from.size_bytes());
    stream_fence();
  }

  /// A copy needs no `fill` if this rank has no rows of it, or only others changed theirs.
  void prepare_gather([[maybe_unused]] const auto& comm,
                      [[maybe_unused]] std::span<const Hold> copies) const {
    if constexpr (Store::is_discrete) {
      if (!on_device_) return;
      for (const Hold& copy : copies) store_.begin_fill(copy, access_.stream);
      comm.start_after(access_.stream);
    }
  }

 private:
  Store& store_;
  bool on_device_;
  Access access_;
};

}  // namespace spillway::detail
