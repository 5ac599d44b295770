#pragma once

#include <cstddef>
#include <vector>

namespace spillway::detail {

/// A list that allocates only for a second element. Small tensors have one part and one chunk, and
/// an allocation that another thread frees costs about as much as copying them.
template <class T>
class OneOrMore {
 public:
  void reserve(std::size_t count) {
    if (count > 1) more_.reserve(count);
  }
  void push_back(const T& value) {
    if (size_ == 0) one_ = value;
    if (size_ == 1) more_.push_back(one_);
    if (size_ >= 1) more_.push_back(value);
    ++size_;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return size_ > 1 ? more_.data() : &one_; }
  const T* begin() const { return size_ > 1 ? more_.data() : &one_; }
  T* end() { return begin() + size_; }
  const T* end() const { return begin() + size_; }
  T& operator[](std::size_t i) { return begin()[i]; }
  const T& operator[](std::size_t i) const { return begin()[i]; }

 private:
  std::size_t size_ = 0;
  T one_{};
  std::vector<T> more_;
};

}  // namespace spillway::detail
