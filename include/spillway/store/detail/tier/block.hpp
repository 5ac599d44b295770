#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <tuple>

#include <spillway/core/detail/intrusive_list.hpp>
#include <spillway/core/direction.hpp>
#include <spillway/store/detail/tier/range.hpp>

namespace spillway::detail {

struct Tensor;
struct Block;

/// Whose memory a block is in.
enum class Side : std::uint8_t { host, device };

/// What a block's memory holds. One that is not current can still have the only copy of some bytes.
enum class BlockState : std::uint8_t {
  unplaced,  ///< It has no memory.
  outdated,
  loading,
  loading_outdated,  ///< Its tensor was written meanwhile, so the load is in vain.
  current,
  saving,  ///< Current, and being written to the tier below.
  saving_outdated
};

/// What is to become of a block's memory.
enum class Intent : std::uint8_t {
  cache,
  kept,       ///< A plan or a hint counts on it.
  early,      ///< The same, and it has been prefetched but not used.
  leaving,    ///< It is freed when its write ends.
  dismissed,  ///< It leaves when no queued copy awaits it.
};

/// The blocks that one plan, or one step's hints, count on.
struct KeptBlocks {
  IntrusiveList<Block, KeptBlocks> blocks;
  std::size_t bytes = 0;
  bool of_hints = false;
  bool in_use = false;  ///< Its step is open.
};

/// A block's place in the order of eviction, lowest first.
struct EvictionRank {
  int group = 0;
  std::uint64_t stamp = 0;
  Block* block = nullptr;

  friend bool operator<(const EvictionRank& a, const EvictionRank& b) {
    return std::tie(a.group, a.stamp) < std::tie(b.group, b.stamp);
  }
};

/// Memory for some bytes of a tensor. The record lasts only while it has memory or is about to.
/// Overlapping blocks have separate memory, so that each is aligned and costs only its own size.
struct Block : ListHook<Block>, ListHook<KeptBlocks> {
  Block(Tensor& of, Side in, Extent bytes) : tensor(&of), range(bytes), side(in) {}

  Tensor* tensor;
  Extent range;
  std::size_t size = 0;  ///< Of its memory.
  std::byte* memory = nullptr;
  std::byte* data = nullptr;
  std::uint64_t changed_bytes = 0;  ///< How much of the tensor's contents exists only here.

  int leases = 0;  ///< With the calls that are waiting to become one.
  int recorded_leases = 0;
  int transfers = 0;  ///< To or from the tier below, all one way.
  int lent = 0;       ///< Copies within the host that read it.
  int awaited = 0;    ///< Queued copies to or from the device that will use this host block.
  int copies = 0;     ///< Those that the device has been given.
  int filling = 0;    ///< Those of them that write to it.

  Side side;
  BlockState state = BlockState::unplaced;
  Intent intent = Intent::cache;
  bool writer = false;
  bool resident = false;  ///< One of its `leases` is only there to keep its memory.
  bool alone =
      false;  ///< No other on its side has been loaded with its bytes since it claimed them.
  bool listed_dirty = false;
  bool fetched = false;                   ///< Since its last use.
  Direction direction = Direction::read;  ///< Of its latest transfer, as is the error.

  KeptBlocks* kept_by = nullptr;
  std::uint32_t hinted_at = 0;

  /// EvictionOrder's.
  struct {
    std::int8_t queue = -1;
    std::int8_t group = 0;
    std::uint16_t passed_over = 0;
    std::uint32_t entry = 0;
    std::uint64_t stamp = 0;
    std::set<EvictionRank>::iterator position;
    std::set<EvictionRank>::node_type node;  ///< While out of the queue, to return for free.
  } rank;

  std::optional<Error> error;
  void* transfer = nullptr;  ///< The tier's own record of the one that is running.

  bool leased() const { return leases > (resident ? 1 : 0); }
  bool placed() const { return state != BlockState::unplaced; }
  bool loading() const {
    return state == BlockState::loading || state == BlockState::loading_outdated;
  }
  bool current() const { return state == BlockState::current || state == BlockState::saving; }
  bool current_soon() const { return current() || state == BlockState::loading; }
  bool dirty() const { return changed_bytes != 0; }
  bool moving() const { return (transfers | lent | copies) != 0; }
  bool needed() const { return kept_by != nullptr || awaited != 0; }
  bool idle() const { return placed() && leases == 0 && !moving(); }
  bool failed(Direction way) const { return error && direction == way; }

  std::span<std::byte> bytes_of(Extent piece) const {
    return {data + (piece.offset - range.offset), piece.bytes};
  }

  // Transitions ---------------------------------------------------------------------------------

  void place() {
    data = memory;
    state = BlockState::outdated;
  }
  void unplace() {
    data = memory = nullptr;
    state = BlockState::unplaced;
  }
  /// Its holder is about to write all of it.
  void make_current() { state = BlockState::current; }

  void begin_transfer(Direction way) {
    error.reset();
    direction = way;
    state = way == Direction::read ? BlockState::loading
            : current()            ? BlockState::saving
                                   : BlockState::saving_outdated;
  }
  void end_transfer() {
    const bool whole = state == BlockState::saving || (state == BlockState::loading && !error);
    state = whole ? BlockState::current : BlockState::outdated;
  }

  void outdate() {
    if (state == BlockState::loading) state = BlockState::loading_outdated;
    if (state == BlockState::saving) state = BlockState::saving_outdated;
    if (state == BlockState::current) state = BlockState::outdated;
  }
};

}  // namespace spillway::detail
