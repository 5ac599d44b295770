#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include <spillway/shard/dtensor.hpp>

#include "tree/conformance.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

struct Layer {
  BOOST_HANA_DEFINE_STRUCT(Layer, (DenseTensor, weight), (std::optional<DenseTensor>, bias),
                           (ModuleBuffer, mean));
};

struct Model {
  std::vector<Layer> layers;
  std::map<std::string, DenseTensor> heads;
  std::filesystem::path source;
  int steps = 0;
};

Model make_model(float first) {
  Model model;
  model.layers.push_back({arange({2, 3}, first), arange({3}, first), {arange({1}, first)}});
  model.layers.push_back({arange({5000}, first), std::nullopt, {arange({0})}});
  model.heads["lm"] = model.layers[0].weight;
  return model;
}

const float* floats(const DenseTensor& tensor) {
  return reinterpret_cast<const float*>(tensor.view.data());
}

template <class Tree>
std::string paths_of(const Tree& tree) {
  std::string paths;
  for (const auto& item : state_dict(tree)) paths += item.first + ' ';
  return paths;
}

enum class Role : char { q = 5, k = 2 };
struct Opaque {
  int id = 0;
  auto operator<=>(const Opaque&) const = default;
};
struct Spelt : Opaque {
  friend std::string to_string(const Spelt& key) { return "expert" + std::to_string(key.id); }
};

/// `count` floats of `whole`, from `first`.
StateEntry part_of(const DenseTensor& whole, std::size_t first, int count) {
  return {{&whole.view.as<float>()[first], DType::f32, {count}}};
}

constexpr auto packed = pack_kwargs(std::tuple(1, 2.5), std::tuple(kwarg<"z">('c'), kwarg<"a">(4)));
static_assert(packed.first == std::tuple(1, 2.5, 'c', 4));
static_assert(std::is_same_v<decltype(packed.second), KwargKeys<"z", "a">>);
constexpr auto unpacked = unpack_kwargs(packed.first, packed.second);
static_assert(unpacked.first == std::tuple(1, 2.5) && get_kwarg<"a">(unpacked.second) == 4);
static_assert(unpacked.second == std::tuple(kwarg<"z">('c'), kwarg<"a">(4)));
static_assert(pack_kwargs(std::tuple(), std::tuple()).first == std::tuple());
static_assert(unpack_kwargs(std::tuple(1), KwargKeys<>()).first == std::tuple(1));

}  // namespace

BOOST_HANA_ADAPT_STRUCT(Model, layers, heads, source, steps);

struct Link {
  BOOST_HANA_DEFINE_STRUCT(Link, (DenseTensor, weight), (std::shared_ptr<Link>, next));
};
struct Settings {
  int size = 0;
  std::string name{};
  std::optional<std::vector<float>> scales{};
  std::unique_ptr<Settings> more{};
};

TEST_CASE("Shared pointers are followed, once around a cycle, and other values pass") {
  const auto tensor = [] { return DenseTensor::allocate(DType::f32, {2}); };
  const auto inner = std::make_shared<Link>(Link{tensor(), nullptr});
  inner->next = inner;
  const std::tuple model(Link{tensor(), inner}, std::shared_ptr<const Link>(inner), Settings());
  std::vector<std::string> paths;
  for (const auto& [path, entry] : state_dict(model)) paths.push_back(path);
  CHECK(paths == std::vector<std::string>{"0.weight", "0.next.weight", "1.weight"});

  const auto moved = recursive_to(CpuAccelerator(), std::pair(inner, inner), {});
  CHECK((moved.first != inner && moved.first == moved.second && moved.first->next == moved.first));
  CHECK(moved.first->weight.view.data() == inner->weight.view.data());
  inner->next = moved.first->next = nullptr;
}

TEST_CASE("Keyword arguments may be move-only, or tuples") {
  auto [flat, keys] = pack_kwargs(std::make_tuple(std::tuple(1, 2)),
                                  std::make_tuple(kwarg<"p">(std::make_unique<int>(7))));
  const auto [args, kwargs] = unpack_kwargs(std::move(flat), keys);
  CHECK(std::get<1>(std::get<0>(args)) == 2);
  CHECK(*get_kwarg<"p">(kwargs) == 7);
}

