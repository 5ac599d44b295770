#include "library/budget_keeper.hpp"

#include <csignal>
#include <thread>

#include <spillway/accel/cpu_accelerator.hpp>

#include "library/host.hpp"
#include "library/mapping.hpp"
#include "library/shares.hpp"
#include "shared/messages.hpp"

namespace spillway_llama {
namespace {

using namespace std::chrono_literals;
using spillway::format_bytes;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::uint64_t less(std::uint64_t bytes, std::uint64_t taken) {
  return bytes - std::min(bytes, taken);
}

const spillway::CpuAccelerator& machine() {
  static const auto& one = *new spillway::CpuAccelerator();
  return one;
}

std::uint64_t sum_of(const Ledger::Page& page, std::uint64_t Member::* field) {
  std::uint64_t sum = 0;
  for (const Member& member : page.members) sum += member.*field;
  return sum;
}

}  // namespace

BudgetKeeper::BudgetKeeper(std::uint64_t budget_bytes, const char* ledger_path)
    : is_automatic_(budget_bytes == 0), ledger_(ledger_path) {
  if (ledger_path != nullptr && !ledger_.is_shared()) {
    say("the launcher has ended or is out of reach, so this process has the budget to itself");
  }
  {
    const std::lock_guard shared(ledger_);
    self_ = &ledger_.page().members.at(ledger_.join());
    Totals& totals = ledger_.page().totals;
    if (!is_automatic_) totals.budget_bytes = totals.largest_budget_bytes = budget_bytes;
  }
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([this] { watch(); }).detach();
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void BudgetKeeper::add_mapped(std::uint64_t bytes) {
  Lock lock(mutex_);
  mapped_bytes_ += bytes;
  measure(0, running_graphs_ == 0);
  if (claim_least(lock)) return;
  const std::string why = too_small("streaming a model", least_bytes());
  mapped_bytes_ -= bytes;
  rebalance();
  throw std::runtime_error(why);
}

void BudgetKeeper::add_copied(std::uint64_t bytes) {
  Lock lock(mutex_);
  measure(0, running_graphs_ == 0);
  rebalance();
  // Before they are counted: an automatic budget takes counted copies for memory that it holds.
  if (least_bytes() + others_least_bytes_ + bytes <= budget_bytes_) {
    copied_bytes_ += bytes;
    if (claim_least(lock)) return;
    copied_bytes_ -= bytes;
    rebalance();
  }
  throw std::runtime_error("llama.cpp is about to copy " + format_bytes(bytes) +
                           " of weights into memory, which do not fit the budget of " +
                           format_bytes(budget_bytes_) + "; " + host::how_to_map() +
                           ", so that they can be streamed");
}

void BudgetKeeper::remove(std::uint64_t mapped_bytes, std::uint64_t copied_bytes) {
  const std::lock_guard lock(mutex_);
  mapped_bytes_ -= mapped_bytes;
  copied_bytes_ -= copied_bytes;
  if (mapped_bytes_ == 0) most_leased_bytes_ = 0;
  rebalance();
}

void BudgetKeeper::make_room(std::uint64_t bytes) {
  if (!is_automatic_ || bytes < 1_MiB) return;
  Lock lock(mutex_);
  no_growth_until_ = now() + 1;
  measure(bytes, false);
  claim_least(lock);
}

Store& BudgetKeeper::store() {
  if (Store* const made = store_) return *made;
  Lock lock(mutex_);
  measure(0, true);
  claim_least(lock);
  if (store_ != nullptr) return *store_;
  // Sized for the share that is due, which others may still hold.
  const std::uint64_t due = [&] {
    const std::lock_guard shared(ledger_);
    const auto& members = ledger_.page().members;
    return divide(budget_bytes_, members).at(static_cast<std::size_t>(self_ - members.data()));
  }();
  store_ = new Store(
      std::max(least_budget_bytes, less(std::min(due, 3 * mapped_bytes_), copied_bytes_)));
  return *store_;
}

bool BudgetKeeper::holds_everything() {
  const std::lock_guard lock(mutex_);
  return held_bytes_ >= wanted_bytes();
}

void BudgetKeeper::begin_graph(const Needs& needs) {
  Lock lock(mutex_);
  const double time = now();
  if (needs.host_growth_bytes >= 1_MiB || time >= no_growth_until_) {
    measure(needs.host_growth_bytes, running_graphs_ == 0 && time >= no_growth_until_);
    no_growth_until_ = time + 1;
  }
  const std::uint64_t before =
      std::exchange(most_leased_bytes_, std::max(most_leased_bytes_, needs.leased_bytes));
  if (!claim_least(lock)) {
    // Staging grows with the budget, and so do the pieces, to a 16th of it.
    const std::uint64_t needed = Store::budget_for(needs.leased_bytes) + copied_bytes_;
    const std::string why = too_small("'" + needs.largest_weight + "'", needed + needed / 16);
    most_leased_bytes_ = before;
    throw std::runtime_error(why);
  }
  if (!std::exchange(announced_, true)) announce();
  const std::uint64_t staging = store_.load()->staging_bytes();
  graph_ended_.wait(lock, [&] {
    return running_graphs_ == 0 ||
           staging + copied_bytes_ + admitted_bytes_ + needs.leased_bytes <= held_bytes_;
  });
  ++running_graphs_;
  admitted_bytes_ += needs.leased_bytes;
}

void BudgetKeeper::end_graph(const Needs& needs) {
  const std::lock_guard lock(mutex_);
  --running_graphs_;
  admitted_bytes_ -= needs.leased_bytes;
  graph_ended_.notify_all();
}

void BudgetKeeper::watch() {
  for (;; std::this_thread::sleep_for(100ms)) {
    try {
      const std::lock_guard lock(mutex_);
      if (mapped_bytes_ != 0) measure(0, false);
      rebalance();
    } catch (const std::exception& error) {
      say(std::string("cannot adjust the budget: ") + error.what());
      std::this_thread::sleep_for(10s);
    }
  }
}

void BudgetKeeper::announce() {
  say("streaming " + format_bytes(mapped_bytes_) + " of weights in a budget of " +
      format_bytes(budget_bytes_) +
      (is_automatic_ ? ", chosen from the memory that is available; it shrinks if that does" : "") +
      (others_least_bytes_ != 0 ? "; other processes share it" : ""));
  if (is_automatic_) return;
  const std::uint64_t available = machine().available_bytes() + copied_bytes_;
  if (std::min(budget_bytes_, wanted_bytes()) <= available) return;
  say("that is more than the " + format_bytes(available) +
      " that are available, so llama.cpp may be killed; pass a smaller --budget, or none");
}

std::string BudgetKeeper::too_small(const std::string& what, std::uint64_t needed_bytes) const {
  const std::uint64_t mebibytes = (needed_bytes + others_least_bytes_ + 1_MiB - 1) / 1_MiB;
  return "the budget of " + format_bytes(budget_bytes_) + " is too small for " + what +
         (others_least_bytes_ != 0 ? " beside the other processes that share it" : "") +
         (is_automatic_ ? "; free some memory or pass a smaller -c or -ub, so that it can be "
                        : "; pass --budget ") +
         std::to_string(mebibytes) + "MiB or more";
}

void BudgetKeeper::measure(std::uint64_t growth_bytes, bool may_grow) {
  if (!is_automatic_) return;
  const std::uint64_t all = machine().total_bytes();
  const std::uint64_t margin = 16_MiB + all / 32;
  // The program's code counts as available, but it would have to be read again and again.
  const std::uint64_t code = std::min(mapped_resident_bytes(), all / 16);

  const std::lock_guard shared(ledger_);
  ledger_.sweep();
  publish();
  Ledger::Page& page = ledger_.page();
  const std::uint64_t ours = machine().available_bytes() + sum_of(page, &Member::resident_bytes);
  const std::uint64_t fitting = less(ours, margin + code + growth_bytes);
  const std::uint64_t least = sum_of(page, &Member::least_bytes);
  if (ours < least + growth_bytes && !std::exchange(warned_, true)) {
    say("llama.cpp's own buffers need more than the " + format_bytes(ours) +
        " that are available, so it may be killed; pass a smaller -c, -ub or --cache-ram");
  }
  // Each change may cost a new plan, so small ones are passed over.
  std::uint64_t& budget = page.totals.budget_bytes;
  if (fitting + margin / 4 < budget || (may_grow && fitting > budget + margin / 2))
    budget = fitting;
  // The margin gives way before the model does.
  budget = std::max(budget, std::min(least, less(ours, growth_bytes)));
}

/// A share shrinks at once, and grows only into what no other process holds.
void BudgetKeeper::rebalance() {
  const std::lock_guard shared(ledger_);
  ledger_.sweep();
  Ledger::Page& page = ledger_.page();
  budget_bytes_ = page.totals.budget_bytes;
  self_->least_bytes = least_bytes();
  self_->wanted_bytes = wanted_bytes();
  others_least_bytes_ = sum_of(page, &Member::least_bytes) - self_->least_bytes;
  const std::uint64_t due =
      divide(budget_bytes_, page.members).at(static_cast<std::size_t>(self_ - page.members.data()));
  const std::uint64_t free =
      less(budget_bytes_, sum_of(page, &Member::held_bytes) - self_->held_bytes);
  held_bytes_ = std::min(due, std::max(free, held_bytes_));
  if (Store* const store = store_) {
    const std::uint64_t own =
        std::max(less(held_bytes_, copied_bytes_), store->staging_bytes() + admitted_bytes_);
    if (own != store->budget_bytes()) store->set_budget(own);
  }
  publish();
  self_->held_bytes = std::max(held_bytes_, self_->resident_bytes);
}

void BudgetKeeper::publish() {
  Ledger::Page& page = ledger_.page();
  Totals& totals = page.totals;
  if (const Store* const store = store_) {
    const spillway::StoreStats stats = store->stats();
    totals.bytes_read += stats.bytes_read - published_.bytes_read;
    totals.stall_seconds += stats.stall_seconds - published_.stall_seconds;
    totals.peak_bytes = std::max(totals.peak_bytes, stats.peak_bytes);
    for (std::size_t i = published_.io.fallbacks.size(); i < stats.io.fallbacks.size(); ++i) {
      say(stats.io.fallbacks[i]);
    }
    published_ = stats;
  }
  self_->resident_bytes =
      published_.used_bytes + published_.spare_bytes + std::min(copied_bytes_, held_bytes_);
  totals.peak_bytes = std::max(totals.peak_bytes, sum_of(page, &Member::resident_bytes));
  if (announced_ || copied_bytes_ != 0) {
    totals.largest_budget_bytes = std::max(totals.largest_budget_bytes, totals.budget_bytes);
  }
}

bool BudgetKeeper::claim_least(Lock& lock) {
  for (const double deadline = now() + 10; now() < deadline;) {
    bool others_yielded = false;
    {
      const std::lock_guard shared(ledger_);
      self_->active_at = now();
      const Ledger::Page& page = ledger_.page();
      others_yielded =
          sum_of(page, &Member::held_bytes) - self_->held_bytes <= page.totals.budget_bytes;
    }
    rebalance();
    if (least_bytes() + others_least_bytes_ > budget_bytes_) {
      measure(0, false);
      rebalance();
      if (least_bytes() + others_least_bytes_ > budget_bytes_) return false;
    }
    if (held_bytes_ >= least_bytes() && others_yielded) return true;
    lock.unlock();
    std::this_thread::sleep_for(10ms);
    lock.lock();
  }
  return false;
}

std::uint64_t BudgetKeeper::least_bytes() const {
  const Store* const store = store_;
  if (store == nullptr) return copied_bytes_ + (mapped_bytes_ == 0 ? 0 : least_budget_bytes);
  return copied_bytes_ + store->staging_bytes() + std::max(most_leased_bytes_, admitted_bytes_);
}

std::uint64_t BudgetKeeper::wanted_bytes() const {
  return mapped_bytes_ == 0 ? 0 : least_bytes() + mapped_bytes_ + mapped_bytes_ / 32;
}

}  // namespace spillway_llama
