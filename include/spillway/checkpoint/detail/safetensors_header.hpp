// The header of one safetensors file: eight bytes of length, then JSON that places each tensor.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/checkpoint/detail/chunk_checksums.hpp>
#include <spillway/checkpoint/detail/input_file.hpp>
#include <spillway/checkpoint/safetensors_listing.hpp>
#include <spillway/core/dtype.hpp>
#include <spillway/core/shape.hpp>

namespace spillway::detail::safetensors {

// Each limit holds for all the files of a checkpoint together. The first is the format's own.
inline constexpr std::uint64_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_tensors = 1'000'000;
inline constexpr std::size_t max_metadata_entries = 100'000;
inline constexpr std::size_t max_files = 10'000;

inline constexpr std::size_t length_bytes = 8;

/// The metadata in which PyTorch's distributed checkpoint says where each of a file's boxes lies.
inline constexpr const char* boxes_key = "DCP_SHARDING_INFO";
inline bool holds_boxes(const SafetensorsFile& file) { return file.metadata.contains(boxes_key); }

inline constexpr auto dtype_names = std::to_array<std::pair<std::string_view, DType>>({
    {"F32", DType::f32},
    {"F16", DType::f16},
    {"BF16", DType::bf16},
    {"F64", DType::f64},
    {"C64", DType::c64},
    {"F8_E4M3", DType::f8_e4m3},
    {"F8_E5M2", DType::f8_e5m2},
    {"F8_E4M3FNUZ", DType::f8_e4m3fnuz},
    {"F8_E5M2FNUZ", DType::f8_e5m2fnuz},
    {"F8_E8M0", DType::f8_e8m0},
    {"F6_E2M3", DType::f6_e2m3},
    {"F6_E3M2", DType::f6_e3m2},
    {"F4", DType::f4},
    {"I64", DType::i64},
    {"I32", DType::i32},
    {"I16", DType::i16},
    {"I8", DType::i8},
    {"U64", DType::u64},
    {"U32", DType::u32},
    {"U16", DType::u16},
    {"U8", DType::u8},
    {"BOOL", DType::boolean},
});

inline std::optional<DType> dtype_named(std::string_view spelling) {
  for (const auto& [name, dtype] : dtype_names) {
    if (name == spelling) return dtype;
  }
  return std::nullopt;
}

inline std::string dtype_name(const DType& wanted, std::string_view tensor) {
  for (const auto& [name, dtype] : dtype_names) {
    if (dtype == wanted) return std::string(name);
  }
  fail(Errc::invalid_argument, "tensor ", shown(tensor), " is ", wanted.name(),
       ", which safetensors lacks; keep it in a u8 tensor");
}

template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  fail(Errc::bad_format, pieces...);
}

/// Runs `action`, and names `path` in any Error that it throws.
template <class Action>
auto reading(const std::filesystem::path& path, Action&& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw with_context(error, concat("reading safetensors '", path, '\''));
  }
}

/// Refuses a file whose first bytes mark another format.
inline void refuse_other_format(std::string_view start) {
  refuse_placeholder(start);
  if (start.starts_with("GGUF")) {
    refuse("it is a GGUF file; get the model as safetensors, or use attach_gguf");
  }
  const bool pickle = start.size() >= 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (pickle || start.starts_with("PK\3\4")) {
    refuse("it is a ", pickle ? "pickle" : "zip archive, such as a PyTorch pickle",
           "; convert it with safetensors.torch.save_file");
  }
  if (start.starts_with("\x89HDF")) refuse("it is an HDF5 file; convert it to safetensors");
  if (start.starts_with("\x93NUMPY")) refuse("it is a NumPy file; convert it to safetensors");
  if (start.starts_with("{\"") || start.starts_with("{\n") || start.starts_with("{\r")) {
    refuse("it is a JSON file; give the model's folder or its .safetensors file");
  }
}

/// The length of the JSON, which is known to lie within the file and the limit.
inline std::uint64_t header_length(const InputFile& file) {
  if (file.size() == 0) refuse("it is empty; download it again");
  const std::string start = file.read(0, 64);
  std::uint64_t length = 0;
  for (std::size_t i = 0; i < std::min(start.size(), length_bytes); ++i) {
    length |= std::uint64_t{static_cast<unsigned char>(start[i])} << (8 * i);
  }
  const bool allowed = length <= max_header_bytes;
  if (allowed && length > 0 && length_bytes + length <= file.size()) return length;

  // A good length can begin like a magic number: 640 is a pickle's.
  const bool json_follows = start.size() > length_bytes && start[length_bytes] == '{';
  if (!allowed || !json_follows) refuse_other_format(start);
  if (start.size() >= length_bytes && !allowed) {
    refuse("its header claims ", length, " bytes, past the limit of ", max_header_bytes,
           "; it is damaged or not a safetensors file");
  }
  if (start.size() >= length_bytes && length == 0) {
    refuse("its header is empty; it may be an unfinished download, so download it again");
  }
  refuse("it is truncated: it has ", file.size(),
         " bytes, fewer than its header; download it again");
}