TEST_CASE("A state dict is drawn from a struct, in order") {
  const Model model = make_model(0);
  StateDict state = state_dict(model);
  replace_by_prefix(state, "layers.0.", "first.");
  std::string names;
  for (const auto& [name, entry] : state) names += name + (entry.is_buffer ? "* " : " ");
  CHECK(names == "layers.1.weight layers.1.mean* heads.lm first.weight first.bias first.mean* ");
  CHECK(state.at("heads.lm").view.data() == model.layers[0].weight.view.data());
  check_error(Errc::unknown_tensor, [&] { state.at("layers.0.bias"); }, "'layers.0.bias'");

  const TensorView view = model.layers[0].weight.view;
  const std::tuple mixed(std::array{view}, kwarg<"k">(OrderedDict<TensorView>{{"v", view}}),
                         std::variant<int, TensorView>(view), std::map<int, TensorView>{{7, view}});
  names.clear();
  for (const auto& item : state_dict(mixed)) names += item.first + ' ';
  CHECK(names == "0.0 k.v 2 3.7 ");

  const std::tuple owned(std::make_unique<TensorView>(view), std::unique_ptr<TensorView>(), &view);
  REQUIRE(state_dict(owned).size() == 1);
  CHECK(state_dict(owned).at("0").view.data() == view.data());
}

TEST_CASE("A path comes from a key's value, and never from its place") {
  const DenseTensor t = arange({1});
  CHECK(paths_of(std::unordered_map<Role, DenseTensor>{{Role::q, t}, {Role::k, t}}) == "2 5 ");
  CHECK(paths_of(std::unordered_map<Role, DenseTensor>{{Role::k, t}, {Role::q, t}}) == "2 5 ");
  CHECK(paths_of(std::map<std::pair<int, Role>, DenseTensor>{{{7, Role::q}, t}}) == "7,5 ");
  CHECK(paths_of(std::map<std::vector<int>, DenseTensor>{{{3, 4}, t}}) == "3,4 ");
  CHECK(paths_of(std::map<double, DenseTensor>{{0.1, t}}) == "0.1 ");
  CHECK(paths_of(std::map<std::filesystem::path, DenseTensor>{{"a/b", t}}) == "a/b ");
  CHECK(paths_of(std::map<Spelt, DenseTensor>{{{{3}}, t}}) == "expert3 ");
  CHECK(paths_of(std::pair(std::map<Opaque, std::string>{{{1}, "no tensor"}}, t)) == "1 ");

  const std::map<Opaque, DenseTensor> opaque{{{1}, t}};
  check_error(
      Errc::invalid_argument, [&] { state_dict(std::tuple(opaque)); }, "'0.?'", "to_string");
  const std::set by_address{std::make_shared<DenseTensor>(t)};
  check_error(Errc::invalid_argument, [&] { state_dict(by_address); }, "no fixed order");
  const LazyDevice device;
  CHECK(recursive_to(device, opaque, device.device()).at({1}).view.device() == device.device());
}

TEST_CASE("Keys that collide lose no value") {
  OrderedDict<int> dict{{"module.w", 1}, {"module.b", 2}, {"b", 3}};
  check_error(
      Errc::invalid_argument, [&] { replace_by_prefix(dict, "module.", ""); },
      "'module.b' would replace 'b'");
  CHECK((dict.size() == 3 && dict.at("module.w") == 1 && dict.at("b") == 3));
  check_error(Errc::invalid_argument, [] { OrderedDict<int>{{"a", 1}, {"a", 2}}; }, "twice");
}

TEST_CASE("recursive_to moves every tensor there and back, and nothing else") {
  const LazyDevice device;
  Model model = make_model(1);
  model.steps = 3;
  model.layers[0].weight.requires_grad = true;
  const auto moved = to_kwargs(device, std::tuple(model, "text"),
                               std::tuple(kwarg<"mask">(arange({2}))), device.device());
  REQUIRE(moved);
  for_each_tensor(*moved, [&](std::string_view, const DenseTensor& tensor) {
    CHECK(tensor.view.device() == device.device());
  });
  const Model& there = std::get<0>(moved->first);
  CHECK((there.steps == 3 && !there.layers[1].bias && there.layers[0].weight.requires_grad));
  CHECK(model.layers[0].weight.view.device() == Device());
  CHECK(floats(recursive_to(device, there, device.device()).heads["lm"]) ==
        floats(there.heads.at("lm")));
  CHECK(values_of(*recursive_to(device, there, Device()).layers[0].bias) ==
        std::vector<float>{1, 2, 3});

  CHECK_FALSE(to_kwargs(device, std::tuple(), std::tuple(), device.device()));
  check_error(
      Errc::invalid_argument, [&] { recursive_to(device, model, {DeviceKind::cuda, 5}); },
      "device 5");
}

