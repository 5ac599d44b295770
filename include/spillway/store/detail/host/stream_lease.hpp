#pragma once

#include <spillway/store/detail/host/host_store.hpp>

namespace spillway::detail {

/// Stands for the store in a lease of an accelerator that computes in host memory, but later than
/// it is asked to. The lease ends only when its stream has caught up.
template <class Acc>
class StreamLease : public std::enable_shared_from_this<StreamLease<Acc>> {
 public:
  StreamLease(HostStore& store, const Acc& acc, const typename Acc::Stream& stream)
      : store_(store.shared_from_this()), acc_(acc), stream_(stream) {}

  const ForkGuard& process() const { return store_->process(); }

  void release(const Hold& hold, bool abandoned) noexcept {
    // Work that has failed may have written anything.
    on_failure([&] { acc_.synchronize(stream_); },
               [&](const Error&) { abandoned = hold.mode != Mode::read; });
    store_->release(hold, abandoned);
  }
  Hold copy(const Hold& hold) {
    acc_.synchronize(stream_);
    return store_->copy(hold);
  }

 private:
  std::shared_ptr<HostStore> store_;
  Acc acc_;
  typename Acc::Stream stream_;
};

}  // namespace spillway::detail
