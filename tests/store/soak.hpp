// Four threads that use every call of one store, for as long as asked.
#pragma once

#include <array>
#include <atomic>
#include <random>
#include <thread>

#include "support/store.hpp"

namespace spillway::test {

class Soak {
 public:
  std::atomic<std::size_t> wrong = 0;

  Soak() {
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      const std::string name = std::to_string(i);
      workers_[i] = {store_.create("table " + name, DType::i64, {rows, width}),
                     store_.create_growing("cache " + name, DType::i64, {0, width}),
                     std::vector<std::int64_t>(rows), std::mt19937(i)};
    }
  }

  void run(std::size_t accesses) {
    std::vector<std::jthread> threads;
    for (Worker& worker : workers_) {
      threads.emplace_back([&] {
        for (std::size_t done = 0; done < accesses / workers_.size(); done += step_accesses)
          step(worker);
      });
    }
  }
  bool within_budget() const { return store_.stats().peak_bytes <= budget; }

 private:
  static constexpr std::size_t budget = 2_MiB;
  static constexpr std::int64_t rows = 4096;
  static constexpr std::int64_t width = 64;
  static constexpr std::size_t step_accesses = 50;

  struct Worker {
    TensorId table, cache;
    std::vector<std::int64_t> values;  ///< The first element of each row.
    std::mt19937 random;
    std::int64_t cached = 0;
    std::size_t steps = 0;
  };

  void step(Worker& worker) {
    const std::size_t number = worker.steps++;
    const std::string name =
        number % 2 == 0 ? "often" : detail::concat(number, " at ", worker.random());
    const std::array declared{StepAccess{store_.rows(worker.table, 0, 4)}};
    const auto open = store_.step(name, std::span(declared).first(number % 3 == 0 ? 1 : 0));
    if (number % 64 == 0) store_.set_budget(budget - worker.random() % (budget / 2));
    for (std::size_t i = 0; i < step_accesses; ++i) access(worker);
    if (number % 32 != 31) return;
    std::jthread([&] { open.join(), access(worker); }).join();
    try {
      wrong += store_.estimate("often", budget / 2).peak_bytes > budget / 2;
    } catch (const Error& error) {  // Its name may have been forgotten.
      wrong += error.code() != Errc::invalid_argument;
    }
  }

  void access(Worker& worker) {
    auto& random = worker.random;
    const auto first = static_cast<std::int64_t>(random() % (random() % 8 == 0 ? rows - 4 : 64));
    const TensorId id =
        store_.rows(worker.table, first, first + 1 + static_cast<std::int64_t>(random() % 4));
    std::int64_t& value = worker.values[static_cast<std::size_t>(first)];
    const auto kind = random() % 64;
    std::array<std::int64_t, width> row{};
    if (kind < 48) {
      const auto lease = store_.read(id, {.record = kind < 24});
      wrong += lease.view().as<std::int64_t>()[0] != value;
    } else if (kind < 58) {
      const auto lease = store_.update(id);
      wrong += std::exchange(lease.view().as<std::int64_t>()[0], value + 1) != value;
      ++value;
    } else if (kind < 60) {
      if (!store_.is_ready(id)) store_.prefetch(id);
    } else if (kind == 60) {
      store_.gather_rows(worker.table, {&first, 1}, {row.data(), DType::i64, {1, width}});
      wrong += row[0] != value;
    } else if (kind == 61) {
      store_.set_resident(id, true);
      store_.set_resident(id, false);
    } else if (kind == 62) {
      const std::string prefix = detail::concat("scratch ", &worker - workers_.data(), '/');
      fill(store_,
           store_.create(detail::concat(prefix, random()), DType::u8, {1 + random() % 20'000}), 0);
      store_.erase_all(prefix);
    } else {
      grow(worker);
    }
  }

  void grow(Worker& worker) {
    const std::int64_t count = worker.cached = worker.cached % 100 + 1;
    store_.resize(worker.cache, count);
    {
      const auto lease = store_.overwrite(store_.rows(worker.cache, count - 1, count));
      std::ranges::fill(lease.view().as<std::int64_t>(), count);
    }
    const auto lease = store_.read(worker.cache);
    const auto all = lease.view().as<std::int64_t>();
    wrong += all[all.size() / 2] != count / 2 + 1 || all.back() != count;
  }

  TempDir dir_;
  TensorStore<> store_{{.budget = budget, .swap_dirs = {dir_.path()}}};
  std::array<Worker, 4> workers_;
};

}  // namespace spillway::test
