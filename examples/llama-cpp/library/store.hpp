#pragma once

#include <memory>
#include <span>
#include <string>

#include <spillway/core/bytes.hpp>
#include <spillway/store/lease.hpp>
#include <spillway/store/types.hpp>

namespace spillway_llama {

using spillway::TensorId;
using namespace spillway::literals;

/// The calls of `spillway::TensorStore` that are used here, so that only one file compiles it.
class Store {
 public:
  explicit Store(std::size_t budget_bytes);
  ~Store();

  /// The size to which weights are cut, which goes by the first budget.
  std::size_t piece_bytes() const { return piece_bytes_; }
  static std::size_t budget_for(std::size_t leased_bytes);

  TensorId attach(const std::string& name, std::int64_t rows, std::size_t row_bytes,
                  const std::string& path, std::uint64_t offset);
  TensorId rows(TensorId id, std::int64_t first, std::int64_t count) const;
  void erase(TensorId id);

  spillway::Step step(const std::string& name, std::span<const spillway::StepAccess> declared);
  spillway::ReadLease read(TensorId id);
  /// For what the data chooses, which no plan can foresee.
  spillway::ReadLease read_unplanned(TensorId id);
  void prefetch(TensorId id);
  bool is_ready(TensorId id);
  void gather_rows(TensorId id, std::span<const std::int64_t> rows, std::span<std::byte> to);

  void set_budget(std::size_t bytes);
  std::size_t budget_bytes() const;
  std::size_t staging_bytes() const;
  spillway::StoreStats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
  std::size_t piece_bytes_;
};

}  // namespace spillway_llama
