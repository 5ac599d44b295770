// A load, by any number of ranks. Nothing changes until every rank has checked all that it needs.
#pragma once

#include <spillway/checkpoint/detail/box_reader.hpp>
#include <spillway/checkpoint/detail/save.hpp>
#include <spillway/checkpoint/options.hpp>

namespace spillway::detail {

/// What a load asks for, beside its tensors.
struct LoadDemands {
  bool manifest = false;
  bool optimizer_steps = false;
};

/// `newest` is the name of a checkpoint in `path`, if that is a series.
inline ModelFiles open_checkpoint(const std::filesystem::path& path, const std::string& newest,
                                  bool needs_manifest, const std::string& variant = {}) {
  if (!newest.empty()) return read_sealed(path / newest);
  std::error_code not_a_folder;
  const std::vector<std::string> names = std::filesystem::is_directory(path, not_a_folder)
                                             ? names_in(path)
                                             : std::vector<std::string>{};
  const auto any = [&](auto test) { return std::any_of(names.begin(), names.end(), test); };
  const bool sealed =
      any([](auto& name) { return name == Manifest::file_name || is_shard_name(name); });
  if (needs_manifest && sealed) return read_sealed(path);
  if (!needs_manifest && (any([](auto& name) { return !name.starts_with('.'); }) ||
                          std::filesystem::is_regular_file(path, not_a_folder))) {
    return read_model(path, variant);
  }
  throw Error(Errc::io, "there is none; give a folder that a save has finished in", ENOENT);
}

/// Returns `use(name)` for the newest checkpoint of a series, or for no name if `path` is not one.
/// If a save prunes that meanwhile, it takes the next. `use` must fail on all ranks or on none.
template <Communicator Comm, class Use>
auto with_newest(const Comm& comm, const std::filesystem::path& path, const char* action, Use use) {
  const auto newest = [&] {
    return together(comm, "finding a checkpoint",
                    [&] { return comm.rank() == 0 ? newest_checkpoint(path) : ""; })[0];
  };
  std::string name;
  try {
    for (name = newest();;) {
      try {
        return use(name);
      } catch (const Error& error) {
        const bool damaged = error.code() == Errc::corrupt || error.code() == Errc::bad_format ||
                             error.code() == Errc::io;
        if (!damaged) throw;
        if (std::string next = newest(); next != name) {
          name = std::move(next);
          continue;
        }
        if (name.empty()) throw;
        throw Error(error.code(), error.what() + way_back(path, name), error.os_error());
      }
    }
  } catch (const Error& error) {
    throw with_context(
        error, concat(action, " the checkpoint in '", name.empty() ? path : path / name, '\''));
  }
}

/// Throws `mismatch`, naming each tensor that only one side has or that differs.
template <class Store>
void check_names(const SavedTensors& saved, const PartList<Store>& parts, bool subset) {
  struct Names {
    std::string text{};
    std::size_t count = 0;

    void add(const std::string& name) {
      if (++count <= 20) text += concat(count == 1 ? "" : ", ", name);
    }
    std::string as(const char* kind) const {
      if (count == 0) return {};
      return concat("; ", kind, ": ", text, count > 20 ? concat(" and ", count - 20, " more") : "");
    }
  } missing, unexpected, mismatched;
  std::vector<bool> wanted(saved.tensors().size(), subset);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const TensorPart part = parts[i];
    const auto spelled = [&](const DType& dtype, const Shape& shape) {
      return safetensors::dtype_name(dtype, part.name) + json_of(shape).dump();
    };
    const SavedTensor* const tensor = saved.find(part.name);
    const bool optional = is_optional(parts.role(part));
    if (tensor == nullptr && !optional) missing.add(shown(part.name));
    if (tensor == nullptr) continue;
    wanted[static_cast<std::size_t>(tensor - saved.tensors().data())] = true;
    if (optional && tensor->boxes.empty()) continue;
    if (tensor->dtype() == part.layout.dtype() && tensor->shape() == part.layout.shape()) continue;
    mismatched.add(concat(shown(part.name), " (saved as ",
                          spelled(tensor->dtype(), tensor->shape()), ", wanted as ",
                          spelled(part.layout.dtype(), part.layout.shape()), ')'));
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const SavedTensor& tensor = saved.tensors()[i];
    const auto ends_name = [&](std::string_view suffix) { return tensor.name().ends_with(suffix); };
    if (tensor.boxes.empty() && std::ranges::any_of(optional_suffixes, ends_name)) continue;
    if (!wanted[i]) unexpected.add(shown(tensor.name()));
  }
  const std::string report =
      missing.as("missing") + unexpected.as("unexpected") + mismatched.as("mismatched");
  if (!report.empty()) fail(Errc::mismatch, "it was saved from another model or optimizer", report);
}

