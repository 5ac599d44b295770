#pragma once

#include <deque>
#include <mutex>

#include <spillway/io/detail/transfer_queue.hpp>
#include <spillway/swap/ticket.hpp>

namespace spillway::detail {

/// Issues tickets, and sees to it that a failure in the background reaches the caller.
class TicketOffice {
 public:
  explicit TicketOffice(TransferQueue& queue) : queue_(queue) {}

  /// A ticket to which adding that many jobs does not throw, which would lose track of one.
  static Ticket with_room(std::size_t jobs) {
    Ticket ticket;
    if (jobs > 1) ticket.rest_.reserve(jobs - 1);
    return ticket;
  }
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
    if (!with_memory([&] { failed_.push_back(job.shared_from_this()); })) unlisted_ = job.error;
  }

  bool is_done(const Ticket& ticket) {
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
    const std::optional<Error> unlisted = std::exchange(unlisted_, {});
    lock.unlock();
    Report report;
    for (const JobPtr& job : failed) {
      if (!job->reported) report.add(*job);
    }
    if (unlisted && report.first == nullptr) report.first = &*unlisted;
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
  std::optional<Error> unlisted_;  ///< A failure that there was no memory to list.
};

}  // namespace spillway::detail
