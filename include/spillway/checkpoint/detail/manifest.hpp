// manifest.json, which says what a checkpoint holds. docs/checkpoints.md defines the format.
#pragma once

#include <charconv>
#include <cinttypes>
#include <functional>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/json_members.hpp>
#include <spillway/checkpoint/detail/safetensors_header.hpp>
#include <spillway/checkpoint/training_state.hpp>

namespace spillway::detail {

/// All but what it says of each tensor.
struct Manifest {
  static constexpr const char* file_name = "manifest.json";
  static constexpr std::string_view format = "spillway-checkpoint";
  static constexpr std::uint64_t version = 2;
  static constexpr std::string_view start = "{\"xxh3\": \"";

  struct File {
    std::string name{};
    std::uint64_t size_bytes = 0;
    std::uint64_t header_checksum = 0;  ///< Of all that comes before the data.
    std::uint64_t chunk_bytes = 0;
  };
  /// A whole tensor, however the files divide it.
  struct Tensor {
    std::string dtype{};  ///< As safetensors names it.
    std::vector<std::int64_t> shape{};
    bool zeros = false;  ///< It is in no file.
  };

  TrainingState state{};
  std::vector<TrainingState> rank_states{};  ///< None if they are all the same.
  std::vector<File> files{};
};

/// The rest, which may be large, is handed over as it is read.
struct ManifestVisitor {
  std::function<void(const std::string& name, const Manifest::Tensor&)> tensor{};
  std::function<void(std::size_t file, const std::string& name, std::string_view digits)> sums{};
};

[[noreturn]] inline void report_damage(const std::string& what) {
  fail(Errc::corrupt, what, "; copy the checkpoint again");
}

inline constexpr std::size_t hex_digits = 16;

inline std::string to_hex(std::uint64_t value) {
  std::array<char, hex_digits + 1> digits{};
  std::snprintf(digits.data(), digits.size(), "%016" PRIx64, value);
  return digits.data();
}

inline std::uint64_t from_hex(std::string_view text) {
  std::uint64_t value = 0;
  const char* const end = text.data() + text.size();
  if (text.size() != hex_digits || std::from_chars(text.data(), end, value, 16).ptr != end) {
    fail(Errc::bad_format, shown(text), " is not 16 hexadecimal digits");
  }
  return value;
}

/// A manifest's first line, which holds the checksum of all the others.
inline std::string manifest_seal(std::uint64_t sum) {
  return concat(Manifest::start, to_hex(sum), "\",\n");
}

/// The members that hold a state, on one line.
inline std::string state_text(const TrainingState& state) {
  JsonMembers members;
  members.add("step", state.step);
  if (state.optimizer_steps) members.add("optimizer_steps", *state.optimizer_steps);
  members.add("generator", nlohmann::json{{"seed", to_hex(state.generator.seed)},
                                          {"offset", to_hex(state.generator.offset)}});
  members.add("metadata", state.metadata);
  return members.text();
}

inline JsonMembers file_members(const Manifest::File& file, const JsonMembers& checksums) {
  JsonMembers members;
  members.add("bytes", file.size_bytes);
  members.add("header_xxh3", to_hex(file.header_checksum));
  members.add("chunk_bytes", file.chunk_bytes);
  members.add("xxh3", checksums);
  return members;
}

/// `states` has each rank's `state_text`.
inline std::string manifest_text(const std::vector<std::string>& states, const JsonMembers& tensors,
                                 const JsonMembers& files) {
  JsonMembers members(",\n");
  members.add("format", Manifest::format);
  members.add("version", Manifest::version);
  members.add_text(states[0]);
  if (std::count(states.begin(), states.end(), states[0]) != std::ssize(states)) {
    JsonMembers ranks(",\n");
    for (const std::string& state : states) ranks.add_text('{' + state + '}');
    members.add_text("\"ranks\":[" + ranks.text() + ']');
  }
  members.add("tensors", tensors);
  members.add("files", files);
  RunningChecksum sum;
  sum.add(members.text());
  sum.add("\n}\n");
  std::string text = members.take();
  text.insert(0, manifest_seal(sum.take())) += "\n}\n";
  return text;
}

class ManifestReader {
 public:
  ManifestReader(const std::filesystem::path& checkpoint, const ManifestVisitor& visitor)
      : file_(checkpoint / Manifest::file_name), visitor_(visitor) {}

