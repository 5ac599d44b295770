// The few MPI calls that MpiComm makes, none of which waits for another rank without a limit.
#pragma once

// Only the C API is used, so nothing has to link the old C++ bindings.
#pragma push_macro("OMPI_SKIP_MPICXX")
#pragma push_macro("MPICH_SKIP_MPICXX")
#undef OMPI_SKIP_MPICXX
#undef MPICH_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>
#pragma pop_macro("OMPI_SKIP_MPICXX")
#pragma pop_macro("MPICH_SKIP_MPICXX")

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <spillway/core/error.hpp>
#include <spillway/core/timer.hpp>

namespace spillway::detail {

inline void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int size = 0;
  MPI_Error_string(code, text.data(), &size);
  fail(Errc::communication, call, " failed: ", text.data());
}

inline bool mpi_is_running() noexcept {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

inline bool mpi_test(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

/// Spins while an answer is likely soon, and then leaves the core to whoever is late.
inline void back_off(double idle_seconds) {
  if (idle_seconds > 5e-3) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  } else if (idle_seconds > 20e-6) {
    std::this_thread::yield();
  }
}

/// A private duplicate of the user's communicator. Every group split from it shares it under tags
/// of its own, because MPI's ways to split cannot time out.
class MpiWorld {
 public:
  static constexpr int tags_per_group = 3;

  MpiWorld(MPI_Comm comm, double timeout_seconds) {
    if (!mpi_is_running()) {
      fail(Errc::invalid_argument,
           "MpiComm: MPI is not running; first call MPI_Init_thread with MPI_THREAD_FUNNELED");
    }
    int inter = 0;
    if (comm != MPI_COMM_NULL) check_mpi(MPI_Comm_test_inter(comm, &inter), "MPI_Comm_test_inter");
    if (comm == MPI_COMM_NULL || inter != 0) {
      fail(Errc::invalid_argument, "MpiComm: it needs an intra-communicator that holds this rank");
    }
    auto copy = std::make_unique<MPI_Comm>();
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(comm, copy.get(), &request), "MPI_Comm_idup");
    for (const Timer timer; !mpi_test(request); back_off(timer.seconds())) {
      if (timer.seconds() <= timeout_seconds) continue;
      [[maybe_unused]] const MPI_Comm* const left_to_mpi = copy.release();
      fail(Errc::communication, "MpiComm: not every rank constructed one within ", timeout_seconds,
           " s; look for a rank that died or hangs, or raise timeout_seconds");
    }
    comm_ = *copy;
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
    int* limit = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&limit), &found);
    if (found != 0) tag_limit_ = *limit;
  }
  MpiWorld(const MpiWorld&) = delete;
  MpiWorld& operator=(const MpiWorld&) = delete;
  ~MpiWorld() {
    if (!strays_ && mpi_is_running()) MPI_Comm_free(&comm_);
  }

  MPI_Comm comm() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The first of the tags on which this rank receives for a new group. The first group has 0.
  int take_tags() {
    const std::int64_t first = next_tag_ += tags_per_group;
    if (first + tags_per_group > tag_limit_) {
      fail(Errc::communication, "split: this MPI has tags for only ", tag_limit_ / tags_per_group,
           " groups; keep groups for longer, or construct another MpiComm");
    }
    return static_cast<int>(first);
  }

  /// Messages may be left that nobody will receive. MPI could hand them to a later communicator if
  /// this one were freed, so it never is.
  void note_strays() { strays_ = true; }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int tag_limit_ = 32767;
  std::atomic<std::int64_t> next_tag_ = 0;
  std::atomic<bool> strays_ = false;
};

/// Messages between two ranks on one lane are matched in order.
enum class MpiLane { header, data, notice };

/// A group's way to its members, numbered as in the group.
struct MpiLink {
  struct Member {
    int world_rank = 0;
    int first_tag = 0;
  };

  std::shared_ptr<MpiWorld> world;
  std::vector<Member> members;
  std::size_t rank = 0;

  MPI_Request send(std::size_t peer, MpiLane lane, std::span<const std::byte> bytes) const {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE,
                        members[peer].world_rank, tag(peer, lane), world->comm(), &request),
              "MPI_Isend");
    return request;
  }

  MPI_Request receive(std::size_t peer, MpiLane lane, std::span<std::byte> bytes) const {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE,
                        members[peer].world_rank, tag(rank, lane), world->comm(), &request),
              "MPI_Irecv");
    return request;
  }

  /// A member whose message is waiting on the lane.
  std::optional<std::size_t> probe(MpiLane lane) const {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag(rank, lane), world->comm(), &found, &status),
              "MPI_Iprobe");
    for (std::size_t peer = 0; found != 0 && peer < members.size(); ++peer) {
      if (members[peer].world_rank == status.MPI_SOURCE) return peer;
    }
    return std::nullopt;
  }

  int tag(std::size_t receiver, MpiLane lane) const {
    return members[receiver].first_tag + static_cast<int>(lane);
  }
};

}  // namespace spillway::detail
