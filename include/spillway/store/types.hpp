// What goes into a store's calls and comes out of them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <spillway/core/tensor_view.hpp>
#include <spillway/io/options.hpp>

namespace spillway {

namespace detail {
class Catalog;
struct FileFacts;

/// How an id cuts its tensor.
enum class Cut : std::uint8_t { whole, rows, empty_rows, elements };
}  // namespace detail

/// Names a tensor, or a range of it, in one store. It is a plain value, which costs the store
/// nothing. A default one names nothing, and that of an erased tensor never names another.
class TensorId {
 public:
  friend constexpr auto operator<=>(const TensorId&, const TensorId&) = default;
  // nvcc does not derive this one.
  friend constexpr bool operator==(const TensorId& a, const TensorId& b) {
    return a.serial_ == b.serial_ && a.slot_ == b.slot_ && a.cut_ == b.cut_ &&
           a.offset_ == b.offset_ && a.size_ == b.size_;
  }

 private:
  friend class detail::Catalog;
  std::uint64_t serial_ = 0;
  std::uint32_t slot_ = 0;
  detail::Cut cut_ = detail::Cut::whole;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
};

struct TensorInfo {
  std::string name{};  ///< Of the whole tensor.
  DType dtype = DType::u8;
  Shape shape{};
  /// Where a range begins in its tensor. A rank's rows count as a tensor; `LocalPart` places them.
  std::int64_t first_row = 0;
};

/// What this rank keeps of a tensor or a range.
struct LocalPart {
  TensorId id{};
  std::int64_t first_row = 0;  ///< Where it begins in the whole tensor.
  bool sharded = false;        ///< If not, it is all of it.
};

struct StoreOptions {
  /// The most host memory that tensors, staging and reservations take together, in bytes.
  std::size_t budget = 0;
  /// Existing folders for changed tensors that do not fit. Reading alone needs none.
  std::vector<std::filesystem::path> swap_dirs{};
  std::uint64_t disk_quota_bytes = unlimited;
  IoOptions io{.in_flight_bytes = 10_MiB};
  /// The same for a discrete accelerator's memory, which requires it. Others ignore it.
  std::size_t device_budget = 0;
};

template <class Stream>
struct AccessOptions {
  /// The data is ready in the order of this stream.
  Stream stream{};
  /// False for accesses that differ from step to step. They are served from a cache that favours
  /// what is used often, and do not disturb the plan.
  bool record = true;
  /// Asks for host memory, which is ready at once, where the accelerator is discrete.
  bool host = false;
  /// For an optimizer's own accesses to a tensor that it has marked with `set_pending`.
  bool pending = false;
  /// For an optimizer's own host leases of this rank's tensors: they are ready in the order of
  /// `stream`, for work that is queued in `while_pinned`.
  bool queued = false;
};

enum class AccessMode : std::uint8_t { read, update, overwrite };

/// An access that a step is declared to make.
struct StepAccess {
  TensorId id{};
  AccessMode mode = AccessMode::read;
  bool with_previous = false;  ///< The lease before it is still held.
  bool host = false;           ///< As in AccessOptions.
  double seconds = 0;  ///< Of work until the next access. With 0 it is guessed from the size.
};

/// Bytes of a file: `count` runs of `bytes`, each of which begins `stride` after the one before.
struct FileExtent {
  std::filesystem::path path{};
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::uint64_t count = 1;
  std::uint64_t stride = 0;
};

struct AttachOptions {
  /// What its host leases must be aligned to: a power of two, up to 64. Data that lies so in its
  /// file is used where it lands, and any other is moved after each read.
  std::size_t alignment = 64;
  /// What the reader of a model's headers knows of the file: its version, and any checksums.
  std::shared_ptr<const detail::FileFacts> facts{};
};

/// Running totals of the steps that share a name. Transfers count where they are asked for.
struct StepStats {
  std::string name{};
  std::uint64_t steps = 0;
  double seconds = 0;
  double stall_seconds = 0;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
  std::uint64_t demand_fetches = 0;
  std::uint64_t plans = 0;
  std::uint64_t off_plan_accesses = 0;
  std::uint64_t bytes_to_device = 0;
  std::uint64_t bytes_to_host = 0;
};

/// What one step would take under some budget.
struct StepEstimate {
  double seconds = 0;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
  std::uint64_t peak_bytes = 0;
};

/// Running totals.
struct StoreStats {
  std::size_t used_bytes = 0;  ///< Staging, reservations and tensors in memory, now.
  std::size_t peak_bytes = 0;
  std::uint64_t bytes_read = 0;  ///< Tensor bytes, without padding.
  std::uint64_t bytes_written = 0;
  double stall_seconds = 0;          ///< Time that calls spent waiting for transfers.
  std::uint64_t demand_fetches = 0;  ///< Reads from the drive that an access had to start itself.
  std::uint64_t prefetches = 0;
  std::uint64_t failed_transfers = 0;  ///< Those that succeeded when tried again are counted too.
  std::uint64_t steps = 0;
  std::uint64_t plans = 0;
  std::uint64_t off_plan_accesses = 0;  ///< Recorded accesses that a plan did not expect.
  double predicted_step_seconds = 0;    ///< By the plan of the latest step, or 0 if it had none.
  std::uint64_t remapped_bytes = 0;     ///< Free memory that was too scattered, and was renewed.
  std::uint64_t disk_bytes = 0;         ///< What the swap files take now.
  IoStats io{};
  std::uint64_t gathers = 0;  ///< All-gathers of tensors. Fused ones count once.
  std::uint64_t bytes_gathered = 0;
  std::uint64_t gather_plans = 0;
  /// A discrete accelerator's tier. The figures above are those of the host and the drive.
  struct DeviceStats {
    std::size_t used_bytes = 0;
    std::size_t peak_bytes = 0;
    std::uint64_t bytes_to_device = 0;
    std::uint64_t bytes_to_host = 0;
    std::uint64_t demand_fetches = 0;
    std::uint64_t prefetches = 0;
    std::uint64_t failed_transfers = 0;
    std::uint64_t plans = 0;
    std::uint64_t off_plan_accesses = 0;
    double predicted_step_seconds = 0;
    std::uint64_t remapped_bytes = 0;  ///< Buffers that were freed to make others of another size.
  } device{};
  /// Host memory that is free but still resident, within the budget, for the next tensors.
  std::size_t spare_bytes = 0;
};

}  // namespace spillway
