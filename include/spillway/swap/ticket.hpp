#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include <spillway/io/detail/transfer_queue.hpp>

namespace spillway {

namespace detail {
class TicketOffice;
}

/// Stands for the transfers that one call started. It may be copied, dropped, or kept after its
/// swapper has gone. A default one is complete.
class Ticket {
  friend detail::TicketOffice;
  const detail::TicketOffice* office_ = nullptr;
  detail::JobPtr first_;
  std::vector<detail::JobPtr> rest_;
};

namespace detail {

/// Issues tickets, and sees to it that a failure in the background reaches the caller.
class TicketOffice {
 public:
  explicit TicketOffice(TransferQueue& queue) : queue_(queue) {}

  void add(Ticket& ticket, JobPtr job) const {
    ticket.office_ = this;
    if (ticket.first_) return ticket.rest_.push_back(std::move(job));
    ticket.first_ = std::move(job);
  }
  Ticket issue(JobPtr job) const {
    Ticket ticket;
    add(ticket, std::move(job));
    return ticket;
  }

  /// Every job's `finish` calls this.
  void note_outcome(Job& job) {
    if (!job.error) return;
    const std::lock_guard lock(mutex_);
    while (!failed_.empty() && failed_.front()->reported) failed_.pop_front();
    failed_.push_back(job.shared_from_this());
  }

  bool done(const Ticket& ticket) {
    bool all = true;
    for_each_job(ticket, [&](const Job& job) { all = all && job.done; });
    if (!all) queue_.send_held();
    return all;
  }

  /// Waits for the whole ticket, whatever fails, so that its memory is free on return.
  void settle(const Ticket& ticket) {
    for_each_job(ticket, [&](const Job& job) { queue_.wait(job); });
  }

  void wait(const Ticket& ticket) {
    settle(ticket);
    Report report;
    for_each_job(ticket, [&](Job& job) { report.add(job); });
    report.raise();
  }

  void flush() {
    queue_.drain();
    std::unique_lock lock(mutex_);
    const std::deque<JobPtr> failed = std::exchange(failed_, {});
    lock.unlock();
    Report report;
    for (const JobPtr& job : failed) {
      if (!job->reported) report.add(*job);
    }
    report.raise();
  }

 private:
  struct Report {
    const Error* first = nullptr;
    std::size_t others = 0;

    void add(Job& job) {
      if (!job.error) return;
      job.reported = true;
      if (first != nullptr) ++others;
      if (first == nullptr) first = &*job.error;
    }
    void raise() const {
      if (first == nullptr) return;
      const std::string more = others == 0 ? "" : concat(" (and ", others, " more failed)");
      throw Error(first->code(), first->what() + more, first->os_error());
    }
  };

  template <class Visit>
  void for_each_job(const Ticket& ticket, Visit visit) const {
    if (!ticket.first_) return;
    if (ticket.office_ != this) fail(Errc::invalid_argument, "this ticket is another swapper's");
    visit(*ticket.first_);
    for (const JobPtr& job : ticket.rest_) visit(*job);
  }

  TransferQueue& queue_;
  std::mutex mutex_;
  std::deque<JobPtr> failed_;
};

}  // namespace detail
}  // namespace spillway
