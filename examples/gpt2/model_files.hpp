// Puts a Hugging Face folder into a store, and takes it as transformers would.
#pragma once

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <vector>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/io/atomic_file.hpp>
#include <spillway/optim/tiling.hpp>

#include "common/usage.hpp"
#include "gpt2/floats.hpp"
#include "gpt2/options.hpp"
#include "gpt2/weights.hpp"

namespace gpt2 {

/// What transformers keeps beside the weights.
inline constexpr std::array model_files{"config.json",
                                        "generation_config.json",
                                        "tokenizer.json",
                                        "tokenizer_config.json",
                                        "vocab.json",
                                        "merges.txt",
                                        "special_tokens_map.json",
                                        "added_tokens.json"};

template <class Store>
bool have_same_values(Store& store, TensorId first, TensorId second, std::size_t budget_bytes) {
  const spillway::TensorInfo a = store.info(first), b = store.info(second);
  if (a.shape != b.shape || !is_float(a.dtype) || !is_float(b.dtype)) return false;
  return std::ranges::all_of(
      store.tiles(first, std::min<std::size_t>(tile_bytes, budget_bytes / 16)), [&](TensorId tile) {
        const spillway::TensorInfo part = store.info(tile);
        const Floats one(store.read(tile));
        const Floats other(store.read(
            tile == first ? second
                          : store.rows(second, part.first_row, part.first_row + part.shape[0])));
        return std::ranges::equal(one.view().bytes(), other.view().bytes());
      });
}

/// A tied pair may be saved under the head's name alone.
template <class Store>
void name_tied_embedding(Store& store) {
  const std::string embedding = name_prefix(store) + "wte.weight";
  if (store.contains(embedding) || !store.contains(head_name)) return;
  store.alias(embedding, store.find(head_name));
}

/// Attaches --model, and returns its listing. No output may replace its files, which are added to
/// `inputs`.
template <class Store>
spillway::SafetensorsListing attach_model(Store& store, Config& config, const CommonOptions& flags,
                                          std::vector<std::filesystem::path>& inputs) {
  const std::filesystem::path model = flags.model;
  spillway::SafetensorsListing listing = spillway::attach_safetensors(store, model);
  inputs.push_back(model / "model.safetensors.index.json");
  for (const auto& file : listing.files) inputs.push_back(file.path);
  for (const char* name : model_files) inputs.push_back(model / name);
  cli::check_output("--timeline", flags.timeline, inputs);

  if (config.tied && store.contains(head_name)) {  // One that differs is not tied after all.
    name_tied_embedding(store);
    const TensorId embedding = store.find(name_prefix(store) + "wte.weight"),
                   head = store.find(head_name);
    config.tied = embedding == head || have_same_values(store, embedding, head, flags.budget_bytes);
  }
  if (store.contains(name_prefix(store) + "h." + std::to_string(config.layers) + ".ln_1.weight")) {
    std::fprintf(stderr,
                 "note: the weights have more layers than config.json's n_layer of %s; the rest "
                 "are not used\n",
                 std::to_string(config.layers).c_str());
  }
  return listing;
}

/// Replaces each 16-bit tensor by one of f32, as training needs. Returns, for each of those, the
/// tensor to `fill_widened` it from.
template <class Store>
std::map<TensorId, TensorId> widen_model(Store& store, const spillway::SafetensorsListing& listing,
                                         bool tied) {
  std::map<TensorId, TensorId> sources;
  for (const spillway::SafetensorsEntry& entry : listing.tensors) {
    if (entry.dtype == spillway::DType::f32 || !is_float(entry.dtype)) continue;
    store.erase(store.find(entry.name));
    const TensorId wide = store.create(entry.name, spillway::DType::f32, entry.shape);
    sources[wide] = store.attach(entry.name + ".saved", entry.dtype, entry.shape,
                                 listing.files[entry.file].path, entry.offset);
  }
  if (tied) name_tied_embedding(store);
  return sources;
}

template <class Store>
void fill_widened(Store& store, const spillway::TiledTensor& tensor, TensorId source) {
  const std::int64_t rows = store.info(tensor.id).shape[0];
  for (std::int64_t first = 0; first < rows; first += tensor.tile_rows) {
    const auto own = [&](TensorId id) {
      return store.local(store.rows(id, first, std::min(rows, first + tensor.tile_rows)));
    };
    const Floats from(store.read(own(source)));
    const auto to = store.overwrite(own(tensor.id));
    std::ranges::copy(from.view().bytes(), to.bytes().begin());
  }
}

/// All but the weights. The copy of config.json names no other weights than the usual ones.
inline void copy_model_files(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::filesystem::create_directories(to);
  for (const std::string_view name : model_files) {
    if (std::error_code absent; !std::filesystem::is_regular_file(from / name, absent)) continue;
    std::string text = read_file(from / name);
    if (name == "config.json") text = as_exported(text);
    spillway::AtomicFile file(to / name);
    file.write(0, std::as_bytes(std::span(text)));
    file.commit();
  }
}

}  // namespace gpt2