/// Appends the tensors and metadata in a header's JSON to the last file of a listing.
class HeaderVisitor {
 public:
  HeaderVisitor(SafetensorsListing& listing, std::uint64_t data_start, std::size_t metadata_room)
      : listing_(listing), data_start_(data_start), metadata_room_(metadata_room) {}

  void operator()(const JsonField& root) {
    const Keys keys = root.keys();
    if (keys.empty()) {
      if (!root.value().is_object()) refuse("its header is not a JSON object");
    } else if (keys[0] == metadata_key) {
      if (!root.closing()) metadata_value(keys, root.value());
    } else if (!root.closing()) {
      about(keys[0], [&] { tensor_value(keys, root.value()); });
    } else if (keys.size() == 1) {
      if (listing_.tensors.size() == max_tensors) {
        refuse("the checkpoint passes the limit of ", max_tensors, " tensors");
      }
      about(keys[0], [&] { add_tensor(keys[0]); });
    }
  }

 private:
  using Keys = std::span<const std::string>;
  using Json = nlohmann::json;

  static constexpr std::string_view metadata_key = "__metadata__";

  struct Numbers {
    bool seen = false;
    std::size_t size = 0;
    std::array<std::int64_t, Shape::max_rank> values{};
  };

  /// Shape and DType blame their caller for a bad size; here the file is to blame.
  template <class Action>
  static void about(const std::string& name, Action&& action) {
    try {
      action();
    } catch (const Error& error) {
      refuse("tensor ", shown(name), ": ", error.what());
    }
  }

  void metadata_value(Keys keys, const Json& value) {
    if (keys.size() == 1) {
      if (std::exchange(seen_metadata_, true)) refuse(metadata_key, " appears twice");
      if (value.is_object() || value.is_null()) return;
      refuse(metadata_key, " is not a JSON object");
    }
    auto& metadata = listing_.files.back().metadata;
    if (!value.is_string()) refuse("metadata ", shown(keys[1]), " is not a string");
    if (metadata.size() == metadata_room_) {
      refuse("the checkpoint passes the limit of ", max_metadata_entries, " metadata entries");
    }
    if (!metadata.emplace(keys[1], value.get_ref<const std::string&>()).second) {
      refuse("metadata ", shown(keys[1]), " appears twice");
    }
  }

  /// Fields that the format does not define are skipped, as the safetensors package skips them.
  void tensor_value(Keys keys, const Json& value) {
    if (keys.size() == 1) {
      if (!value.is_object()) refuse("it is not a JSON object");
      dtype_.reset();
      shape_ = offsets_ = {};
    } else if (keys[1] == "dtype") {
      if (dtype_) refuse("dtype appears twice");
      if (!value.is_string()) refuse("dtype is not a string");
      const auto& spelling = value.get_ref<const std::string&>();
      dtype_ = dtype_named(spelling);
      if (!dtype_) refuse("dtype ", shown(spelling), " is unknown");
    } else if (keys[1] == "shape") {
      list_value(keys, value, shape_, Shape::max_rank);
    } else if (keys[1] == "data_offsets") {
      list_value(keys, value, offsets_, 2);
    }
  }

  static void list_value(Keys keys, const Json& value, Numbers& list, std::size_t limit) {
    if (keys.size() == 2) {
      if (std::exchange(list.seen, true)) refuse(keys[1], " appears twice");
      if (!value.is_array()) refuse(keys[1], " is not a list");
      return;
    }
    if (!value.is_number_unsigned() || value.get<std::uint64_t>() > INT64_MAX) {
      refuse(keys[1], " holds a value that is negative, overflows or is not a whole number");
    }
    if (list.size == limit) refuse(keys[1], " passes the limit of ", limit, " numbers");
    list.values[list.size++] = value.get<std::int64_t>();
  }

  void add_tensor(const std::string& name) {
    if (!dtype_) refuse("it has no dtype");
    if (!shape_.seen) refuse("it has no shape");
    if (offsets_.size != 2) refuse("it needs two data_offsets");
    const Shape shape(std::span<const std::int64_t>(shape_.values.data(), shape_.size));
    const std::size_t bytes = dtype_->bytes(shape.elements());
    const std::int64_t begin = offsets_.values[0];
    const std::int64_t end = offsets_.values[1];
    if (end - begin != static_cast<std::int64_t>(bytes)) {
      refuse(dtype_->name(), ' ', to_string(shape), " takes ", bytes,
             " bytes, but its data_offsets run from ", begin, " to ", end);
    }
    listing_.tensors.push_back({name, *dtype_, shape, listing_.files.size() - 1,
                                data_start_ + static_cast<std::uint64_t>(begin)});
  }

