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
    // Those that no earlier call has named come first.
    Report report;
    for_each_job(ticket, [&](Job& job) {
      if (!job.reported) report.add(job);
    });
    if (report.empty()) for_each_job(ticket, [&](Job& job) { report.add(job); });
    report.raise();
  }

  void flush() {
    queue_.drain();
    const std::lock_guard lock(mutex_);
    std::erase_if(failed_, [](const JobPtr& job) { return job->reported.load(); });
    Report report;
    for (const JobPtr& job : failed_) report.add(*job);
    report.raise();
    if (unlisted_) throw *std::exchange(unlisted_, {});
  }

 private:
  /// A key reads its older value once its failure is reported, so only those that the message names
  /// count as reported.
  class Report {
   public:
    bool empty() const { return named_.empty(); }
    void add(Job& job) {
      if (!job.error) return;
      if (named_.size() < most_named) return named_.push_back(&job);
      ++unnamed_;
    }
    void raise() const {
      if (empty()) return;
      const Error& first = *named_.front()->error;
      std::string message = first.what();
      for (std::size_t i = 1; i < named_.size(); ++i) {
        message += concat(i == 1 ? "; these failed too: " : ", ", named_[i]->label());
      }
      if (unnamed_ != 0) message += concat(", and ", unnamed_, " more, which the next call names");
      const Error error(first.code(), message, first.os_error());
      for (Job* job : named_) job->reported = true;
      throw Error(error);
    }

   private:
    static constexpr std::size_t most_named = 100;
    std::vector<Job*> named_;
    std::size_t unnamed_ = 0;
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
