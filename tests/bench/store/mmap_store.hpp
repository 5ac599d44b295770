// The rival: the same calls as a store, on a mapped file, with the kernel doing the paging.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <deque>
#include <map>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/store/tensor_store.hpp>

namespace bench {

/// It keeps a real store, whose tensors it never leases, for the names, shapes and ids.
class MmapStore : public spillway::TensorStore<> {
 public:
  struct Lease {
    spillway::TensorView tensor;
    const spillway::TensorView& view() const { return tensor; }
  };
  struct Step {
    void finish() {}
  };

  /// `file` is one safetensors file, with its data aligned.
  MmapStore(const std::filesystem::path& file, int advice)
      : TensorStore({.budget = spillway::unlimited}), bytes_(std::filesystem::file_size(file)) {
    const int fd = ::open(file.c_str(), O_RDONLY | O_CLOEXEC);
    mapping_ = ::mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, fd, 0);
    ::close(fd);
    if (mapping_ == MAP_FAILED) throw std::runtime_error("cannot map " + file.string());
    ::madvise(mapping_, bytes_, advice);
    for (const auto& tensor : spillway::attach_safetensors(*this, file).tensors) {
      starts_[tensor.name] = static_cast<std::byte*>(mapping_) + tensor.offset;
    }
  }
  MmapStore(const MmapStore&) = delete;
  MmapStore& operator=(const MmapStore&) = delete;
  ~MmapStore() { ::munmap(mapping_, bytes_); }

  spillway::TensorId create(const std::string& name, spillway::DType dtype, spillway::Shape shape) {
    starts_[name] = created_.emplace_back(dtype.bytes(shape.elements())).data();
    return TensorStore::create(name, dtype, shape);
  }

  Lease read(spillway::TensorId id, const Access& = {}) {
    const spillway::TensorInfo tensor = info(id);
    return {
        {starts_.at(tensor.name) + tensor.dtype.bytes(tensor.first_row * tensor.shape.elements(1)),
         tensor.dtype, tensor.shape}};
  }
  Lease update(spillway::TensorId id) { return read(id); }
  void prefetch(spillway::TensorId) {}
  Step step(std::string_view) { return {}; }

 private:
  void* mapping_;
  std::size_t bytes_;
  std::map<std::string, std::byte*> starts_;
  std::deque<std::vector<std::byte>> created_;
};

}  // namespace bench