  SafetensorsListing& listing_;
  std::uint64_t data_start_;
  std::size_t metadata_room_;
  bool seen_metadata_ = false;
  std::optional<DType> dtype_;
  Numbers shape_;
  Numbers offsets_;
};

/// Two entries with one name, in their order in `tensors`, or nulls. With `files`, boxes of one
/// tensor are not counted.
inline std::pair<const SafetensorsEntry*, const SafetensorsEntry*> find_namesakes(
    std::span<const SafetensorsEntry> tensors, std::span<const SafetensorsFile> files = {}) {
  std::vector<std::pair<std::string_view, const SafetensorsEntry*>> names;
  names.reserve(tensors.size());
  for (const SafetensorsEntry& tensor : tensors) names.emplace_back(tensor.name, &tensor);
  std::sort(names.begin(), names.end());
  const auto twin = std::adjacent_find(names.begin(), names.end(), [&](auto& a, auto& b) {
    return a.first == b.first && (files.empty() || !holds_boxes(files[a.second->file]) ||
                                  !holds_boxes(files[b.second->file]));
  });
  if (twin == names.end()) return {};
  return {twin[0].second, twin[1].second};
}

inline void refuse_namesakes(const SafetensorsListing& listing) {
  const auto [first, second] = find_namesakes(listing.tensors, listing.files);
  if (first == nullptr) return;
  refuse("tensor ", shown(first->name), " is in both ",
         shown(listing.files[first->file].path.filename().native()), " and ",
         shown(listing.files[second->file].path.filename().native()),
         "; give the path of the one that you want or name its variant, or remove the stale one");
}

/// Sorts one file's tensors by offset, and checks that they tile its data exactly, as the format
/// demands: bytes left over mean that the offsets are not to be trusted.
inline void check_layout(std::span<SafetensorsEntry> tensors, std::uint64_t data_start,
                         std::uint64_t file_bytes) {
  if (const auto* twin = find_namesakes(tensors).first) {
    refuse("tensor ", shown(twin->name), " appears twice");
  }
  std::sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return a.offset != b.offset ? a.offset < b.offset : a.name < b.name;
  });
  std::uint64_t covered = data_start;
  std::string_view previous;
  for (const SafetensorsEntry& tensor : tensors) {
    const std::uint64_t end = tensor.offset + tensor.size_bytes();
    if (end > file_bytes) {
      refuse("it is truncated or its offsets are wrong: it has ", file_bytes, " bytes, but tensor ",
             shown(tensor.name), " ends at byte ", end, "; download it again");
    }
    if (end == tensor.offset) continue;
    if (tensor.offset < covered) {
      refuse("tensors ", shown(previous), " and ", shown(tensor.name), " overlap at byte ",
             tensor.offset);
    }
    if (tensor.offset > covered) {
      refuse("there is a gap of ", tensor.offset - covered, " bytes before tensor ",
             shown(tensor.name));
    }
    covered = end;
    previous = tensor.name;
  }
  if (covered != file_bytes) {
    refuse("its last ", file_bytes - covered,
           " bytes belong to no tensor, so something was added after they were written; remove "
           "that with `truncate -s ",
           covered, " FILE`");
  }
}

/// A listing, and what was seen of each of its files.
struct Headers : SafetensorsListing {
  struct Seen {
    FileVersion version;
    std::uint64_t header_checksum = 0;
  };
  std::vector<Seen> seen{};
  std::uint64_t header_room = max_header_bytes;
  std::size_t metadata_room = max_metadata_entries;

  /// Adds a file whose JSON is `length` bytes of `text`.
  void parse(const std::filesystem::path& path, TextSource text, std::uint64_t length,
             std::uint64_t file_bytes) {
    if (length > header_room) {
      refuse("the checkpoint's headers together pass the limit of ", max_header_bytes, " bytes");
    }
    header_room -= length;
    const std::size_t first = tensors.size();
    files.push_back({.path = path});
    // Room that is never touched costs nothing, and growing would hold two lists at once.
    if (first == 0) tensors.reserve(std::min<std::uint64_t>(length / 48, max_tensors));
    read_json(std::move(text), HeaderVisitor(*this, length_bytes + length, metadata_room));
    metadata_room -= files.back().metadata.size();
    check_layout(std::span(tensors).subspan(first), length_bytes + length, file_bytes);
  }

  /// Names are unique within a file, but not yet across them.
  void read(const std::filesystem::path& path) {
    reading(path, [&] {
      const InputFile file(path);
      const std::uint64_t length = header_length(file);
      RunningChecksum sum;
      sum.add(file.read(0, length_bytes));
      const auto summed = [&sum, next = file.pieces(length_bytes, length_bytes + length)] {
        const std::string_view piece = next();
        sum.add(piece);
        return piece;
      };
      parse(path, summed, length, file.size());
      seen.push_back({file.version(), sum.take()});
    });
  }
};

}  // namespace spillway::detail::safetensors