inline TrainingState state_for(const Manifest& manifest, int rank, int ranks,
                               const LoadOptions& options, LoadDemands demands) {
  const std::vector<TrainingState>& states = manifest.rank_states;
  const bool as_many = std::ssize(states) == ranks;
  const bool weights_only = options.subset && !demands.optimizer_steps;
  const std::size_t whose =
      options.state_of_rank.value_or(as_many ? static_cast<std::size_t>(rank) : 0);
  if (!states.empty() &&
      (whose >= states.size() || !(as_many || options.state_of_rank || weights_only))) {
    fail(Errc::mismatch, "it was saved by ", states.size(), " ranks whose states differ, and ",
         ranks,
         " load it; use as many, or say whose state each takes in LoadOptions::state_of_rank");
  }
  const TrainingState& state = states.empty() ? manifest.state : states[whose];
  if (demands.optimizer_steps && !state.optimizer_steps) {
    fail(Errc::mismatch,
         "it has no optimizer's step count; load optimizer.tensors(), and then give the count to "
         "optimizer.restore");
  }
  return state;
}

/// Moves one rank's parts out of a checkpoint whose names and shapes fit them.
template <class Store>
class PartLoader {
 public:
  PartLoader(const SavedTensors& saved, const PartList<Store>& parts)
      : saved_(saved), parts_(parts), files_(saved.headers()) {
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const SavedTensor* const tensor = saved.find(parts[i].name);
      if (tensor == nullptr || tensor->boxes.empty()) {
        zeros_.push_back(i);
        continue;
      }
      order_.emplace_back(tensor->boxes[0].entry, i);
      total_bytes_ += tensor->dtype().bytes(tensor->shape().elements());
    }
    std::sort(order_.begin(), order_.end());  // As they lie in the files.
  }

  void verify() const {
    for_each_part([&](FileReader& reader, const TensorPart& part, const SavedTensor& tensor) {
      const std::vector<LayoutPiece> pieces = part.layout.pieces(part.rank);
      compare_overlaps(reader, tensor, pieces);
      if (!saved_.manifest()) return;
      for (const SavedBox& box : tensor.boxes) {
        BoxReader(reader, saved_, box, pieces, part.layout.local_shape(part.rank))
            .read_until(unlimited, [](auto, auto) {});
      }
    });
  }

  /// Checks the bytes again, since these are the ones that will be used.
  void copy() const {
    for (const std::size_t index : zeros_) parts_.end_load(parts_[index], false);
    for_each_part([&](FileReader& reader, const TensorPart& part, const SavedTensor& tensor) {
      const std::vector<LayoutPiece> pieces = part.layout.pieces(part.rank);
      std::vector<BoxReader> sources;
      for (const SavedBox& box : tensor.boxes) {
        if (sources.emplace_back(reader, saved_, box, pieces, part.layout.local_shape(part.rank))
                .ended())
          sources.pop_back();
      }
      for (const PartTile& tile : parts_.tiles(part)) {
        const auto fill = [&](std::span<std::byte> memory) {
          for (BoxReader& source : sources) {
            source.read_until(
                tile.bytes.end(), [&](std::uint64_t at, std::span<const std::byte> bytes) {
                  std::memcpy(memory.data() + (at - tile.bytes.offset), bytes.data(), bytes.size());
                });
          }
        };
        reader.is_planning() ? fill({}) : parts_.overwrite(part, tile, fill);
      }
      if (!reader.is_planning()) parts_.end_load(part, true);
    });
    files_.check_unchanged();
  }

 private:
  template <class Visit>
  void for_each_part(Visit visit) const {
    parts_.with_buffer(total_bytes_, [&](std::size_t buffer_bytes) {
      FileReader::run([&](std::size_t file) { return files_.open(file); }, buffer_bytes,
                      [&](FileReader& reader) {
                        for (const auto& [entry, index] : order_) {
                          const TensorPart part = parts_[index];
                          visit(reader, part, *saved_.find(part.name));
                        }
                      });
    });
  }

  /// PyTorch may save a replica twice. The boxes cover the tensor, so any more is an overlap.
  void compare_overlaps(FileReader& reader, const SavedTensor& tensor,
                        const std::vector<LayoutPiece>& pieces) const {
    std::int64_t spare = tensor.shape().elements();
    for (const SavedBox& box : tensor.boxes) spare -= spare < 0 ? 0 : box.entry->shape.elements();
    const auto shared = [](const Box& a, const Box& b) -> std::optional<Box> {
      const auto overlap = overlap_of({a, a.offsets}, {b, b.offsets});
      return overlap ? std::optional(Box{overlap->from_offsets, overlap->sizes}) : std::nullopt;
    };
    const auto sum_of = [&](const SavedBox& box, const Box& region) {
      const LayoutPiece piece{region, origin_of(region.sizes)};
      RunningChecksum sum;
      BoxReader(reader, saved_, box, {&piece, 1}, region.sizes)
          .read_until(unlimited, [&](auto, auto bytes) { sum.add(bytes); });
      return sum.take();
    };
    for (std::size_t i = 0; spare < 0 && i < tensor.boxes.size(); ++i) {
      const SavedBox& box = tensor.boxes[i];
      for (const SavedBox& earlier : tensor.boxes.first(i)) {
        const std::optional<Box> both = shared(box.box(), earlier.box());
        for (std::size_t j = 0; both && j < pieces.size(); ++j) {
          const std::optional<Box> region = shared(*both, pieces[j].box);
          if (!region) continue;
          if (const std::uint64_t sum = sum_of(box, *region); sum == sum_of(earlier, *region))
            continue;
          fail(Errc::mismatch, saved_.label(*box.entry), " disagrees with ",
               saved_.label(*earlier.entry), " among the ", to_string(region->sizes),
               " elements at ", to_string(region->offsets), "; remove the stale file");
        }
        if (both == box.box()) break;  // That one has been compared with the rest.
      }
    }
  }

  const SavedTensors& saved_;
  const PartList<Store>& parts_;
  SavedFiles files_;
  std::vector<std::pair<const SafetensorsEntry*, std::size_t>> order_;
  std::vector<std::size_t> zeros_;  ///< The parts that are in no file.
  std::uint64_t total_bytes_ = 0;
};

template <Communicator Comm, class Store>
TrainingState load(const Comm& comm, PartList<Store> parts, const std::filesystem::path& path,
                   const LoadOptions& options, LoadDemands demands) {
  if (demands.optimizer_steps) parts.pass_pending();
  return with_newest(comm, path, "loading", [&](const std::string& name) {
    require_same_parts(comm, parts);
    std::optional<SavedTensors> saved;
    std::optional<PartLoader<Store>> loader;
    TrainingState state;
    together(comm, "checking a checkpoint", [&] {
      saved.emplace(open_checkpoint(path, name, demands.manifest, options.variant));
      check_names(*saved, parts, options.subset);
      state = state_for(saved->manifest().value_or(Manifest{}), comm.rank(), comm.size(), options,
                        demands);
      loader.emplace(*saved, parts).verify();
      parts.refuse_leased();
    });
    together(comm, "reading a checkpoint", [&] { loader->copy(); });
    return state;
  });
}

}  // namespace spillway::detail
