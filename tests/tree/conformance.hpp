// A check for each kind of recorded case. Each returns whether this rank took part.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <spillway/tree/recursive_to.hpp>
#include <spillway/tree/sync.hpp>
#include <spillway/tree/verify.hpp>

#include "support/files.hpp"
#include "support/lazy_device.hpp"
#include "support/recorded_cases.hpp"

namespace spillway::test {

inline OrderedDict<int> dict_from(const Json& items) {
  OrderedDict<int> dict;
  for (const Json& item : items) dict.set(item.at(0), item.at(1));
  return dict;
}
inline Json json_of(const OrderedDict<int>& dict) {
  Json items = Json::array();
  for (const auto& [key, value] : dict) items.push_back(Json::array({key, value}));
  return items;
}

inline DType dtype_from(const Json& tensor) {
  const std::map<std::string, DType> types{{"float64", DType::f64}, {"float32", DType::f32},
                                           {"float16", DType::f16}, {"bfloat16", DType::bf16},
                                           {"int64", DType::i64},   {"int32", DType::i32},
                                           {"int16", DType::i16},   {"int8", DType::i8},
                                           {"uint8", DType::u8},    {"bool", DType::boolean}};
  return types.at(tensor.value("dtype", "float32"));
}

inline bool check_replace(const Json& c) {
  OrderedDict<int> dict = dict_from(c.at("items"));
  const auto replace = [&] {
    replace_by_prefix(dict, c.at("old_prefix").get<std::string>(),
                      c.at("new_prefix").get<std::string>());
  };
  if (c.value("overwrites_unrenamed_key", false)) {  // PyTorch drops a value.
    check_error(Errc::invalid_argument, replace, "would replace");
    check_json(json_of(dict), c.at("items"));
    return true;
  }
  replace();
  check_json(json_of(dict), c.at("result"));
  return true;
}

inline bool check_pack(const Json& c) {
  const auto [flat, keys] =
      pack_kwargs(c.at("args").get<std::vector<int>>(), dict_from(c.at("kwargs")));
  check_json(flat, c.at("flat_args"));
  check_json(keys, c.at("kwarg_keys"));
  return true;
}

inline bool check_unpack(const Json& c) {
  const auto [args, kwargs] = unpack_kwargs(c.at("flat_args").get<std::vector<int>>(),
                                            c.at("kwarg_keys").get<std::vector<std::string>>());
  check_json(args, c.at("args"));
  check_json(json_of(kwargs), c.at("kwargs"));
  return true;
}

/// A Python value. `kind` is "tensor", "dict", a kind of sequence, or empty for a scalar.
struct Node {
  BOOST_HANA_DEFINE_STRUCT(Node, (std::string, kind), (std::string, scalar),
                           (std::optional<DenseTensor>, tensor), (std::vector<std::string>, keys),
                           (std::vector<Node>, items));
  bool empty() const { return items.empty(); }
};

inline Node node_from(const Json& json, const LazyDevice& device) {
  Node node;
  if (!json.is_object()) {
    node.scalar = json.dump();
  } else if (json.contains("tensor")) {
    node.kind = "tensor";
    node.tensor = arange(shape_from(json.at("tensor")));
    TensorView& view = node.tensor->view;
    if (json.at("device") == "target") {
      view = {view.data(), view.dtype(), view.shape(), device.device()};
    }
  } else {
    node.kind = json.begin().key();
    for (const Json& item : json.front()) {
      if (node.kind == "dict") node.keys.push_back(item.at(0));
      node.items.push_back(node_from(node.kind == "dict" ? item.at(1) : item, device));
    }
  }
  return node;
}

inline Json json_of(const Node& node) {
  if (node.kind.empty()) return Json::parse(node.scalar);
  if (node.tensor) {
    const TensorView& view = node.tensor->view;
    CHECK(same_bytes({view.data(), view.size_bytes()}, arange(view.shape()).view.bytes()));
    return {{"tensor", json_of(view.shape())},
            {"device", view.device() == Device() ? "source" : "target"}};
  }
  Json items = Json::array();
  for (const Node& item : node.items) {
    items.push_back(node.kind == "dict" ? Json::array({node.keys[items.size()], json_of(item)})
                                        : json_of(item));
  }
  return {{node.kind, items}};
}

inline bool check_recursive_to(const Json& c) {
  const LazyDevice device;
  const Node moved = recursive_to(device, node_from(c.at("input"), device), device.device(),
                                  {.side = device.create_stream()});
  device.synchronize(LazyDevice::Stream());
  check_json(Json::array({json_of(moved)}), c.at("result"));
  return true;
}

inline bool check_to_kwargs(const Json& c) {
  const LazyDevice device;
  std::optional<Node> kwargs;
  if (!c.at("kwargs").is_null()) kwargs = node_from(c.at("kwargs"), device);
  const auto moved = to_kwargs(device, node_from(c.at("inputs"), device), kwargs, device.device());
  device.synchronize(LazyDevice::Stream());
  Json inputs = Json::array();
  Json keywords = Json::array();
  if (moved) {
    inputs.push_back(json_of(moved->first));
    keywords.push_back(moved->second ? json_of(*moved->second) : Json{{"dict", Json::array()}});
  }
  check_json(inputs, c.at("moved_inputs"));
  check_json(keywords, c.at("moved_kwargs"));
  return true;
}

/// Keeps a copy of what each broadcast sends.
struct RecordingComm : SingleProcess {
  std::shared_ptr<std::vector<std::vector<std::byte>>> sent =
      std::make_shared<std::vector<std::vector<std::byte>>>();

