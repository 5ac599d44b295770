// Reads and validates the header of one GGUF file.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include <spillway/checkpoint/detail/gguf_types.hpp>
#include <spillway/checkpoint/detail/input_file.hpp>
#include <spillway/checkpoint/gguf_listing.hpp>

namespace spillway::detail::gguf {

/// One of the limits on a model's files together.
struct Limit {
  const char* what;
  std::uint64_t most;
  std::uint64_t used = 0;

  void check(std::uint64_t count) const {
    if (count > most - used) fail(Errc::bad_format, "it is past the limit of ", most, ' ', what);
  }
  void take(std::uint64_t count) {
    check(count);
    used += count;
  }
};

struct Limits {
  Limit header_bytes{"bytes of headers", 100'000'000};
  Limit tensors{"tensors", 1'000'000};
  Limit keys{"metadata entries", 100'000};
  Limit items{"strings and arrays within arrays", 4'000'000};
};

class HeaderReader {
  static_assert(std::endian::native == std::endian::little, "spillway: GGUF is read in place");

 public:
  HeaderReader(const InputFile& file, Limits& limits) : file_(file), limits_(limits) {}

  /// Fills in `file`, and returns its tensors in the order of their offsets.
  std::vector<GgufEntry> read_into(GgufFile& file) {
    file.version = read_version();
    const auto tensor_count = read<std::uint64_t>();
    const auto key_count = read<std::uint64_t>();
    limits_.tensors.take(tensor_count);
    limits_.keys.take(key_count);
    for (std::uint64_t i = 0; i < key_count; ++i) {
      const std::string key = read_name();
      about("key", key, [&] {
        GgufValue value;
        as_type(read<std::uint32_t>(),
                [&]<class T>(std::type_identity<T>) { value.emplace<T>(read<T>()); });
        if (!file.metadata.emplace(key, std::move(value)).second) refuse("it comes twice");
      });
    }
    std::vector<GgufEntry> tensors;
    for (std::uint64_t i = 0; i < tensor_count; ++i) {
      const std::string name = read_name();
      about("tensor", name, [&] { tensors.push_back(read_tensor(name)); });
    }
    place(tensors, alignment_in(file.metadata));
    return tensors;
  }

 private:
  static constexpr std::uint64_t most_name_bytes = 65535;
  static constexpr int most_depth = 8;

  template <class... Why>
  [[noreturn]] static void refuse(const Why&... why) {
    fail(Errc::bad_format, why...);
  }

  /// Shapes and types take what they refuse for a wrong argument, but here it is the file's.
  template <class Work>
  static void about(const char* kind, const std::string& name, Work work) {
    try {
      work();
    } catch (const Error& error) {
      if (error.code() == Errc::io) throw;
      refuse(kind, ' ', shown(name), ": ", error.what());
    }
  }

  /// Comes before anything is allocated for a count that the file states.
  void expect(std::uint64_t count, std::uint64_t bytes_each) const {
    if (count > (file_.size() - at_) / bytes_each) {
      refuse("the file ends within its header, at byte ", file_.size(),
             "; it is cut short or damaged, so download it again");
    }
    limits_.header_bytes.check(count * bytes_each);
  }

  void read_bytes(void* to, std::uint64_t bytes) {
    expect(bytes, 1);
    limits_.header_bytes.take(bytes);
    for (auto* next = static_cast<char*>(to); bytes != 0;) {
      if (used_ == buffer_.size()) {
        buffer_ = file_.read(at_, 256_KiB);
        used_ = 0;
      }
      const std::size_t count = buffer_.copy(next, bytes, used_);
      used_ += count;
      at_ += count;
      next += count;
      bytes -= count;
    }
  }

  std::string read_text(std::uint64_t bytes) {
    expect(bytes, 1);
    std::string text(bytes, '\0');
    read_bytes(text.data(), bytes);
    return text;
  }
  std::string read_name() {
    const auto bytes = read<std::uint64_t>();
    Limit{"bytes in a name", most_name_bytes}.check(bytes);
    return read_text(bytes);
  }

  template <class T>
  T read(int depth = 0) {
    if constexpr (std::is_same_v<T, GgufArray>) {
      return read_array(depth + 1);
    } else if constexpr (std::is_same_v<T, std::string>) {
      return read_text(read<std::uint64_t>());
    } else if constexpr (std::is_same_v<T, bool>) {
      return read<std::uint8_t>() != 0;
    } else {
      T number{};
      read_bytes(&number, sizeof number);
      return number;
    }
  }

