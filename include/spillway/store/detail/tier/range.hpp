// What a tensor is, and how its ranges are named. All of it is plain values.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include <spillway/core/detail/extent_set.hpp>
#include <spillway/store/types.hpp>

namespace spillway::detail {

/// The alignment of the store's transfers, and that of leased memory.
inline constexpr std::size_t store_alignment = 4096;
inline constexpr std::size_t lease_alignment = 64;
inline constexpr std::size_t device_alignment = 256;

using Mode = AccessMode;

constexpr const char* name_of(Mode mode) {
  return mode == Mode::read ? "read" : mode == Mode::update ? "update" : "overwrite";
}

constexpr Extent overlap_of(Extent a, Extent b) {
  const std::uint64_t begin = std::clamp(a.offset, b.offset, b.end());
  return {begin, std::clamp(a.end(), b.offset, b.end()) - begin};
}

/// The part of a tensor that only `resize` changes, by replacing it. Recordings share it, and may
/// outlive the tensor.
struct TensorSpec {
  /// What many tensors of a model have in common, and so share.
  struct Form {
    DType dtype;
    Shape shape;
    bool grows;

    std::uint64_t bytes() const { return dtype.bytes(shape.elements()); }
    friend bool operator==(const Form&, const Form&) = default;
  };
  TensorSpec(std::string_view called, std::shared_ptr<const Form> shared)
      : name(called), form(std::move(shared)) {}

  std::string name;
  std::shared_ptr<const Form> form;
  const DType& dtype = form->dtype;
  const Shape& shape = form->shape;

  std::uint64_t bytes() const { return form->bytes(); }
  std::uint64_t bytes_of(std::int64_t elements) const { return dtype.bytes(elements); }
  std::int64_t elements_in(std::uint64_t bytes) const {
    return static_cast<std::int64_t>(bytes / dtype.block_bytes() * dtype.block_elements());
  }

  /// "w", "w[0:128]" for rows, or "w (bytes 0 to 64)".
  std::string label(Extent range) const {
    if (range.bytes == bytes()) return name;
    const std::int64_t width = shape.elements(1);
    const std::int64_t begin = elements_in(range.offset);
    const std::int64_t end = elements_in(range.end());
    const bool rows = width != 0 && begin % width == 0 && end % width == 0 &&
                      bytes_of(end - begin) == range.bytes;
    if (rows) return concat(name, '[', begin / width, ':', end / width, ']');
    return concat(name, " (bytes ", range.offset, " to ", range.end(), ')');
  }
};

/// A range as its id names it.
struct Slice {
  Cut cut = Cut::whole;
  Extent named{};  ///< In bytes, but in rows where those have none.

  Extent bytes() const { return cut == Cut::empty_rows ? Extent{} : named; }

  /// The row that it begins in.
  std::int64_t first_row(const TensorSpec& spec) const {
    if (cut == Cut::empty_rows) return static_cast<std::int64_t>(named.offset);
    return named.offset == 0 ? 0 : spec.elements_in(named.offset) / spec.shape.elements(1);
  }

  Shape shape(const TensorSpec& spec) const {
    if (cut == Cut::whole) return spec.shape;
    if (cut == Cut::empty_rows) return spec.shape.with(0, static_cast<std::int64_t>(named.bytes));
    const std::int64_t elements = spec.elements_in(named.bytes);
    if (cut == Cut::elements) return {elements};
    return spec.shape.with(0, elements / spec.shape.elements(1));
  }

  Slice rows(const TensorSpec& spec, std::int64_t begin, std::int64_t end) const {
    const Shape all = shape(spec);
    if (all.rank() == 0) refuse(spec, "rows", begin, end, "a scalar has no rows");
    check_bounds(spec, "rows", begin, end, all[0]);
    if (end - begin == all[0] && !spec.form->grows) return *this;
    const std::int64_t width = all.elements(1);
    if (width == 0) {
      return {Cut::empty_rows,
              {named.offset + static_cast<std::uint64_t>(begin),
               static_cast<std::uint64_t>(end - begin)}};
    }
    return {cut == Cut::elements ? cut : Cut::rows, part(spec, "rows", begin, end, width)};
  }

  Slice elements(const TensorSpec& spec, std::int64_t begin, std::int64_t end) const {
    check_bounds(spec, "elements", begin, end, spec.elements_in(bytes().bytes));
    if (spec.shape.rank() == 1) return rows(spec, begin, end);
    return {Cut::elements, part(spec, "elements", begin, end, 1)};
  }

 private:
  template <class... Why>
  [[noreturn]] void refuse(const TensorSpec& spec, const char* unit, std::int64_t begin,
                           std::int64_t end, const Why&... why) const {
    fail(Errc::invalid_argument, unit, ' ', begin, " to ", end, " of '", spec.label(bytes()),
         "': ", why...);
  }

  void check_bounds(const TensorSpec& spec, const char* unit, std::int64_t begin, std::int64_t end,
                    std::int64_t count) const {
    if (begin >= 0 && begin <= end && end <= count) return;
    refuse(spec, unit, begin, end, "a range is half-open and lies within 0 to ", count);
  }

  Extent part(const TensorSpec& spec, const char* unit, std::int64_t begin, std::int64_t end,
              std::int64_t width) const {
    const auto block = static_cast<std::int64_t>(spec.dtype.block_elements());
    if (begin * width % block != 0 || end * width % block != 0) {
      refuse(spec, unit, begin, end, "this would split a block of ", block, ' ', spec.dtype.name(),
             " elements");
    }
    return {bytes().offset + spec.bytes_of(begin * width), spec.bytes_of((end - begin) * width)};
  }
};

}  // namespace spillway::detail
