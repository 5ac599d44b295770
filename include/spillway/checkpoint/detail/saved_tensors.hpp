// Which file holds which box of each tensor, in the layout of PyTorch's distributed checkpoint.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/model_folder.hpp>
#include <spillway/shard/detail/runs.hpp>
#include <spillway/store/detail/host/file_facts.hpp>

namespace spillway::detail {

/// A box of `shape` that none of `boxes` touches, if there is one.
inline std::optional<Box> find_gap(const Shape& shape, std::vector<Box> boxes) {
  if (shape.elements() == 0) return std::nullopt;
  // In this order few gaps are open at a time.
  std::sort(boxes.begin(), boxes.end(), [](const auto& a, const auto& b) {
    return std::lexicographical_compare(a.offsets.begin(), a.offsets.end(), b.offsets.begin(),
                                        b.offsets.end());
  });
  std::vector<Box> gaps{{origin_of(shape), shape}};
  for (const Box& box : boxes) {
    std::vector<Box> left;
    for (Box gap : gaps) {
      const auto shared = overlap_of({gap, gap.offsets}, {box, box.offsets});
      if (!shared) left.push_back(gap);
      for (std::size_t dim = 0; shared && dim < shape.rank(); ++dim) {
        const auto slice = [&](std::int64_t begin, std::int64_t end) {
          return Box{gap.offsets.with(dim, begin), gap.sizes.with(dim, end - begin)};
        };
        const std::int64_t begin = shared->from_offsets[dim];
        const std::int64_t end = begin + shared->sizes[dim];
        const std::int64_t gap_end = gap.offsets[dim] + gap.sizes[dim];
        if (gap.offsets[dim] < begin) left.push_back(slice(gap.offsets[dim], begin));
        if (end < gap_end) left.push_back(slice(end, gap_end));
        gap = slice(begin, end);
      }
    }
    gaps.swap(left);
  }
  return gaps.empty() ? std::nullopt : std::optional(gaps.front());
}

struct SavedBox {
  const SafetensorsEntry* entry = nullptr;
  const Shape* offsets = nullptr;     ///< Null at the origin.
  std::size_t first_sum = unlimited;  ///< Among the checksums, if there are any.

  Box box() const {
    return {offsets != nullptr ? *offsets : origin_of(entry->shape), entry->shape};
  }
};

struct SavedTensor {
  const SafetensorsEntry* whole;  ///< Its name, type and shape: mostly those of its one box.
  std::span<SavedBox> boxes;      ///< By file. None is empty, and a tensor of zeros has none.
  bool listed = false;            ///< By the manifest.

  std::string_view name() const { return whole->name; }
  const DType& dtype() const { return whole->dtype; }
  const Shape& shape() const { return whole->shape; }
};

/// Once it is made, every element of every tensor is known to be in some file.
class SavedTensors {
 public:
  explicit SavedTensors(ModelFiles files) : files_(std::move(files)) {
    boxes_.reserve(headers().tensors.size());
    for (const SafetensorsEntry& entry : headers().tensors) boxes_.push_back({&entry});
    std::sort(boxes_.begin(), boxes_.end(),
              [](const auto& a, const auto& b) { return key_of(a) < key_of(b); });
    read_offsets();
    gather();
    if (manifest()) check_listed();
  }
  SavedTensors(const SavedTensors&) = delete;
  SavedTensors& operator=(const SavedTensors&) = delete;

  const safetensors::Headers& headers() const { return files_.headers; }
  const std::optional<Manifest>& manifest() const { return files_.manifest; }
  /// By name.
  const std::vector<SavedTensor>& tensors() const { return tensors_; }
  const SavedTensor* find(std::string_view name) const {
    const auto found = std::partition_point(tensors_.begin(), tensors_.end(),
                                            [&](const SavedTensor& t) { return t.name() < name; });
    return found != tensors_.end() && found->name() == name ? &*found : nullptr;
  }
  std::uint64_t checksum(const SavedBox& box, std::uint64_t chunk) const {
    return checksums_[box.first_sum + chunk];
  }
  /// Adds each file's checksums to what is known of it.
  void add_checksums(std::vector<FileFacts>& files) const {
    for (const SavedBox& box : boxes_) {
      if (box.first_sum == unlimited) continue;
      FileFacts& facts = files[box.entry->file];
      facts.chunk_bytes = manifest()->files[box.entry->file].chunk_bytes;
      facts.checked.push_back({{box.entry->offset, box.entry->size_bytes()}, facts.sums.size()});
      for (std::uint64_t i = 0; i < chunk_count(box.entry->size_bytes(), facts.chunk_bytes); ++i) {
        facts.sums.push_back(checksum(box, i));
      }
    }
    for (FileFacts& facts : files) {
      std::ranges::sort(facts.checked, {}, [](const auto& run) { return run.bytes.offset; });
    }
  }
  /// "tensor 'w' in 'FILE'"
  std::string label(const SafetensorsEntry& entry) const {
    return concat("tensor ", shown(entry.name), " in ",
                  shown(headers().files[entry.file].path.filename().native()));
  }

