#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <tuple>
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

TEST_CASE("Tensors in another order or on a device are never half synced", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const auto own = static_cast<float>(comm->rank());
  const DenseTensor a = arange({2}, own);
  const DenseTensor b = arange({2}, 10 + own);
  const StateDict in_order{{"a", {a.view}}, {"b", {b.view}}};
  const StateDict swapped{{"b", {b.view}}, {"a", {a.view}}};
  check_error(
      Errc::mismatch, [&] { sync_module_states(*comm, own == 0 ? in_order : swapped); },
      "named 'b' on rank 1");

  const TensorView far(b.view.data(), DType::f32, {2}, {DeviceKind::cuda, 0});
  const StateDict on_device{{"a", {a.view}}, {"b", {far}}};
  const StateDict& mixed = own == 0 ? in_order : on_device;
  check_error(Errc::mismatch, [&] { sync_module_states(*comm, mixed); }, "in device memory");
  check_error(Errc::mismatch, [&] { verify_replicas(*comm, mixed); }, "in device memory");
  check_error(Errc::invalid_argument, [&] { sync_module_states(*comm, on_device); }, "the host");
  CHECK(values_of(a)[0] == own);
}