  Manifest read() {
    if (file_.size() > safetensors::max_header_bytes) {
      fail(Errc::bad_format, "it passes the limit of ", safetensors::max_header_bytes, " bytes");
    }
    // One that fails its checksum is read only to learn what it is, so it cannot fill memory.
    const bool sealed = is_sealed();
    const auto visit = [&](const JsonField& root) {
      read_kind(root);
      if (sealed) read_contents(root);
    };
    try {
      read_json(file_.pieces(0, file_.size()), visit, {.value_bytes = unlimited});
    } catch (const Error&) {
      // A later version may be sealed in another way.
      const std::string start = file_.read(0, Manifest::start.size());
      if (sealed || version_ > Manifest::version || !Manifest::start.starts_with(start)) throw;
    }
    if (!sealed) report_damage("it is damaged, cut short or edited: its checksum does not match");
    return std::move(manifest_);
  }

 private:
  bool is_sealed() const {
    const std::size_t length = manifest_seal(0).size();
    const TextSource next =
        file_.pieces(std::min<std::uint64_t>(length, file_.size()), file_.size());
    RunningChecksum sum;
    for (std::string_view piece = next(); !piece.empty(); piece = next()) sum.add(piece);
    return file_.read(0, length) == manifest_seal(sum.take());
  }

  static void read_hex(const JsonField& field, std::uint64_t& to) {
    if (std::string digits; field.read(digits)) to = from_hex(digits);
  }

  static void read_state(const JsonField& field, TrainingState& state) {
    field["step"].read(state.step);
    field.optional("optimizer_steps").read(state.optimizer_steps);
    field["metadata"].read(state.metadata);
    const JsonField generator = field["generator"];
    read_hex(generator["seed"], state.generator.seed);
    read_hex(generator["offset"], state.generator.offset);
  }

  void read_kind(const JsonField& root) {
    if (std::string format; root["format"].read(format) && format != Manifest::format) {
      fail(Errc::bad_format, "it is not that of a spillway checkpoint");
    }
    if (root["version"].read(version_) && (version_ == 0 || version_ > Manifest::version)) {
      fail(Errc::bad_format, "its format is version ", version_, ", but this build reads 1 to ",
           Manifest::version, "; use a newer spillway");
    }
  }

  void read_contents(const JsonField& root) {
    read_state(root, manifest_.state);
    root.optional("ranks").list(manifest_.rank_states, read_state);
    if (const JsonField tensor = root["tensors"].members()) read_tensor(tensor);
    if (const JsonField file = root["files"].members()) read_file(file);
  }

  void read_tensor(const JsonField& field) {
    if (field.begins()) tensor_ = {};
    field["dtype"].read(tensor_.dtype);
    field["shape"].read(tensor_.shape);
    field.optional("zeros").read(tensor_.zeros);
    if (tensor_.shape.size() > Shape::max_rank) field.refuse("has over ", Shape::max_rank, " dims");
    if (field.ends() && visitor_.tensor) visitor_.tensor(field.key(), tensor_);
  }

  void read_file(const JsonField& field) {
    if (field.begins()) manifest_.files.push_back({field.key()});
    if (manifest_.files.size() > safetensors::max_files) {
      fail(Errc::bad_format, "it passes the limit of ", safetensors::max_files, " files");
    }
    if (field.begins() &&
        field.key().find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      fail(Errc::bad_format, "it names ", shown(field.key()), ", which is outside its folder");
    }
    Manifest::File& file = manifest_.files.back();
    field["bytes"].read(file.size_bytes);
    read_hex(field["header_xxh3"], file.header_checksum);
    if (field["chunk_bytes"].read(file.chunk_bytes) && file.chunk_bytes == 0) {
      field.refuse("has chunks of 0 bytes");
    }
    const JsonField sums = field["xxh3"].members();
    if (std::string digits; sums.read(digits) && visitor_.sums) {
      visitor_.sums(manifest_.files.size() - 1, sums.key(), digits);
    }
  }

  InputFile file_;
  const ManifestVisitor& visitor_;
  Manifest manifest_;
  Manifest::Tensor tensor_;
  std::uint64_t version_ = 0;
};

inline Manifest read_manifest(const std::filesystem::path& checkpoint,
                              const ManifestVisitor& visitor = {}) {
  if (!is_present(checkpoint / Manifest::file_name)) {
    report_damage(concat("its ", Manifest::file_name, " is missing, so nothing can be verified"));
  }
  try {
    return ManifestReader(checkpoint, visitor).read();
  } catch (const Error& error) {
    throw with_context(error, Manifest::file_name);
  }
}

/// The same, once each of its files is known to be there with the right size.
inline Manifest read_whole_manifest(const std::filesystem::path& checkpoint) {
  Manifest manifest = read_manifest(checkpoint);
  for (const Manifest::File& file : manifest.files) {
    struct stat status{};
    check_call(::stat((checkpoint / file.name).c_str(), &status) == 0, "find",
               checkpoint / file.name);
    if (std::cmp_equal(status.st_size, file.size_bytes)) continue;
    report_damage(
        concat(shown(file.name), " has ", status.st_size, " bytes, not ", file.size_bytes));
  }
  return manifest;
}

}  // namespace spillway::detail
