#pragma once

#include <spillway/store/detail/step/hold.hpp>
#include <spillway/store/detail/step/step_runner.hpp>
#include <spillway/store/detail/tier/growing.hpp>

namespace spillway::detail {

/// The memory under one budget, with its plans, and the calls that may have to wait for it. `call`
/// is the StoreCall that holds the lock.
template <class Pool, class Transfers>
class PlannedTier : public Residency<Pool, Transfers> {
  using Tier = Residency<Pool, Transfers>;

 public:
  PlannedTier(Budget limits, Catalog& tensors, Pool& memory, Transfers& below, TierStats& figures,
              std::uint64_t slack_bytes)
      : Tier(limits, tensors, memory, below, figures), steps(*this, slack_bytes) {}

  StepRunner<Tier> steps;

  /// `prepare(hold)` makes the leased block ready. If it throws, no contents have changed.
  template <class Prepare>
  Hold acquire(const Range& range, Mode mode, HostAccess access, Prepare prepare) {
    range.tensor->check_free(range.bytes(), mode, access.pending, name_of(mode));
    Block& block = this->lease(range, mode);
    Hold hold{.block = &block, .slice = range.slice, .mode = mode};
    try {
      OpenStep* const step = steps.current();
      const Clock::time_point paused =
          step != nullptr ? step->recorder.pause() : Clock::time_point{};
      hold.mark = steps.note_access(step, block, mode, access.record);
      const bool waits = !Tier::ready(block, mode);
      prepare(hold);
      const bool fetched = std::exchange(block.fetched, false);
      if (fetched && !hold.mark && step != nullptr && steps.current() == step) {
        step->recorder.note_unplanned_bytes(block.range.bytes);
        if (waits) step->recorder.resume_after_unplanned(paused);
      }
      if (mode != Mode::read) this->claim(block), ++block.tensor->write_count;
      if (Growth* growth = block.tensor->growth.get()) {
        if (mode != Mode::read)
          growth->written_end = std::max(growth->written_end, block.range.end());
        if (mode != Mode::overwrite) join_pieces(*this, block);
      }
      steps.fetch_ahead();
    } catch (...) {
      steps.note_release(block, hold.mark);
      Tier::release(block);
      throw;
    }
    this->order.note_use(block, !access.record);
    steps.note_memory();
    return hold;
  }

  template <class Call>
  void make_ready(Block& block, Mode mode, Call& call) {
    if (Tier::ready(block, mode)) return;
    Turn turn(this->write_failures());
    bool hastened = false;
    call.wait([&] { return label_of(block); },
              [&] {
                this->prepare(block, mode, turn);
                if (Tier::ready(block, mode)) return true;
                if (!block.placed()) return false;
                if (!std::exchange(hastened, true)) this->transfers.hasten(block);
                steps.fetch_ahead();
                return false;
              });
  }

  void release(const Hold& hold) noexcept {
    if (hold.mode != Mode::read) ++hold.block->tensor->write_count;
    steps.note_release(*hold.block, hold.mark);
    Tier::release(*hold.block);
  }

  /// Leases a range for reading, with memory that the caller fills. It is never written out, and
  /// reads show what it holds until `release_blank`.
  template <class Call>
  Hold acquire_blank(const Range& range, Call& call) {
    Block& block = this->lease(range, Mode::read);
    try {
      make_ready(block, Mode::overwrite, call);
    } catch (...) {
      Tier::release(block);
      throw;
    }
    block.make_current();
    steps.note_memory();
    return {.block = &block, .slice = range.slice};
  }
  void release_blank(const Hold& hold) noexcept {
    release(hold);
    this->evict(*hold.block);
  }

  template <class Call>
  void reserve(std::size_t bytes, Call& call) {
    this->add_reservation(bytes);
    try {
      Turn turn(this->write_failures());
      call.wait([] { return "reserve"; }, [&] { return this->placement.vacate(bytes, turn); });
    } catch (...) {
      this->remove_reservation(bytes, false);
      throw;
    }
    steps.note_memory();
  }

  /// Evicts what no longer fits, and leaves the rest to `keep_shrinking`. If it throws, the budget
  /// is as it was.
  template <class Call>
  void set_budget(std::size_t bytes, Call& call) {
    Budget& limits = this->budget;
    const std::size_t least =
        limits.set_aside_bytes + limits.reservation_bytes + this->resident_bytes();
    if (bytes < least) {
      fail(Errc::over_budget, "a budget of ", bytes, " bytes is too small: staging, reservations ",
           "and resident tensors take ", least);
    }
    const std::size_t before = std::exchange(limits.total_bytes, bytes);
    try {
      const Turn turn(this->write_failures());
      call.wait([] { return "set_budget"; }, [&] { return this->placement.shed(&turn); });
    } catch (...) {
      limits.total_bytes = std::max(before, limits.total_bytes);
      keep_shrinking(true);
      throw;
    }
  }
  void keep_shrinking(bool anyway = false) noexcept {
    if (!anyway && !this->shrinking()) return;
    on_failure([&] { this->placement.shed(nullptr); }, [](const Error&) {});
  }

  /// Writes back what is dirty and not leased for writing. Returns a failure, if there was any.
  template <class Call>
  std::optional<Error> flush(Call& call) {
    struct Item {
      TensorId tensor;
      Extent range;
      bool started = false;
    };
    std::vector<Item> items;
    if (!this->transfers.can_write()) return {};
    this->dirty_blocks().for_each([&](const Block& block) {
      items.push_back({Catalog::id_of(Range::whole(*block.tensor)), block.range});
    });
    std::optional<Error> failure;
    const auto ended = [&](Item& item) {
      Tensor* const tensor = this->catalog.try_get(item.tensor).tensor;
      Block* const block = tensor == nullptr ? nullptr : this->find(*tensor, item.range);
      if (block == nullptr || !block->dirty() || block->writer) return true;
      if (block->filling != 0 || block->transfers != 0) return false;
      if (!std::exchange(item.started, true)) this->write_back(*block);
      if (block->transfers == 0 && block->failed(Direction::write)) failure = block->error;
      return block->transfers == 0;
    };
    for (std::size_t i = 0; i < items.size(); ++i) {
      ended(items[i]);
      if (i % 1024 == 1023) call.run_work();
    }
    for (Item& item : items) call.wait([] { return "flush"; }, [&] { return ended(item); });
    return failure;
  }

  /// Call when a range's contents are dead, or only on the other side.
  void forget(Tensor& tensor, Extent range) noexcept {
    steps.note_discard(tensor, range);
    this->outdate(tensor, range);
  }
};

}  // namespace spillway::detail
