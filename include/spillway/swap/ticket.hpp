#pragma once

#include <memory>
#include <vector>

#include <spillway/version.hpp>

namespace spillway {

namespace detail {
struct Job;
class TicketOffice;
}  // namespace detail

/// Stands for the transfers that one call started. It may be copied, dropped, or kept after its
/// swapper has gone. A default one is complete.
class Ticket {
  friend class detail::TicketOffice;
  const void* office_ = nullptr;
  std::shared_ptr<detail::Job> first_;
  std::vector<std::shared_ptr<detail::Job>> rest_;
};

}  // namespace spillway