TEST_CASE("A copy on the side stream lives until the consumer is done with it") {
  const LazyDevice device;
  const MoveStreams<LazyDevice> streams{device.create_stream(), device.create_stream()};
  float seen = 0;
  std::size_t allocated_then = 0;
  {
    DenseTensor source = arange({4}, 7);
    const std::weak_ptr<const void> watch = source.owner;
    const DenseTensor copy = recursive_to(device, std::move(source), device.device(), streams);
    CHECK(device.queued(*streams.side) == 1);
    CHECK_FALSE(watch.expired());
    device.enqueue(
        [&, data = floats(copy)] {
          seen = data[0];
          allocated_then = device.memory_stats().allocated_bytes;
        },
        streams.consumer);
  }
  CHECK(seen == 7);
  CHECK(allocated_then == 16);
  CHECK(device.memory_stats().allocated_bytes == 0);
}

TEST_CASE("Recorded utilities", "[ranks]") { run_recorded_cases("utils.jsonl", check_utility); }

TEST_CASE("One flipped bit is traced to its tensor and rank", "[ranks]") {
  const auto comm = first_ranks(3);
  if (!comm) return;
  const Model model = make_model(static_cast<float>(comm->rank()));
  const StateDict state = state_dict(model);
  check_error(Errc::mismatch, [&] { verify_replicas(*comm, state); }, "'layers.0.weight'");
  for (const int odd : {0, 2}) {
    sync_module_states(*comm, state, {.source = 1, .bucket_bytes = 30});
    CHECK(values_of(model.layers[1].weight).back() == 5000);
    verify_param_shapes(*comm, state);
    verify_replicas(*comm, state);
    if (comm->rank() == odd) model.layers[1].weight.view.bytes()[12'345] ^= std::byte{1};
    check_error(
        Errc::mismatch, [&] { verify_replicas(*comm, state); },
        detail::concat("'layers.1.weight' on rank ", odd));
  }
}

TEST_CASE("A DTensor's replicas are compared only with each other", "[ranks]") {
  const auto comm = first_ranks(4);
  if (!comm) return;
  const DeviceMesh mesh(*comm, {2, 2});
  const auto tensor = DTensor<World>::from_local(
      arange({2}, static_cast<float>(mesh.coordinate(1))), mesh, {Replicate{}, Shard{0}}, {4});
  verify_replicas(tensor, "w");
  if (comm->rank() == 3) tensor.local().view.bytes()[0] ^= std::byte{1};
  check_error(
      Errc::mismatch, [&] { verify_replicas(tensor, "w"); }, "'w' on rank 3 differs from rank 1");
}

TEST_CASE("Models that differ are named on every rank, and left as they were", "[ranks]") {
  const auto comm = first_ranks(3);
  if (!comm) return;
  Model model = make_model(static_cast<float>(comm->rank()));
  if (comm->rank() == 2) model.layers[0].bias = arange({4});
  const StateDict state = state_dict(model);
  const char* const words = "'layers.0.bias' is [4] on rank 2, but [3] on rank 0";
  check_error(Errc::mismatch, [&] { verify_param_shapes(*comm, state); }, words);
  check_error(Errc::mismatch, [&] { sync_module_states(*comm, state); }, "'layers.0.bias'");
  CHECK(values_of(model.layers[0].weight)[0] == static_cast<float>(comm->rank()));

  std::vector<ParamShape> params{{"a", {2}}, {"b", {2}}};
  if (comm->rank() == 1) params.pop_back();
  check_error(
      Errc::mismatch, [&] { verify_param_shapes(*comm, params); }, "'b' is missing on rank 1");
  check_error(
      Errc::invalid_argument, [&] { sync_params_and_buffers(*comm, {}, {.source = 3}); },
      "no rank 3");
}

TEST_CASE("Ranks match their tensors by name", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const bool first = comm->rank() == 0;
  std::unordered_map<Role, DenseTensor> model;
  model[first ? Role::q : Role::k] = arange({1}, 1);
  model[first ? Role::k : Role::q] = arange({1}, 2);
  const StateEntry q{model[Role::q].view};
  const StateEntry k{model[Role::k].view};
  const StateDict named = first ? StateDict{{"q", q}, {"k", k}} : StateDict{{"k", k}, {"q", q}};
  check_error(Errc::mismatch, [&] { verify_replicas(*comm, named); }, "' on rank 1 differs");
  for (const StateDict& state : {state_dict(model), named}) {
    sync_module_states(*comm, state);
    CHECK((values_of(model[Role::q])[0] == 1 && values_of(model[Role::k])[0] == 2));
    verify_replicas(*comm, state);
    if (!first) q.view.as<float>()[0] = 9;
  }

  const StateDict renamed{{"k", k}, {first ? "q" : "v", k}};
  const char* const words = "'q' is missing on rank 1";
  check_error(Errc::mismatch, [&] { verify_replicas(*comm, renamed); }, words);
  check_error(Errc::mismatch, [&] { verify_param_shapes(*comm, renamed); }, words);
  check_error(Errc::mismatch, [&] { sync_module_states(*comm, renamed); }, words);
  const StateDict none_on_first = first ? StateDict() : named;
  check_error(
      Errc::mismatch, [&] { sync_module_states(*comm, none_on_first); },
      "'k' is missing on rank 0");
}

TEST_CASE("Ranks must agree on which tensors share memory", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const auto rank = static_cast<std::size_t>(comm->rank());
  const DenseTensor memory = arange({300'008}, static_cast<float>(rank));
  const auto with_head = [&](std::size_t first, int count) {
    return StateDict{{"encoder", part_of(memory, 0, 4)},
                     {"decoder", part_of(memory, 4, 4)},
                     {"head", part_of(memory, first, count)}};
  };
  const auto refused = [&](const StateDict& state, const char* words) {
    check_error(Errc::mismatch, [&] { sync_module_states(*comm, state); }, "'head'", words);
    std::vector<TensorView> list;
    for (const auto& item : state) list.push_back(item.second.view);
    check_error(Errc::mismatch, [&] { sync_params_and_buffers(*comm, list); }, "tied to tensor 0");
  };
  refused(with_head(4 * rank, 4), "tied to 'decoder' on rank 1");
  refused(with_head(1 + rank, 2), "at byte 8 on rank 1");
  refused(with_head(8 * rank, 4), "tied to 'encoder' on rank 0");
  CHECK(values_of(memory)[0] == static_cast<float>(rank));

  sync_module_states(*comm, with_head(6, 300'002));  // Long enough to go unpacked.
  CHECK((values_of(memory) == values_of(arange({300'008}))));
}

TEST_CASE("What is ignored is never overwritten", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const DenseTensor memory = arange({4}, comm->rank() == 0 ? 0.0F : 10.0F);
  StateDict state{{"alias", part_of(memory, 0, 1)},
                  {detail::concat("experts.", comm->rank()), part_of(memory, 0, 2)},
                  {"experts_gate", part_of(memory, 2, 2)}};
  const auto sync = [&](std::vector<std::string> ignore) {
    sync_module_states(*comm, state, {.ignore = std::move(ignore)});
  };
  sync({"experts"});
  sync({"experts."});
  sync({"experts.0", "experts.1"});
  sync({detail::concat("experts.", comm->rank())});
  check_error(Errc::invalid_argument, [&] { sync({"experts", "expert"}); }, "'expert'");
  if (comm->rank() == 1) state.set("flat", {memory.view});
  check_error(Errc::invalid_argument, [&] { sync({"experts"}); }, "'flat' shares");
  if (comm->rank() == 1) CHECK(values_of(memory) == std::vector<float>{10, 11, 2, 3});

  const StateDict same{{"experts.0", part_of(memory, 0, 2)}};
  sync_module_states(*comm, same, {.ignore = {"experts"}});
  if (comm->rank() == 1) CHECK(values_of(memory)[0] == 10);
}

TEST_CASE("Tensors on a device are never half synced", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const auto own = static_cast<float>(comm->rank());
  const DenseTensor a = arange({2}, own);
  const DenseTensor b = arange({2}, 10 + own);
  const StateDict in_order{{"a", {a.view}}, {"b", {b.view}}};

  const TensorView far(b.view.data(), DType::f32, {2}, {DeviceKind::cuda, 0});
  const StateDict on_device{{"a", {a.view}}, {"b", {far}}};
  const StateDict& mixed = own == 0 ? in_order : on_device;
  check_error(Errc::mismatch, [&] { sync_module_states(*comm, mixed); }, "in device memory");
  check_error(Errc::mismatch, [&] { verify_replicas(*comm, mixed); }, "in device memory");
  check_error(Errc::invalid_argument, [&] { sync_module_states(*comm, on_device); }, "the host");
  CHECK(values_of(a)[0] == own);
}
