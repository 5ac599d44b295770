// The memory that a sharded store gathers into. Nothing else about it differs between the host and
// a device.
#pragma once

#include <cstring>
#include <span>

#include <spillway/comm/communicator.hpp>
#include <spillway/io/detail/stream_copy.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

/// The one site of a store that has only host memory.
class HostSite {
 public:
  using StoreCore = Core;
  using Access = bool;  ///< Whether it is recorded.
  static constexpr bool is_discrete = false;

  static bool records(Access access) { return access; }
  static Access unrecorded(Access) { return false; }
  static Access beside(const ConstTensorView& term, Access access) {
    static_cast<void>(term.bytes());
    return access;
  }

  explicit HostSite(Core& core) : core_(core) {}

  Core& core() const { return core_; }
  std::size_t tensor_bytes() const { return core_.tensor_bytes(); }
  static std::size_t footprint(const Entry& range) { return range.footprint; }
  Hold acquire_blank(const Entry& range) const { return core_.acquire_blank(range.id); }
  ReadLease read_rows(const Entry& local, bool record) const {
    return {core_, core_.acquire(local.id, Mode::read, record)};
  }

  /// Rows that would not stay in the core's own cache are written past it, which is a third faster.
  static void fill(const Hold& copy, std::size_t offset, const ReadLease& rows) {
    const std::span<const std::byte> from = rows.bytes();
    std::byte* const to = copy.entry->data + offset;
    if (from.size() < 512_KiB) return void(std::memcpy(to, from.data(), from.size()));
    stream_copy(to, from.data(), from.size());
    stream_fence();
  }
  static void prepare_gather(const auto&, std::span<const Hold>) {}

 private:
  Core& core_;
};

/// A store on a discrete accelerator has two sites: the device, and the host.
///
/// On the device, a stream of the site's own waits for a copy's earlier users and for this rank's
/// rows, and the gather waits for that stream. The host waits for the gather before the copy is
/// leased or dropped, because only there can a failed or absent rank be noticed.
template <class DeviceCore>
class DeviceSite {
 public:
  using StoreCore = DeviceCore;
  using Access = typename DeviceCore::Access;
  static constexpr bool is_discrete = true;

  static bool records(const Access& access) { return access.record && !access.host; }
  static Access unrecorded(Access access) {
    access.record = false;
    return access;
  }
  /// For the kind of memory that `term` is in.
  static Access beside(const ConstTensorView& term, Access access) {
    access.host = term.device().kind == DeviceKind::cpu;
    return access;
  }

  explicit DeviceSite(DeviceCore& core, bool host = false) : core_(core), access_{.host = host} {
    if (!host) access_.stream = core.accelerator().create_stream();
  }

  DeviceCore& core() const { return core_; }
  std::size_t tensor_bytes() const { return core_.device_tensor_bytes(); }
  std::size_t footprint(const Entry& range) const { return core_.footprint(range.id, access_); }
  Hold acquire_blank(const Entry& range) const {
    return core_.acquire_blank(range.id, access_.host);
  }
  ReadLease read_rows(const Entry& local, bool record) const {
    return {core_, core_.acquire(local.id, Mode::read, record ? access_ : unrecorded(access_))};
  }

  void fill(const Hold& copy, std::size_t offset, const ReadLease& rows) const {
    if (access_.host) return HostSite::fill(copy, offset, rows);
    const ConstTensorView from = rows.view();
    core_.begin_fill(copy, access_.stream);
    core_.accelerator().copy({copy.entry->data + offset, from.data(), from.size_bytes()},
                             access_.stream);
    core_.end_fill(copy, access_.stream);
  }

  /// A copy needs no `fill` if this rank has no rows of it, or only others changed theirs.
  void prepare_gather(const auto& comm, std::span<const Hold> copies) const {
    if (access_.host) return;
    for (const Hold& copy : copies) core_.begin_fill(copy, access_.stream);
    comm.start_after(access_.stream);
  }

 private:
  DeviceCore& core_;
  Access access_;
};

}  // namespace spillway::detail
