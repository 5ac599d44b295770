// A check for each kind of recorded case.
#pragma once

#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <spillway/shard/dtensor_extensions.hpp>

#include "support/recorded_cases.hpp"

namespace spillway::test {

using Mesh = DeviceMesh<World>;
using Distributed = DTensor<World>;
using Extensions = DTensorExtensions<>;

/// Null on the ranks outside it. Collective over the world the first time.
inline const Mesh* mesh_of(const Shape& shape) {
  static std::map<std::string, std::optional<Mesh>> meshes;
  if (!meshes.contains(to_string(shape))) {
    const std::optional<World> group = ranks_for_case(shape.elements());
    std::optional<Mesh>& mesh = meshes[to_string(shape)];
    if (group) mesh.emplace(*group, shape);
  }
  const std::optional<Mesh>& mesh = meshes.at(to_string(shape));
  return mesh ? &*mesh : nullptr;
}

inline Placement placement_from(const Json& json) {
  const auto text = json.get<std::string>();
  if (text == "R") return Replicate{};
  const auto number_after = [&](char mark) { return std::stoi(text.substr(text.find(mark) + 1)); };
  if (text.starts_with("SS(")) return StridedShard{number_after('('), number_after(',')};
  if (text.starts_with("S(")) return Shard{number_after('(')};
  const std::map<std::string, ReduceOp> ops{{"P(sum)", ReduceOp::sum},
                                            {"P(avg)", ReduceOp::avg},
                                            {"P(max)", ReduceOp::max},
                                            {"P(min)", ReduceOp::min}};
  return Partial{ops.at(text)};
}

inline Placements placements_from(const Json& json) {
  Placements placements;
  for (const Json& one : json) placements.push_back(placement_from(one));
  return placements;
}

inline Json json_of(const Placements& placements) {
  Json json = Json::array();
  for (const Placement& placement : placements) json.push_back(to_string(placement));
  return json;
}
inline Json json_of(const DenseTensor& tensor) {
  return {{"shape", json_of(tensor.view.shape())}, {"data", values_of(tensor)}};
}
inline Json json_of(const Box& box) {
  return {{"offsets", json_of(box.offsets)}, {"sizes", json_of(box.sizes)}};
}
inline Json json_of(const ShardMetadata& shard) {
  Json json = json_of(shard.box);
  json["rank"] = shard.owner.rank;
  return json;
}
inline Json json_of(const std::vector<ShardMetadata>& shards) {
  Json json = Json::array();
  for (const ShardMetadata& shard : shards) json.push_back(json_of(shard));
  return json;
}
inline Json json_of(const ShardedTensor& tensor) {
  Json locals = Json::array();
  for (const LocalShard& shard : tensor.local_shards) {
    Json& local = locals.emplace_back(json_of(shard.metadata));
    if (const auto* dense = std::get_if<DenseTensor>(&shard.tensor)) {
      local["data"] = values_of(*dense);
    } else {
      local["inner"] = json_of(*std::get<1>(shard.tensor));
    }
  }
  return {{"size", json_of(tensor.metadata.shape)},
          {"shards_metadata", json_of(tensor.metadata.shards)},
          {"local_shards", locals}};
}

/// A case, on a rank of its mesh.
struct MeshCase {
  const Json& recorded;
  const Mesh& mesh;
  Shape shape = shape_from(recorded.at("shape"));
  DenseTensor full = arange(shape);