 private:
  static std::pair<std::string_view, std::size_t> key_of(const SavedBox& box) {
    return {box.entry->name, box.entry->file};
  }
  SavedBox* find_box(std::string_view name, std::size_t file) {
    const std::pair key(name, file);
    const auto found = std::partition_point(boxes_.begin(), boxes_.end(),
                                            [&](const SavedBox& box) { return key_of(box) < key; });
    return found != boxes_.end() && key_of(*found) == key ? &*found : nullptr;
  }

  void read_offsets() {
    std::vector<bool> placed(boxes_.size());
    std::vector<std::int64_t> offsets;
    for (std::size_t file = 0; file < headers().files.size(); ++file) {
      if (!safetensors::holds_boxes(headers().files[file])) continue;
      const auto visit = [&](const JsonField& root) {
        const JsonField tensor = root.members();
        if (tensor.begins()) offsets.clear();
        tensor["saved_offsets"].read(offsets);
        SavedBox* const box = tensor.ends() ? find_box(tensor.key(), file) : nullptr;
        if (box == nullptr) return;
        if (offsets.size() != box->entry->shape.rank()) {
          tensor.refuse("needs saved_offsets of ", box->entry->shape.rank(), " indices");
        }
        box->offsets = &offsets_.emplace_back(offsets);
        placed[static_cast<std::size_t>(box - boxes_.data())] = true;
      };
      const SafetensorsFile& holder = headers().files[file];
      try {
        read_json(holder.metadata.at(safetensors::boxes_key), visit);
      } catch (const Error& error) {
        fail(Errc::bad_format, safetensors::boxes_key, " of '", holder.path, "': ", error.what());
      }
    }
    for (std::size_t i = 0; i < boxes_.size(); ++i) {
      const SafetensorsEntry& entry = *boxes_[i].entry;
      if (placed[i] || !safetensors::holds_boxes(headers().files[entry.file])) continue;
      fail(Errc::bad_format, label(entry), " has no saved_offsets in the file's ",
           safetensors::boxes_key);
    }
  }

  void take_checksums(std::size_t file, const std::string& name, std::string_view digits) {
    const SavedTensor* const tensor = find(name);
    if (tensor == nullptr) return;
    const auto box =
        std::partition_point(tensor->boxes.begin(), tensor->boxes.end(),
                             [&](const SavedBox& one) { return one.entry->file < file; });
    if (box == tensor->boxes.end() || box->entry->file != file ||
        digits.size() != hex_digits * chunk_count(box->entry->size_bytes(),
                                                  manifest()->files[file].chunk_bytes)) {
      return;
    }
    box->first_sum = checksums_.size();
    for (; !digits.empty(); digits.remove_prefix(hex_digits)) {
      checksums_.push_back(from_hex(digits.substr(0, hex_digits)));
    }
  }

  /// An empty box may lie anywhere, so it gives the shape only of a tensor with no other kind.
  void gather() {
    tensors_.reserve(boxes_.size());
    for (auto first = boxes_.begin(), end = first; first != boxes_.end(); first = end) {
      const SafetensorsEntry& model = *first->entry;
      end = std::find_if(first, boxes_.end(),
                         [&](const SavedBox& box) { return box.entry->name != model.name; });
      const auto is_empty = [](const SavedBox& box) { return box.entry->size_bytes() == 0; };
      std::sort(first, end, [&](const SavedBox& a, const SavedBox& b) {
        return std::pair(is_empty(a), a.entry->file) < std::pair(is_empty(b), b.entry->file);
      });
      const auto full = std::find_if(first, end, is_empty);
      SafetensorsEntry whole{model.name, model.dtype, origin_of(model.shape)};
      for (auto box = first; box != end; ++box) {
        const SafetensorsEntry& entry = *box->entry;
        if (entry.dtype != model.dtype || entry.shape.rank() != model.shape.rank()) {
          fail(Errc::bad_format, label(entry), " is ", entry.dtype.name(), to_string(entry.shape),
               ", unlike ", label(model), "; remove the stale one");
        }
        if (box < full || full == first) grow(whole, *box);
      }
      const SafetensorsEntry* const own = first->entry;
      const SavedTensor tensor{whole.shape == own->shape ? own : &wholes_.emplace_back(whole),
                               {first, full}};
      check_covered(tensor);
      tensors_.push_back(tensor);
    }
  }

