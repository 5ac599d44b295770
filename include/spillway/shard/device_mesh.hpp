#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/comm/communicator.hpp>
#include <spillway/comm/detail/tell_others.hpp>
#include <spillway/shard/cut.hpp>

namespace spillway {

/// The ranks of a communicator as an N-D grid, filled row-major, with a communicator along each
/// dim. A cheap handle. Its communicators are its own, and shared with its sub-meshes of one dim.
template <Communicator Comm>
class DeviceMesh {
 public:
  /// Collective. `names` is empty, or has a different name for each dim.
  DeviceMesh(const Comm& comm, const Shape& shape, std::vector<std::string> names = {}) {
    detail::check_or_tell(comm, [&] { check(comm, shape, names); });
    State state{comm.split({}), shape, std::move(names), {}, nullptr, {}};
    const Comm& own = state.comm;
    own.wait(own.all_gather({.label = "DeviceMesh " + to_string(shape) + listed(state.names)}));
    for (std::size_t dim = 0; dim < shape.rank(); ++dim) {
      const int line = detail::mesh_neighbour(shape, own.rank(), dim, 0);
      state.dim_comms.push_back(shape.rank() == 1 ? own : own.split({.color = line}));
      state.root_dims.push_back(dim);
    }
    state_ = std::make_shared<const State>(std::move(state));
  }
  // Declared so that a move copies: a handle is never empty.
  DeviceMesh(const DeviceMesh&) = default;
  DeviceMesh& operator=(const DeviceMesh&) = default;

  const Shape& shape() const { return state_->shape; }
  const std::vector<std::string>& names() const { return state_->names; }
  int size() const { return comm().size(); }
  /// This rank's number in this mesh.
  int rank() const { return comm().rank(); }
  int coordinate(std::size_t dim) const { return comm(dim).rank(); }

  /// Over the whole mesh.
  const Comm& comm() const { return state_->comm; }
  /// Over the ranks that differ from this one only on `dim`.
  const Comm& comm(std::size_t dim) const { return state_->dim_comms[checked(dim)]; }
  const Comm& comm(std::string_view name) const { return comm(dim(name)); }
  /// Over the ranks that differ from this one only on `dims`, in the mesh's order. For some of
  /// several dims, the first call is collective over the mesh.
  const Comm& joint_comm(const std::vector<std::size_t>& dims) const {
    int first = rank();
    int last = rank();
    for (const std::size_t along : dims) {
      first = detail::mesh_neighbour(shape(), first, checked(along), 0);
      last = detail::mesh_neighbour(shape(), last, along, shape()[along] - 1);
    }
    if (last - first + 1 == size()) return comm();
    if (dims.size() == 1) return comm(dims[0]);
    auto& made = state_->joint_comms;
    if (!made.contains(dims)) made.emplace(dims, comm().split({.color = first}));
    return made.at(dims);
  }

  std::size_t dim(std::string_view name) const {
    const auto found = std::find(names().begin(), names().end(), name);
    if (found == names().end()) {
      const std::string known = listed(names());
      detail::fail(Errc::invalid_argument, "the mesh has no dim '", name, "'; its names are",
                   known.empty() ? " not set" : known);
    }
    return static_cast<std::size_t>(found - names().begin());
  }

  /// The line of the mesh through this rank. Not collective.
  DeviceMesh operator[](std::size_t along) const { return slice({along}, comm(along)); }
  DeviceMesh operator[](std::string_view name) const { return (*this)[dim(name)]; }

  /// The part of the mesh through this rank that has the named dims, in the order given.
  /// Collective over this mesh, unless there is one name.
  DeviceMesh submesh(const std::vector<std::string_view>& kept_names) const {
    if (kept_names.empty()) detail::fail(Errc::invalid_argument, "submesh: name at least one dim");
    if (kept_names.size() == 1) return (*this)[kept_names[0]];
    std::vector<std::size_t> kept;
    SplitRequest request{.color = rank()};
    detail::check_or_tell(comm(), [&] {
      for (const std::string_view name : kept_names) {
        const std::size_t along = dim(name);
        if (std::count(kept.begin(), kept.end(), along) != 0) {
          detail::fail(Errc::invalid_argument, "submesh: '", name, "' is named twice");
        }
        kept.push_back(along);
        request.color = detail::mesh_neighbour(shape(), request.color, along, 0);
        request.key = request.key * comm(along).size() + coordinate(along);
      }
    });
    comm().wait(comm().all_gather({.label = "submesh" + listed(kept_names)}));
    return slice(kept, comm().split(request));
  }

  /// The mesh that was constructed, of which this is all or a part.
  DeviceMesh root() const { return DeviceMesh(root_state()); }

  /// The same dims of the same root.
  friend bool operator==(const DeviceMesh& a, const DeviceMesh& b) {
    return a.root_state() == b.root_state() && a.state_->root_dims == b.state_->root_dims;
  }

 private:
  struct State {
    Comm comm;
    Shape shape;
    std::vector<std::string> names;
    std::vector<Comm> dim_comms;
    std::shared_ptr<const State> root;  ///< Null in the root.
    std::vector<std::size_t> root_dims;
    mutable std::map<std::vector<std::size_t>, Comm> joint_comms{};
  };

  explicit DeviceMesh(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  static std::string listed(const auto& names) {
    std::string text;
    for (const std::string_view name : names) text += detail::concat(" '", name, '\'');
    return text;
  }

  static void check(const Comm& comm, const Shape& shape, std::vector<std::string> names) {
    detail::check_mesh_shape(shape);
    if (shape.elements() != comm.size()) {
      detail::fail(Errc::invalid_argument, "DeviceMesh: ", to_string(shape), " has ",
                   shape.elements(), " places for ", comm.size(),
                   " ranks; change the shape, or split the communicator");
    }
    std::sort(names.begin(), names.end());
    if (!names.empty() && (names.size() != shape.rank() ||
                           std::adjacent_find(names.begin(), names.end()) != names.end())) {
      detail::fail(Errc::invalid_argument, "DeviceMesh: ", to_string(shape), " needs ",
                   shape.rank(), " different names, or none");
    }
  }

  std::size_t checked(std::size_t dim) const {
    if (dim >= shape().rank()) {
      detail::fail(Errc::invalid_argument, "the mesh ", to_string(shape()), " has no dim ", dim);
    }
    return dim;
  }

  const std::shared_ptr<const State>& root_state() const {
    return state_->root ? state_->root : state_;
  }

  DeviceMesh slice(const std::vector<std::size_t>& kept, const Comm& over) const {
    State state{over, {}, {}, {}, root_state(), {}};
    std::vector<std::int64_t> sizes;
    for (const std::size_t along : kept) {
      sizes.push_back(shape()[along]);
      if (!names().empty()) state.names.push_back(names()[along]);
      state.dim_comms.push_back(comm(along));
      state.root_dims.push_back(state_->root_dims[along]);
    }
    state.shape = Shape(std::span<const std::int64_t>(sizes));
    return DeviceMesh(std::make_shared<const State>(std::move(state)));
  }

  std::shared_ptr<const State> state_;
};

}  // namespace spillway
