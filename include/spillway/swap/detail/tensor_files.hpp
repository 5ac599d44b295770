#pragma once

#include <deque>
#include <filesystem>
#include <mutex>

#include <spillway/core/tensor_view.hpp>
#include <spillway/io/detail/replacement.hpp>
#include <spillway/swap/detail/ticket_office.hpp>
#include <spillway/swap/options.hpp>

namespace spillway::detail {

/// One raw file for each tensor, as DeepSpeed's swapper keeps them. Thread-safe.
class TensorFiles {
 public:
  TensorFiles(TransferQueue& queue, TicketOffice& tickets) : queue_(queue), tickets_(tickets) {}

  /// The file replaces any earlier one when it is whole.
  JobPtr write(const std::filesystem::path& path, const ConstTensorView& tensor,
               const TensorFileOptions& options) {
    const std::uint64_t padded = padded_bytes(tensor, options);
    return start(Direction::write, path, [&](Job& job) {
      const auto replacement = std::make_shared<Replacement>(path, queue_.policy());
      File& file = replacement->file();
      if (!file.direct()) queue_.note_buffered(file);
      job.owner = replacement;
      PartLimits limits = queue_.limits();
      limits.direct_bytes = 0;
      add_parts(job, file, 0, as_source(tensor.bytes()), limits);
      file.claim(round_up(padded, limits.alignment));
      job.finish = [this, made = replacement.get(), padded](Job& ended) {
        if (!ended.error) ended.attempt([&] { made->file().resize(padded), made->commit(); });
        tickets_.note_outcome(ended);
      };
    });
  }

  JobPtr read(const std::filesystem::path& path, const TensorView& tensor,
              const TensorFileOptions& options) {
    const std::uint64_t padded = padded_bytes(tensor, options);
    return start(Direction::read, path, [&](Job& job) {
      const auto opened = queue_.open(path, File::Mode::read);
      File& file = *opened;
      job.owner = opened;
      if (const auto size = file.size_bytes(); size != padded && size != tensor.size_bytes()) {
        fail(Errc::mismatch, "swap_in_files: ", file.name(), " has ", size, " bytes, but ",
             tensor.dtype().name(), to_string(tensor.shape()), " takes ", padded,
             "; check the shape and alignment_elements");
      }
      add_parts(job, file, 0, tensor.bytes(), queue_.limits());
      job.finish = [this](Job& ended) { tickets_.note_outcome(ended); };
    });
  }

 private:
  struct Use {
    std::string name;
    JobPtr job;
  };

  static constexpr std::size_t max_open_files = 128;

  static std::uint64_t padded_bytes(const ConstTensorView& tensor,
                                    const TensorFileOptions& options) {
    if (options.alignment_elements < 1 || options.alignment_elements > INT32_MAX) {
      fail(Errc::invalid_argument, "alignment_elements is ", options.alignment_elements,
           "; it must be positive and below 2^31");
    }
    const std::int64_t unit = options.alignment_elements;
    return tensor.dtype().bytes((tensor.shape().elements() + unit - 1) / unit * unit);
  }

  /// The same however the folder is spelled.
  static std::string identity(const std::filesystem::path& path) {
    struct stat folder{};
    ::stat((path.parent_path() / ".").c_str(), &folder);
    return concat(folder.st_dev, ':', folder.st_ino, '/', path.filename());
  }

  /// Once descriptors are few and any earlier write of the file has ended, submits the job that
  /// `plan(job)` opens it for.
  template <class Plan>
  JobPtr start(Direction direction, const std::filesystem::path& path, Plan plan) {
    const std::lock_guard lock(mutex_);
    const bool reading = direction == Direction::read;
    JobPtr job = make_job(direction, reading ? "swap_in_files" : "swap_out_files", path.native());
    while (!recent_.empty() && (recent_.size() >= max_open_files || recent_.front().job->done)) {
      const Use& use = recent_.front();
      queue_.wait(*use.job);
      if (use.job->error) failed_.push_back(use);
      recent_.pop_front();
    }
    std::erase_if(failed_, [](const Use& use) { return use.job->reported.load(); });
    const std::string name = identity(path);
    const auto follow = [&](const Use& use) {
      if (use.name != name || use.job->direction != Direction::write) return;
      queue_.wait(*use.job);
      if (reading && use.job->error && !use.job->reported) {
        throw with_context(*use.job->error, job->label());
      }
    };
    std::for_each(failed_.begin(), failed_.end(), follow);
    std::for_each(recent_.begin(), recent_.end(), follow);
    plan(*job);
    recent_.push_back({name, job});
    if (reading) {
      queue_.submit(job, Urgency::demand);
    } else {
      queue_.submit_staged(job, [](const Part& part) { part.copy_to_staging(); });
    }
    return job;
  }

  TransferQueue& queue_;
  TicketOffice& tickets_;
  std::mutex mutex_;
  std::deque<Use> recent_;
  std::vector<Use> failed_;  ///< Until reported, they keep a read from seeing the older file.
};

}  // namespace spillway::detail