  template <std::size_t index = 0, class Use>
  static void as_type(std::uint32_t number, Use use) {
    if constexpr (index == std::variant_size_v<GgufValue>) {
      refuse("its type of value, ", number, ", is unknown; the file is damaged");
    } else if (number == index) {
      use(std::type_identity<std::variant_alternative_t<index, GgufValue>>());
    } else {
      as_type<index + 1>(number, use);
    }
  }

  GgufArray read_array(int depth) {
    Limit{"levels of arrays", most_depth}.check(static_cast<std::uint64_t>(depth));
    const auto type = read<std::uint32_t>();
    const auto count = read<std::uint64_t>();
    GgufArray array;
    as_type(type, [&]<class T>(std::type_identity<T>) {
      auto& items = array.items.emplace<std::vector<T>>();
      expect(count, std::is_class_v<T> ? sizeof(std::uint64_t) : sizeof(T));
      if constexpr (std::is_class_v<T> || std::is_same_v<T, bool>) {
        if (std::is_class_v<T>) limits_.items.take(count);
        for (std::uint64_t i = 0; i < count; ++i) items.push_back(read<T>(depth));
      } else {
        items.resize(count);
        read_bytes(items.data(), count * sizeof(T));
      }
    });
    return array;
  }

  std::uint32_t read_version() {
    const std::string start = file_.read(0, 32);
    if (start.empty()) refuse("it is empty; download it again");
    refuse_placeholder(start);
    for (const char* magic : {"lmgg", "fmgg", "tjgg"}) {
      if (start.starts_with(magic)) refuse("it has ggml's format from before GGUF; convert it");
    }
    if (!start.starts_with("GGUF")) {
      refuse(start.size() > 8 && start[8] == '{'
                 ? "it looks like safetensors; use attach_safetensors"
                 : "it does not begin with 'GGUF'");
    }
    read<std::uint32_t>();
    const auto version = read<std::uint32_t>();
    if (version == 2U << 24 || version == 3U << 24) {
      refuse("it is big-endian; convert it with gguf-convert-endian");
    }
    if (version != 2 && version != 3)
      refuse("its version is ", version, ", and only 2 and 3 are read");
    return version;
  }

  GgufEntry read_tensor(const std::string& name) {
    const auto rank = read<std::uint32_t>();
    Limit{"dims", Shape::max_rank}.check(rank);
    std::array<std::int64_t, Shape::max_rank> sizes{};
    for (std::size_t dim = rank; dim-- != 0;) sizes[dim] = read<std::int64_t>();
    const auto type = read<std::uint32_t>();
    GgufEntry tensor{name, dtype_numbered(type),
                     Shape(std::span<const std::int64_t>(sizes.data(), rank)), type};
    tensor.offset = read<std::uint64_t>();
    tensor.dtype.bytes(rank == 0 ? 1 : sizes[rank - 1]);  // A row has whole blocks.
    tensor.size_bytes();
    return tensor;
  }

  static std::uint64_t alignment_in(const GgufMetadata& metadata) {
    const auto found = metadata.find("general.alignment");
    const std::int64_t bytes = found == metadata.end() ? 32 : integer_of(found->second).value_or(0);
    if (bytes <= 0 || bytes > UINT32_MAX)
      refuse("general.alignment is not a positive integer of 32 bits");
    return static_cast<std::uint64_t>(bytes);
  }

  /// Makes offsets count from the start of the file.
  void place(std::vector<GgufEntry>& tensors, std::uint64_t alignment) const {
    std::sort(tensors.begin(), tensors.end(), [](const GgufEntry& a, const GgufEntry& b) {
      return std::tie(a.offset, a.name) < std::tie(b.offset, b.name);
    });
    const std::uint64_t start = std::min(round_up(at_, alignment), file_.size());
    const std::uint64_t room = file_.size() - start;
    std::uint64_t end = 0;
    for (GgufEntry& tensor : tensors) {
      about("tensor", tensor.name, [&] {
        const std::uint64_t bytes = tensor.size_bytes();
        if (tensor.offset % alignment != 0) {
          refuse("its offset ", tensor.offset, " is not a multiple of the alignment, ", alignment);
        }
        if (bytes == 0) tensor.offset = std::min(tensor.offset, room);  // Last padding is optional.
        if (tensor.offset > room || bytes > room - tensor.offset) {
          refuse("its ", bytes, " bytes at offset ", tensor.offset, " pass the ", room,
                 " bytes of data; the file is cut short, so download it again");
        }
        if (bytes != 0 && tensor.offset < end) refuse("it overlaps the tensor before it");
        end = std::max(end, tensor.offset + bytes);
        tensor.offset += start;
      });
    }
  }

  const InputFile& file_;
  Limits& limits_;
  std::string buffer_;
  std::size_t used_ = 0;  ///< Of the buffer.
  std::uint64_t at_ = 0;
};

}  // namespace spillway::detail::gguf
