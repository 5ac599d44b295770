#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include <spillway/version.hpp>

namespace spillway::detail {

/// A list that allocates only for a second element. Small tensors have one part and one chunk, and
/// an allocation that another thread frees costs about as much as copying them.
template <class T>
class OneOrMore {
 public:
  void reserve(std::size_t count) {
    if (count > 1) more_.reserve(count);
  }
  /// Changes nothing if it throws.
  void push_back(T value) {
    if (size_ == 1) {
      more_.reserve(2);
      more_.push_back(std::move(one_));
    }
    if (size_ == 0) {
      one_ = std::move(value);
    } else {
      more_.push_back(std::move(value));
    }
    ++size_;
  }

  template <class Condition>
  void erase_if(Condition condition) {
    if (size_ > 1) {
      size_ -= std::erase_if(more_, condition);
      if (size_ != 1) return;
      one_ = std::move(more_.front());
      more_ = std::vector<T>();
    } else if (size_ == 1 && condition(one_)) {
      one_ = {};
      size_ = 0;
    }
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return size_ > 1 ? more_.data() : &one_; }
  const T* begin() const { return size_ > 1 ? more_.data() : &one_; }
  T* end() { return begin() + size_; }
  const T* end() const { return begin() + size_; }
  T& back() { return end()[-1]; }
  T& operator[](std::size_t i) { return begin()[i]; }
  const T& operator[](std::size_t i) const { return begin()[i]; }

 private:
  std::size_t size_ = 0;
  T one_{};
  std::vector<T> more_;
};

}  // namespace spillway::detail