  RecordingComm split(const SplitRequest&) const { return {}; }
  CommTicket broadcast(const BroadcastRequest& request) const {
    sent->emplace_back(request.bytes.begin(), request.bytes.end());
    return SingleProcess::broadcast(request);
  }
};

inline bool check_buckets(const Json& c) {
  std::vector<DenseTensor> owners;
  std::vector<TensorView> tensors;
  for (const Json& tensor : c.at("tensors")) {
    owners.push_back(DenseTensor::allocate(dtype_from(tensor), {tensor.at("numel").get<int>()}));
    fill_random(tensors.emplace_back(owners.back().view).bytes(), owners.size());
  }
  const auto limits = c.at("limits_bytes").get<std::vector<std::size_t>>();
  Json indices = Json::array();
  Json used_limits = Json::array();
  for (const TensorBucket& bucket : assign_buckets(tensors, limits)) {
    indices.push_back(bucket.indices);
    used_limits.push_back(bucket.limit_bytes);
  }
  check_json(indices, c.at("buckets"));
  check_json(used_limits, c.at("bucket_limits"));
  if (!c.contains("broadcasts")) return true;

  const RecordingComm comm;
  sync_params_and_buffers(comm, tensors, {.bucket_bytes = limits[0]});
  std::vector<std::vector<std::byte>> expected;
  for (const Json& broadcast : c.at("broadcasts")) {
    std::vector<std::byte>& flat = expected.emplace_back();
    for (const auto index : broadcast.at("tensors").get<std::vector<std::size_t>>()) {
      flat.insert(flat.end(), tensors[index].bytes().begin(), tensors[index].bytes().end());
    }
    CHECK(flat.size() == dtype_from(broadcast).bytes(broadcast.at("numel")));
  }
  CHECK((*comm.sent == expected));
  return true;
}

inline bool check_verify(const Json& c) {
  const auto comm = ranks_for_case(c.at("world"));
  if (!comm) return false;
  std::vector<ParamShape> params;
  for (const Json& param : c.at("params").at(static_cast<std::size_t>(comm->rank()))) {
    ParamShape& made = params.emplace_back(ParamShape{"", shape_from(param.at("shape"))});
    if (!param.value("column_major", false)) continue;
    for (std::int64_t stride = 1; const std::int64_t size : made.shape) {
      made.strides.push_back(std::exchange(stride, stride * size));
    }
  }
  const Json& ranks = c.at("ranks");
  const bool fails =
      std::any_of(ranks.begin(), ranks.end(), [](const Json& r) { return r.contains("error"); });
  const auto error = error_of([&] { verify_param_shapes(*comm, params); });
  CHECK(error.has_value() == fails);
  if (error) CHECK(error->code() == Errc::mismatch);
  return true;
}

inline DenseTensor filled(DType dtype, const Shape& shape, float value) {
  DenseTensor tensor = DenseTensor::allocate(dtype, shape);
  detail::visit_arithmetic(dtype, [&]<class T>(T element) {
    if constexpr (std::is_arithmetic_v<T>) {
      element = static_cast<T>(value);
    } else {
      element = T::from(value);
    }
    for (std::size_t at = 0; at < tensor.view.size_bytes(); at += sizeof element) {
      std::memcpy(tensor.view.data() + at, &element, sizeof element);
    }
  });
  return tensor;
}

inline bool check_sync(const Json& c) {
  const auto comm = ranks_for_case(c.at("world"));
  if (!comm) return false;
  std::vector<DenseTensor> owners;
  std::map<const std::byte*, int> before;
  StateDict state;
  for (int value = 10 * comm->rank(); const Json& entry : c.at("entries")) {
    if (entry.contains("tied_to")) {
      state.set(entry.at("name"), state.at(entry.at("tied_to").get<std::string>()));
    } else {
      owners.push_back(
          filled(dtype_from(entry), shape_from(entry.at("shape")), static_cast<float>(value)));
      state.set(entry.at("name"), {owners.back().view, entry.at("kind") == "buffer"});
      before[owners.back().view.data()] = value;
    }
    ++value;
  }
  const auto members = c.value("group_ranks", std::vector{comm->rank()});
  const bool member = std::count(members.begin(), members.end(), comm->rank()) != 0;
  const World group = comm->split({.color = member ? 0 : 1});
  // PyTorch lets a name in `ignore` match nothing, and overwrites a tensor that is ignored by its
  // second name.
  ModuleSyncOptions options{c.at("src"), c.at("bucket_bytes"), c.at("ignore"),
                            c.at("broadcast_buffers")};
  const auto sync = [&] { sync_module_states(group, state, options); };
  const auto absent = [&](const std::string& name) { return state.find(name) == nullptr; };
  if (member && std::any_of(options.ignore.begin(), options.ignore.end(), absent)) {
    check_error(Errc::invalid_argument, sync, "no rank has a tensor");
  }
  std::erase_if(options.ignore, absent);
  if (member) sync();
  Json fill = c.at("ranks").at(static_cast<std::size_t>(comm->rank())).at("fill");
  for (const auto& [name, entry] : state) {
    for (const std::string& ignored : options.ignore) {
      if (state.at(ignored).view.data() == entry.view.data())
        fill[name] = before.at(entry.view.data());
    }
    const DenseTensor expected = filled(entry.view.dtype(), entry.view.shape(), fill.at(name));
    CHECK(same_bytes(entry.view.bytes(), expected.view.bytes()));
  }
  return true;
}

inline bool check_utility(const Json& c) {
  const std::map<std::string, bool (*)(const Json&)> checks{
      {"replace_by_prefix", check_replace}, {"pack_kwargs", check_pack},
      {"unpack_kwargs", check_unpack},      {"recursive_to", check_recursive_to},
      {"to_kwargs", check_to_kwargs},       {"bucket_assignment", check_buckets},
      {"verify_param_shape", check_verify}, {"sync_module_states", check_sync}};
  return checks.at(c.at("op"))(c);
}

}  // namespace spillway::test