  void grow(SafetensorsEntry& whole, const SavedBox& box) const {
    const Shape offsets = box.box().offsets;
    try {
      for (std::size_t dim = 0; dim < whole.shape.rank(); ++dim) {
        const std::int64_t size = box.entry->shape[dim];
        const std::int64_t end = size > INT64_MAX - offsets[dim] ? -1 : offsets[dim] + size;
        if (end < 0 || end > whole.shape[dim]) whole.shape = whole.shape.with(dim, end);
      }
      whole.dtype.bytes(whole.shape.elements());
    } catch (const Error& error) {
      fail(Errc::bad_format, label(*box.entry), " lies where it cannot: ", error.what());
    }
  }

  static void check_covered(const SavedTensor& tensor) {
    if (tensor.boxes.size() == 1 && tensor.boxes[0].entry->shape == tensor.shape()) return;
    std::vector<Box> boxes;
    boxes.reserve(tensor.boxes.size());
    for (const SavedBox& saved : tensor.boxes) boxes.push_back(saved.box());
    if (const auto gap = find_gap(tensor.shape(), std::move(boxes))) {
      fail(Errc::bad_format, "no file has the ", to_string(gap->sizes), " elements at ",
           to_string(gap->offsets), " of tensor ", shown(tensor.name()), ", so a shard is missing");
    }
  }

  void check_listed() {
    std::vector<SavedTensor> zeros;
    const auto check = [&](const std::string& name, const Manifest::Tensor& listed) {
      auto* const tensor = const_cast<SavedTensor*>(find(name));
      const std::optional<DType> dtype = safetensors::dtype_named(listed.dtype);
      if (listed.zeros && tensor == nullptr && dtype && zeros.size() < safetensors::max_tensors) {
        return zeros.push_back(
            {&wholes_.emplace_back(SafetensorsEntry{name, *dtype, shape_of(name, *dtype, listed)}),
             {},
             true});
      }
      if (tensor == nullptr)
        fail(Errc::bad_format, "tensor ", shown(name), " is in none of its files");
      tensor->listed = !listed.zeros && dtype == tensor->dtype() &&
                       std::ranges::equal(listed.shape, tensor->shape());
    };
    read_manifest(files_.path, {check, std::bind_front(&SavedTensors::take_checksums, this)});
    for (const SavedTensor& tensor : tensors_) {
      for (const SavedBox& box : tensor.boxes) {
        if (box.first_sum == unlimited)
          fail(Errc::bad_format, label(*box.entry), " lacks its checksums");
      }
      if (tensor.listed) continue;
      fail(Errc::bad_format, "the shards of tensor ", shown(tensor.name()), " make ",
           tensor.dtype().name(), to_string(tensor.shape()),
           ", which is not what the manifest lists");
    }
    tensors_.insert(tensors_.end(), zeros.begin(), zeros.end());
    std::sort(tensors_.begin(), tensors_.end(),
              [](const auto& a, const auto& b) { return a.name() < b.name(); });
  }

  static Shape shape_of(const std::string& name, const DType& dtype,
                        const Manifest::Tensor& listed) {
    try {
      const Shape shape(listed.shape);
      dtype.bytes(shape.elements());
      return shape;
    } catch (const Error& error) {
      fail(Errc::bad_format, "tensor ", shown(name), ": ", error.what());
    }
  }

  ModelFiles files_;
  std::vector<SavedBox> boxes_;  ///< By name.
  std::vector<SavedTensor> tensors_;
  std::vector<std::uint64_t> checksums_;
  std::deque<Shape> offsets_;
  std::deque<SafetensorsEntry> wholes_;  ///< Of the tensors that are several boxes, or none.
};

}  // namespace spillway::detail