  /// This rank's entry, or null in a case that is an error.
  Json own(const char* list = "ranks") const {
    return recorded.contains(list) ? recorded.at(list).at(static_cast<std::size_t>(mesh.rank()))
                                   : Json();
  }
  Mesh tp() const { return mesh[mesh.shape().rank() - 1]; }
  bool has_tp() const { return !recorded.value("tp_placement", Json()).is_null(); }
  Placement tp_placement() const { return placement_from(recorded.at("tp_placement")); }
  Distributed on_tp() const { return Distributed::distribute(full.view, tp(), {tp_placement()}); }
  Distributed placed() const {
    return Distributed::distribute(full.view, mesh, placements_from(recorded.at("placements")));
  }
};

inline void check_placement(const MeshCase& c) {
  Placements placements;
  if (c.recorded.at("via") == "fully_shard") {
    const auto tp = c.has_tp() ? std::optional(c.tp_placement()) : std::nullopt;
    placements = fully_shard_layout(DType::f32, c.shape, c.mesh.shape(), tp).placements();
    check_json(json_of(placements), c.recorded.value("placements", Json()));
  } else {
    placements = placements_from(c.recorded.at("placements"));
  }
  // Only the source's data may matter.
  const DenseTensor given = arange(c.shape, static_cast<float>(c.mesh.rank()) * 1000);
  const Distributed tensor = Distributed::distribute(given.view, c.mesh, placements);
  Json actual = json_of(tensor.local());
  actual["offset"] = json_of(tensor.layout().box(c.mesh.rank()).offsets);
  check_json(actual, c.own());
  check_json(json_of(tensor.full_tensor()), json_of(c.full));
  CHECK((Distributed::from_local(tensor.local(), c.mesh, placements).layout() == tensor.layout()));
}

inline void check_redistribute(const MeshCase& c) {
  const Placements source = placements_from(c.recorded.at("source"));
  const Layout layout(DType::f32, c.shape, c.mesh.shape(), source);
  const DenseTensor local = arange(layout.local_shape(c.mesh.rank()));
  Json own = c.own();
  if (!own.is_null()) {
    const auto input = own["input"]["data"].get<std::vector<float>>();
    REQUIRE(input.size() == values_of(local).size());
    std::copy(input.begin(), input.end(), local.view.as<float>().begin());
  }
  const Distributed result = Distributed::from_local(local, c.mesh, source, c.shape)
                                 .redistribute(placements_from(c.recorded.at("target")));
  check_json(json_of(local), own["input"]);
  check_json(json_of(result.local()), own["result"]);
  check_json(values_of(result.full_tensor()), c.recorded.value("global", Json()));
}

inline void check_boxes(const MeshCase& c) {
  const Distributed tensor = c.placed();
  const ShardedTensorMetadata metadata = Extensions().sharded_tensor_metadata(tensor);
  Json own = c.own();
  if (c.recorded.contains("boxes")) {
    own = {{"get_box_for", c.recorded.at("boxes")},
           {"get_local_box", c.own("boxes")},
           {"shard_md", c.own("boxes")},
           {"sharded_tensor_md", c.recorded.at("boxes")}};
    own["shard_md"]["rank"] = c.mesh.rank();
    for (int rank = 0; Json & shard : own["sharded_tensor_md"]) shard["rank"] = rank++;
  }
  Json boxes = Json::array();
  for (int rank = 0; rank < c.mesh.size(); ++rank) {
    boxes.push_back(json_of(Extensions::box_for(tensor, rank)));
  }
  check_json(boxes, own["get_box_for"]);
  check_json(json_of(Extensions::local_box(tensor)), own["get_local_box"]);
  check_json(json_of(Extensions::shard_metadata(tensor)), own["shard_md"]);
  check_json(json_of(metadata.shards), own["sharded_tensor_md"]);
}

inline void check_chunk_tensor(const MeshCase& c) {
  const Extensions extensions;
  const World& fsdp = c.mesh.comm(0);
  const Json& input = c.recorded.at("input");
  ShardedTensor result;
  if (input == "plain") {
    result = extensions.chunk_tensor(c.full.view, fsdp);
  } else if (input == "sharded_tensor") {
    const Distributed tensor = c.on_tp();
    result = extensions.chunk_tensor(
        ShardedTensor{extensions.sharded_tensor_metadata(tensor),
                      {{Extensions::shard_metadata(tensor), tensor.local()}}},
        fsdp);
  } else if (input == "dtensor") {
    result = extensions.chunk_tensor(c.on_tp(), fsdp);
  } else {
    const Placements whole(c.mesh.shape().rank(), Replicate{});
    result = extensions.chunk_tensor(Distributed::distribute(c.full.view, c.mesh, whole), fsdp);
  }
  const bool corrected = c.recorded.contains("results");
  const Json expected = corrected ? c.own("results") : c.own().at("result");
  check_json(json_of(result), expected);

  const Json loaded = json_of(Extensions::pre_load_state_dict_transform(result));
  const bool nested = input != "plain";
  check_json(loaded, nested ? expected.at("local_shards").at(0).at("inner") : expected);
  if (corrected) return;
  Json shards = loaded.at("local_shards");
  for (Json& shard : shards) shard.erase("data");
  check_json({{"tensor", nested ? "inner" : "same"}, {"shards", shards}},
             c.own().at("pre_load_state_dict"));
}

inline void check_chunk_dtensor(const MeshCase& c) {
  const Mesh given =
      c.recorded.at("device_mesh") == "root" ? c.mesh : c.mesh[c.mesh.shape().rank() - 2];
  const Distributed result = c.has_tp() ? Extensions::chunk_dtensor(c.on_tp(), given)
                                        : Extensions::chunk_dtensor(c.full.view, given);
  check_json({{"size", json_of(result.shape())},
              {"placements", json_of(result.placements())},
              {"local", json_of(result.local())},
              {"all_gathered", json_of(Extensions::all_gather_dtensor(result, c.mesh))}},
             c.own());
}

inline void check_all_gather(const MeshCase& c) {
  const Mesh parent = c.recorded.at("parent_mesh") == "same" ? c.mesh : c.tp();
  check_json(json_of(Extensions::all_gather_dtensor(c.placed(), parent)), c.own());
}

inline void check_flatten(const MeshCase& c) {
  const auto [flat, spec] = Extensions::pre_flatten_transform(c.placed());
  const Distributed again = Extensions().post_unflatten_transform(flat, spec);
  const Json unflattened{{"size", json_of(again.shape())},
                         {"placements", json_of(again.placements())}};
  check_json({{"flat", json_of(flat)}, {"unflattened", unflattened}}, c.own());
  CHECK(again.local().view.data() == flat.view.data());
  CHECK((flat.requires_grad && !flat.flattened && again.local().flattened));
}

inline Device device_from(const std::string& text) {
  if (text == "cpu") return {};
  return {DeviceKind::cuda, std::stoi(text.substr(text.find(':') + 1))};
}
inline std::vector<ShardOwner> owners_from(const Json& json) {
  std::vector<ShardOwner> owners;
  for (const auto& text : json.get<std::vector<std::string>>()) {
    owners.push_back({std::stoi(text.substr(5)), device_from(text.substr(text.find('/') + 1))});
  }
  return owners;
}

inline bool check_rewrite_spec(const Json& recorded) {
  std::vector<ShardOwner> owners = owners_from(recorded.at("spec_placements"));
  EnumerableShardingSpec listed;
  for (const ShardOwner& owner : owners) listed.shards.push_back({{}, owner});
  ShardingSpec spec = listed;
  if (recorded.at("spec") == "chunk") spec = ChunkShardingSpec{0, owners};
  const bool changed =
      rewrite_spec_if_needed(spec, device_from(recorded.at("tensor_device")), recorded.at("rank"));
  CHECK(changed == !recorded.at("same_object").get<bool>());
  if (const auto* chunks = std::get_if<ChunkShardingSpec>(&spec)) {
    owners = chunks->owners;
  } else {
    CHECK((std::get<EnumerableShardingSpec>(spec).shards == listed.shards));
  }
  CHECK((owners == owners_from(recorded.at("result"))));
  return true;
}

inline bool on_mesh(const Json& recorded, void (*check)(const MeshCase&)) {
  const Mesh* const mesh = mesh_of(shape_from(recorded.at("mesh")));
  if (mesh != nullptr) check({recorded, *mesh});
  return mesh != nullptr;
}

template <class Parent>
concept TakenAsMesh = requires(const Distributed& tensor, Parent parent) {
  Extensions::chunk_dtensor(tensor, parent);
} || requires(const Distributed& tensor, Parent parent) {
  Extensions::all_gather_dtensor(tensor, parent);
};
static_assert(TakenAsMesh<Mesh> && !TakenAsMesh<std::nullptr_t> && !TakenAsMesh<std::nullopt_t>);

inline bool check_extension(const Json& recorded) {
  if (recorded.value("device_mesh", "") == "none" || recorded.value("parent_mesh", "") == "none") {
    throw SkippedCase{"passing no mesh does not compile, which a static_assert checks"};
  }
  const auto op = recorded.at("op").get<std::string>();
  if (op == "rewrite_spec_if_needed") return check_rewrite_spec(recorded);
  const std::map<std::string, void (*)(const MeshCase&)> checks{
      {"get_box", check_boxes},
      {"chunk_tensor", check_chunk_tensor},
      {"chunk_dtensor", check_chunk_dtensor},
      {"all_gather_dtensor", check_all_gather},
      {"flatten_unflatten", check_flatten}};
  return on_mesh(recorded, checks.at(op));
}

}  // namespace spillway::test
