#pragma once

#include <array>
#include <chrono>
#include <map>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <spillway/store/detail/tier/tensor.hpp>

namespace spillway::detail {

/// A store's tensors, by name and by id. No memory, locks or I/O.
class Catalog {
 public:
  /// Changes nothing if it throws. Without `named`, only the caller can find the tensor.
  Tensor& add(std::string_view name, const TensorSpec::Form& form, bool named = true) {
    if (named) check_unused(name);
    auto spec = spec_for(name, form);
    if (free_slots_.empty()) {
      if (free_slots_.capacity() <= slots_.size()) free_slots_.reserve(2 * slots_.size() + 16);
      slots_.emplace_back();
      free_slots_.push_back(static_cast<std::uint32_t>(slots_.size() - 1));
    }
    auto tensor = std::make_unique<Tensor>(std::move(spec), ++last_serial_, free_slots_.back());
    std::size_t& alike = counts_by_size_[tensor->bytes];
    if (named) by_name_.emplace(tensor->spec->name, tensor.get());
    ++alike;
    free_slots_.pop_back();
    return *(slots_[tensor->slot] = std::move(tensor));
  }

  void alias(std::string_view name, Tensor& tensor) {
    check_unused(name);
    const auto kept = aliases_.emplace(&tensor, name);
    try {
      by_name_.emplace(kept->second, &tensor);
    } catch (...) {
      aliases_.erase(kept);
      throw;
    }
  }

  /// Returns false if the name is no alias.
  bool remove_alias(std::string_view name) {
    const auto [first, last] = aliases_.equal_range(try_find(name));
    const auto alias = std::find_if(first, last, [&](auto& one) { return one.second == name; });
    if (alias == last) return false;
    by_name_.erase(name);
    aliases_.erase(alias);
    return true;
  }

  /// Gives a tensor another shape. Changes nothing if it throws.
  void respecify(Tensor& tensor, const TensorSpec::Form& form) {
    auto spec = spec_for(tensor.spec->name, form);
    ++counts_by_size_[spec->bytes()];
    uncount(tensor);
    auto name = by_name_.extract(tensor.spec->name);
    name.key() = spec->name;
    by_name_.insert(std::move(name));
    tensor.bytes = spec->bytes();
    tensor.spec = std::move(spec);
  }

  /// Ends its names and ids. It stays until its last block has gone, and `drop_if_erased` is
  /// called.
  void erase(Tensor& tensor) noexcept {
    const auto [first, last] = aliases_.equal_range(&tensor);
    for (auto alias = first; alias != last; ++alias) by_name_.erase(alias->second);
    aliases_.erase(first, last);
    if (try_find(tensor.spec->name) == &tensor) by_name_.erase(tensor.spec->name);
    uncount(tensor);
    tensor.serial = 0;
    drop_if_erased(tensor);
  }
  void drop_if_erased(Tensor& tensor) noexcept {
    if (tensor.serial != 0 || tensor.has_blocks()) return;
    free_slots_.push_back(tensor.slot);
    slots_[tensor.slot].reset();
  }

  static TensorId id_of(const Range& range) {
    TensorId id;
    id.serial_ = range.tensor->serial;
    id.slot_ = range.tensor->slot;
    id.cut_ = range.slice.cut;
    if (id.cut_ != Cut::whole) id.offset_ = range.slice.named.offset;
    if (id.cut_ != Cut::whole) id.size_ = range.slice.named.bytes;
    return id;
  }

  /// The tensor is null if the id names none.
  Range try_get(TensorId id) const {
    Tensor* const tensor = id.slot_ < slots_.size() ? slots_[id.slot_].get() : nullptr;
    if (tensor == nullptr || tensor->serial != id.serial_ || id.serial_ == 0) return {};
    if (id.cut_ == Cut::whole) return Range::whole(*tensor);
    return {tensor, {id.cut_, {id.offset_, id.size_}}};
  }
  Range get(TensorId id, const char* operation) const {
    const Range range = try_get(id);
    if (range.tensor == nullptr) {
      fail(Errc::unknown_tensor, operation,
           ": the id names no tensor of this store; it is unset, erased or another store's");
    }
    if (range.bytes().end() <= range.tensor->bytes) return range;
    fail(Errc::invalid_argument, operation, " '", range.label(), "': the tensor has shrunk to ",
         range.spec().shape[0], " rows");
  }
  Tensor& get_whole(TensorId id, const char* operation, const char* cure) const {
    const Range range = get(id, operation);
    if (range.slice.cut == Cut::whole) return *range.tensor;
    fail(Errc::invalid_argument, operation, " '", range.label(), "': this is a range; ", cure);
  }
  Tensor* try_find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  /// In no order, aliases included.
  std::vector<std::string> names(std::string_view prefix = {}) const {
    std::vector<std::string> all;
    if (prefix.empty()) all.reserve(by_name_.size());
    for (const auto& [name, tensor] : by_name_) {
      if (name.starts_with(prefix) && !tensor->hidden) all.emplace_back(name);
    }
    return all;
  }

  /// How many blocks like this one there could be, if all tensors of its size were cut alike.
  std::size_t count_like(const Block& block) const {
    const auto alike = counts_by_size_.find(block.tensor->bytes);
    if (alike == counts_by_size_.end() || block.range.bytes == 0) return 1;
    return alike->second * (block.tensor->bytes / block.range.bytes);
  }

  template <class Visit>
  void for_each_tensor(Visit visit) const {
    for (const auto& tensor : slots_) {
      if (tensor) visit(*tensor);
    }
  }
  template <class Visit>
  void for_each_block(Side side, Visit visit) const {
    for_each_tensor([&](Tensor& tensor) {
      tensor.for_each_block([&](Block& block) {
        if (block.side == side) visit(block);
      });
    });
  }

 private:
  std::shared_ptr<const TensorSpec> spec_for(std::string_view name, const TensorSpec::Form& form) {
    auto& known =
        recent_forms_[(static_cast<std::uint64_t>(form.shape.elements()) * 0x9E3779B97F4A7C15) >>
                      58];
    if (!known || *known != form) known = std::make_shared<const TensorSpec::Form>(form);
    return std::make_shared<const TensorSpec>(name, known);
  }

  void uncount(const Tensor& tensor) noexcept {
    const auto alike = counts_by_size_.find(tensor.bytes);
    if (--alike->second == 0) counts_by_size_.erase(alike);
  }

  void check_unused(std::string_view name) const {
    if (!by_name_.contains(name)) return;
    fail(Errc::invalid_argument, "the store already has a tensor named '", name,
         "'; erase it or choose another name");
  }

  std::vector<std::unique_ptr<Tensor>> slots_;
  std::vector<std::uint32_t> free_slots_;  ///< It has room for all of them.
  std::unordered_map<std::string_view, Tensor*> by_name_;
  std::array<std::shared_ptr<const TensorSpec::Form>, 64> recent_forms_;
  std::multimap<const Tensor*, std::string> aliases_;
  std::unordered_map<std::uint64_t, std::size_t> counts_by_size_;
  /// From an arbitrary start, so that stores' ids differ, which leaves 2^63 before it would wrap.
  std::uint64_t last_serial_ =
      (static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count()) *
       0x9E3779B97F4A7C15) >>
      1;
};

}  // namespace spillway::detail
