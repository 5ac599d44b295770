#include "library/store.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include <spillway/store/tensor_store.hpp>

namespace spillway_llama {
namespace {

/// ggml's threads spin on every core. Since Linux 6.12, a thread that asks for short time slices
/// gets a core as soon as it wakes, and the threads that it starts inherit that.
void ask_for_short_slices() {
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes{};
  if (std::getenv("X_NOSLICE")) return;
  if (::syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime_ns = 100'000;
  ::syscall(SYS_sched_setattr, 0, &attributes, 0);
}
std::size_t X(const char* n, std::size_t d) { return std::getenv(n) ? std::stoul(std::getenv(n)) : d; }

}  // namespace

struct Store::State : spillway::TensorStore<> {
  using TensorStore::TensorStore;
};

Store::Store(std::size_t budget_bytes) : piece_bytes_(piece_bytes_for(budget_bytes)) {
  state_ = std::async(std::launch::async, [&] {
             ask_for_short_slices();
             return std::make_unique<State>(spillway::StoreOptions{.budget = budget_bytes, .io = {.request_bytes = X("X_REQ", 4096) << 10, .in_flight_bytes = X("X_FLIGHT", 24) << 20}}, spillway::PrefetchScheduler<>(spillway::SchedulerOptions{.effort = double(X("X_EFFORT", 100)) / 100}));
           }).get();
}

Store::~Store() = default;

std::size_t Store::piece_bytes_for(std::size_t budget_bytes) {
  return std::clamp(budget_bytes / 32, 64_KiB, X("X_PIECE", 8) << 20);
}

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
