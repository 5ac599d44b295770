#include "library/store.hpp"

#include <spillway/store/tensor_store.hpp>

namespace spillway_llama {

struct Store::State : spillway::TensorStore<> {
  using TensorStore::TensorStore;
};

/// The drive's queue is deep, because ggml's threads spin on the cores that would refill it.
Store::Store(std::size_t budget_bytes)
    : state_(std::make_unique<State>(spillway::StoreOptions{
          .budget = budget_bytes, .io = {.request_bytes = 4_MiB, .in_flight_bytes = 32_MiB}})),
      piece_bytes_(std::clamp(budget_bytes / 32, 64_KiB, 8_MiB)) {}

Store::~Store() = default;

std::size_t Store::budget_for(std::size_t leased_bytes) { return State::budget_for(leased_bytes); }

TensorId Store::attach(const std::string& name, std::int64_t rows, std::size_t row_bytes,
                       const std::string& path, std::uint64_t offset) {
  // The kernels then see the same alignment as in the mapping, and nothing is moved after a read.
  return state_->attach(name, spillway::DType::u8, {rows, row_bytes}, path, offset,
                        {.alignment = 1});
}

TensorId Store::rows(TensorId id, std::int64_t first, std::int64_t count) const {
  return state_->rows(id, first, first + count);
}

void Store::erase(TensorId id) { state_->erase(id); }

spillway::Step Store::step(const std::string& name,
                           std::span<const spillway::StepAccess> declared) {
  return state_->step(name, declared);
}

spillway::ReadLease Store::read(TensorId id) { return state_->read(id); }

spillway::ReadLease Store::read_unplanned(TensorId id) {
  return state_->read(id, {.record = false});
}

void Store::prefetch(TensorId id) { state_->prefetch(id); }

bool Store::is_ready(TensorId id) { return state_->is_ready(id); }

void Store::gather_rows(TensorId id, std::span<const std::int64_t> rows, std::span<std::byte> to) {
  const spillway::Shape shape{rows.size(), to.size() / rows.size()};
  state_->gather_rows(id, rows, {to.data(), spillway::DType::u8, shape});
}

void Store::set_budget(std::size_t bytes) { state_->set_budget(bytes); }

std::size_t Store::budget_bytes() const { return state_->budget_bytes(); }

std::size_t Store::staging_bytes() const { return state_->reserved_bytes(); }

spillway::StoreStats Store::stats() const { return state_->stats(); }

}  // namespace spillway_llama
