#pragma once

#include <numeric>
#include <vector>

#include <spillway/comm/detail/together.hpp>
#include <spillway/comm/gather_values.hpp>
#include <spillway/comm/single_process.hpp>
#include <spillway/optim/options.hpp>

namespace spillway {

/// Has an optimizer take its norm and its decisions over a group that is wider than its store's,
/// such as a whole FSDP x TP mesh.
template <Communicator Comm>
class AllRanks {
 public:
  explicit AllRanks(const Comm& comm) : comm_(comm) {}

  double operator()(double own) const {
    const std::vector<double> terms = gather_values(comm_, own, "the gradient norm");
    return std::accumulate(terms.begin(), terms.end(), 0.0);
  }

  /// As the store's call of this name, which it replaces for the optimizer.
  template <class Work>
  std::vector<std::string> over_ranks(std::string_view label, Work work) const {
    return detail::together(comm_, label, work);
  }

 private:
  Comm comm_;
};

static_assert(RankSum<AllRanks<SingleProcess>>);

}  // namespace spillway
