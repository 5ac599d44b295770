// A store behind C functions, for peers_test.py. `versioned` picks the kind of managed tensor.
#include <cstdio>
#include <cstring>
#include <string>

#include <spillway/core/dlpack.hpp>
#include <spillway/store/tensor_store.hpp>

namespace {

using namespace spillway;

#ifdef DLPACK_MAJOR_VERSION
using Newest = DLManagedTensorVersioned;
#else
using Newest = DLManagedTensor;
#endif

struct Bridge {
  TensorStore<> store{{.budget = 8_MiB}};
  std::string error;

  /// What `action` returns, or null with `error` set.
  template <class Action>
  const void* attempt(Action action) {
    try {
      return action();
    } catch (const Error& failure) {
      error = failure.what();
      return nullptr;
    }
  }
};

template <class Lease>
const void* exported(Lease lease, bool versioned) {
  if (versioned) return to_dlpack<Newest>(std::move(lease)).release();
  return to_dlpack(std::move(lease)).release();
}

}  // namespace

extern "C" {

bool has_versioned() { return !std::is_same_v<Newest, DLManagedTensor>; }
Bridge* open_bridge() { return new Bridge; }
const char* last_error(Bridge* bridge) { return bridge->error.c_str(); }

/// Stores a copy of a peer's tensor, and returns the address at which it saw that.
const void* put(Bridge* bridge, const char* name, void* managed, bool versioned) {
  return bridge->attempt([&] {
    const auto tensor = versioned ? DlpackTensor(static_cast<Newest*>(managed))
                                  : DlpackTensor(static_cast<DLManagedTensor*>(managed));
    const ConstTensorView view = tensor.view();
    const auto lease =
        bridge->store.overwrite(bridge->store.create(name, view.dtype(), view.shape()));
    std::memcpy(lease.bytes().data(), view.data(), view.size_bytes());
    return view.data();
  });
}

const void* lend(Bridge* bridge, const char* name, bool writable, bool versioned) {
  return bridge->attempt([&] {
    const TensorId id = bridge->store.find(name);
    return writable ? exported(bridge->store.update(id), versioned)
                    : exported(bridge->store.read(id), versioned);
  });
}

/// Where a tensor is now, or null if it is leased for writing.
const void* address_of(Bridge* bridge, const char* name) {
  return bridge->attempt([&] {
    const auto lease = bridge->store.read(bridge->store.find(name));
    return lease.bytes().data();
  });
}
}
