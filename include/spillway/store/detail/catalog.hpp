#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/core/detail/lazy.hpp>
#include <spillway/core/detail/pages.hpp>
#include <spillway/store/detail/tensor.hpp>

namespace spillway::detail {

/// A store's tensors by name, and their entries by id. No memory, locks or I/O.
template <class = Lazy>
class BasicCatalog {
 public:
  /// Footprints are whole multiples of `granule_bytes`.
  explicit BasicCatalog(std::size_t granule_bytes = page_bytes()) : granule_bytes_(granule_bytes) {}

  Entry& add(std::string_view name, DType dtype, const Shape& shape, std::shared_ptr<File> file,
             std::uint64_t offset) {
    const std::uint64_t bytes = dtype.bytes(shape.elements());
    auto tensor = std::make_shared<Tensor>(name, dtype, bytes, std::move(file), offset);
    add_name(name, tensor);
    enter(tensor->whole, *tensor, shape, 0, {0, bytes}, checksum(std::as_bytes(std::span(name))));
    return tensor->whole;
  }

  Entry& rows(Entry& parent, std::int64_t begin, std::int64_t end) {
    const auto refuse = [&](const auto&... why) {
      fail(Errc::invalid_argument, "rows ", begin, " to ", end, " of '", label_of(parent),
           "': ", why...);
    };
    if (parent.shape.rank() == 0) refuse("a scalar has no rows");
    if (begin < 0 || begin > end || end > parent.shape[0]) {
      refuse("a range is half-open and lies within 0 to ", parent.shape[0]);
    }
    if (end - begin == parent.shape[0]) return parent;
    Tensor& tensor = *parent.tensor;
    const std::int64_t first = parent.first_row + begin;
    const std::int64_t width = parent.shape.elements(1);
    const auto block = static_cast<std::int64_t>(tensor.dtype.block_elements());
    if (begin * width % block != 0 || end * width % block != 0) {
      refuse("this would split a block of ", block, ' ', tensor.dtype.name(), " elements");
    }
    const auto [found, added] = tensor.ranges.try_emplace({first, first + end - begin});
    if (added) {
      const std::array<std::uint64_t, 3> identity{tensor.whole.key,
                                                  static_cast<std::uint64_t>(first),
                                                  static_cast<std::uint64_t>(end - begin)};
      enter(found->second, tensor, parent.shape.with(0, end - begin), first,
            {tensor.dtype.bytes(first * width), tensor.dtype.bytes((end - begin) * width)},
            checksum(std::as_bytes(std::span(identity))));
    }
    return found->second;
  }

  /// The entry for some bytes of `parent`, whatever rows they cut. Its id is never given out.
  Entry& chunk(Entry& parent, Extent range) {
    if (range == parent.range) return parent;
    Tensor& tensor = *parent.tensor;
    const auto first = static_cast<std::int64_t>(~range.offset);
    const auto [found, added] =
        tensor.ranges.try_emplace({first, static_cast<std::int64_t>(range.bytes)});
    if (added) {
      const std::array<std::uint64_t, 3> identity{tensor.whole.key, ~range.offset, range.bytes};
      enter(found->second, tensor, {}, first, range, checksum(std::as_bytes(std::span(identity))));
    }
    return found->second;
  }

  void alias(std::string_view name, Entry& entry) {
    Tensor& tensor = whole_tensor(entry, "alias", "alias the tensor, and take rows of that");
    add_name(name, by_name_.find(*tensor.name)->second);
    tensor.aliases.emplace_back(name);
  }

  /// Its entries must hold nothing.
  void remove(Tensor& tensor) {
    tensor.for_each_entry([&](Entry& entry) {
      entries_[entry.id.index_] = nullptr;
      free_indices_.push_back(entry.id.index_);
      by_key_.erase(entry.key);
    });
    for (const std::string& name : tensor.aliases) by_name_.erase(name);
    by_name_.erase(by_name_.find(*tensor.name));
  }

  static Tensor& whole_tensor(Entry& entry, const char* operation, const char* cure) {
    if (&entry == &entry.tensor->whole) return *entry.tensor;
    fail(Errc::invalid_argument, operation, " '", label_of(entry), "': this is a range; ", cure);
  }

  Entry* try_get(TensorId id) const {
    Entry* entry = id.index_ < entries_.size() ? entries_[id.index_] : nullptr;
    return entry != nullptr && entry->id == id ? entry : nullptr;
  }
  Entry& get(TensorId id, const char* operation) const {
    if (Entry* entry = try_get(id)) return *entry;
    fail(Errc::unknown_tensor, operation,
         ": the id names no tensor of this store; it is unset, erased or another store's");
  }
  Entry* try_find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : &found->second->whole;
  }
  Entry* with_key(std::uint64_t key) const {
    const auto found = by_key_.find(key);
    return found == by_key_.end() ? nullptr : found->second;
  }

  /// In order, aliases included.
  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(by_name_.size());
    for (const auto& [name, tensor] : by_name_) {
      if (!tensor->hidden) all.push_back(name);
    }
    return all;
  }

  template <class Visit>
  void for_each_entry(Visit visit) const {
    for (Entry* entry : entries_) {
      if (entry != nullptr) visit(*entry);
    }
  }

 private:
  void add_name(std::string_view name, const std::shared_ptr<Tensor>& tensor) {
    if (by_name_.emplace(name, tensor).second) return;
    fail(Errc::invalid_argument, "the store already has a tensor named '", name,
         "'; erase it or choose another name");
  }

  void enter(Entry& entry, Tensor& tensor, const Shape& shape, std::int64_t first_row, Extent range,
             std::uint64_t key) {
    entry.tensor = &tensor;
    entry.shape = shape;
    entry.first_row = first_row;
    entry.range = range;

    // An attached range is read in place, from the aligned offset before it.
    const std::uint64_t head =
        tensor.file ? (tensor.file_offset + range.offset) % store_alignment : 0;
    entry.footprint = range.bytes == 0 ? 0 : round_up(head + range.bytes, granule_bytes_);
    entry.key = key + entry.footprint * 0x9E3779B97F4A7C15;
    if (free_indices_.empty()) {
      free_indices_.push_back(static_cast<std::uint32_t>(entries_.size()));
      entries_.push_back(nullptr);
    }
    entry.id.index_ = free_indices_.back();
    entry.id.generation_ = generation_ += 2;
    free_indices_.pop_back();
    entries_[entry.id.index_] = &entry;
    by_key_[entry.key] = &entry;
  }

  std::size_t granule_bytes_;
  std::map<std::string, std::shared_ptr<Tensor>, std::less<>> by_name_;
  std::unordered_map<std::uint64_t, Entry*> by_key_;
  std::vector<Entry*> entries_;
  std::vector<std::uint32_t> free_indices_;
  /// Odd, unlike a default id's, and from an arbitrary start, so that stores' ids differ.
  std::uint32_t generation_ =
      static_cast<std::uint32_t>(Clock::now().time_since_epoch().count()) * 2654435761U | 1U;
};
using Catalog = BasicCatalog<>;

}  // namespace spillway::detail
