// Seeded random programs for a store, played against plain arrays.
#pragma once

#include <functional>
#include <mutex>
#include <random>

#include "support/store.hpp"
#include "support/test.hpp"

namespace spillway::test {

/// How a player reaches what a lease shows. This one is for host memory.
struct HostEngine {
  /// The options of the next access, which may draw on the script's choices.
  template <class Access>
  static Access access(std::mt19937&) {
    return {};
  }
  /// Calls `fail`, now or later, unless the view is aligned and holds `expected`.
  static void compare(const auto&, ConstTensorView view, std::span<const std::byte> expected,
                      const auto& fail) {
    if (!same_bytes(view.bytes(), expected) || !detail::is_aligned(view.data(), 64)) fail();
  }
  static void write(const auto&, TensorView view, std::size_t at,
                    std::span<const std::byte> bytes) {
    std::copy(bytes.begin(), bytes.end(), view.bytes().subspan(at).begin());
  }
};

/// One thread's tensors, and what they should hold. It notes faults for the main thread to check.
template <class Store, class Engine = HostEngine>
class ModelPlayer {
  using Access = typename Store::Access;

 public:
  ModelPlayer(Store& store, const TempDir& dir, unsigned seed, Engine engine = {},
              std::size_t rows = 16)
      : store_(store),
        engine_(std::move(engine)),
        random_(seed),
        rows_(rows),
        most_budget_(store.budget_bytes()) {
    for (std::size_t i = 0; i < 6; ++i) {
      Model& model = models_.emplace_back();
      model.name = detail::concat(seed, '.', i);
      model.row_bytes = std::array<std::size_t, 6>{1, 100, 4096, 5000, 8192, 777}[i];
      model.bytes.resize(rows * model.row_bytes);
      if (i % 2 == 0 || !attach) {
        model.grows = i == 2;
        create(model);
        continue;
      }
      attach_model(model, dir, seed, i);
    }
  }

  /// Attached files have no checksums, so tests of silent faults do without them.
  static inline bool attach = true;
  /// How far it may lower the budget for a while. With 0 it has the store to itself, and takes
  /// nearly all of the budget away for a moment.
  std::size_t spare_bytes = 0;
  std::size_t device_budget = 0;  ///< If it is given, that is taken away too.
  std::vector<std::string> wrong;
  std::vector<Errc> errors;
  std::function<void()> on_error;

  /// Mostly the same moves each time, so that plans are made, and then strayed from.
  void play(int moves, unsigned script) {
    std::mt19937 scripted(script);
    for (int i = 0; i < moves; ++i) {
      std::mt19937 choices(random_() % 16 == 0 ? random_() : scripted());
      attempt([&] { move(choices); });
    }
  }

  /// A step's declaration, of which little will come true.
  std::vector<StepAccess> declaration() const {
    std::vector<StepAccess> accesses;
    for (const Model& model : models_) accesses.push_back({store_.rows(model.id, 0, 2)});
    return accesses;
  }

  void change_all() {
    for (Model& model : models_) {
      attempt([&] {
        const auto lease = store_.update(model.id);
        model.bytes.back() = static_cast<std::byte>(random_());
        engine_.write(Access{}, lease.view(), model.bytes.size() - 1,
                      std::span(model.bytes).last(1));
      });
    }
  }

  void check_all() {
    for (Model& model : models_) {
      attempt([&] { compare(model, {}, store_.read(model.id), 0); });
    }
  }

 private:
  struct Model {
    std::string name;
    TensorId id;
    std::size_t row_bytes = 0;
    std::vector<std::byte> bytes;
    bool grows = false;
  };

  void create(Model& model) {
    const Shape shape{rows_, model.row_bytes};
    model.id = model.grows ? store_.create_growing(model.name, DType::u8, shape)
                           : store_.create(model.name, DType::u8, shape);
  }

  /// In one extent, in two that have changed places, or as columns of a wider table.
  void attach_model(Model& model, const TempDir& dir, std::size_t seed, std::size_t kind) {
    const std::size_t size = model.bytes.size();
    const std::size_t offset = random_() % 5000;
    const auto file = random_bytes(offset + 3 * size, seed + kind);
    const auto path = dir.write(model.name, file);
    if (seed % 3 != 0) drop_from_cache(path);
    std::vector<FileExtent> extents{{path, offset, size}};
    if (kind == 3) extents = {{path, offset + size, size / 3}, {path, offset, size - size / 3}};
    if (kind == 5) extents = {{path, offset, model.row_bytes, rows_, 3 * model.row_bytes}};
    auto next = model.bytes.begin();
    for (const FileExtent& extent : extents) {
      for (std::size_t i = 0; i < extent.count; ++i) {
        next = std::copy_n(&file[extent.offset + i * extent.stride], extent.bytes, next);
      }
    }
    model.id = store_.attach(model.name, DType::u8, {rows_, model.row_bytes}, extents);
  }

  void gather(const Model& model, std::mt19937& choices) {
    std::vector<std::int64_t> rows(choices() % 6);
    std::vector<std::byte> expected;
    for (std::int64_t& row : rows) {
      const std::size_t index = choices() % rows_;
      row = static_cast<std::int64_t>(index);
      std::copy_n(&model.bytes[index * model.row_bytes], model.row_bytes,
                  std::back_inserter(expected));
    }
    std::vector<std::byte> found(expected.size());
    store_.gather_rows(model.id, rows, {found.data(), DType::u8, {rows.size(), model.row_bytes}});
    if (found != expected) note_wrong(model.name);
  }

  void change_budget(std::mt19937& choices) {
    if (spare_bytes != 0) return store_.set_budget(most_budget_ - choices() % spare_bytes);
    if constexpr (requires { store_.set_device_budget(0); }) {
      if (device_budget != 0 && choices() % 2 == 0) {
        store_.set_device_budget(choices() % 50'000);
        return store_.set_device_budget(device_budget);
      }
    }
    store_.set_budget(store_.reserved_bytes() + choices() % 50'000);
    store_.set_budget(most_budget_);
  }

  void note_wrong(const std::string& name) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    wrong.push_back(name);
  }

  template <class Action>
  void attempt(Action action) {
    const auto error = error_of(action);
    if (error) errors.push_back(error->code());
    if (error && on_error) on_error();
  }

  template <class Lease>
  void compare(const Model& model, const Access& access, const Lease& lease, std::size_t offset) {
    const ConstTensorView view = lease.view();
    engine_.compare(access, view, std::span(model.bytes).subspan(offset, view.size_bytes()),
                    [this, name = model.name] { note_wrong(name); });
  }

  void move(std::mt19937& choices) {
    Model& model = models_[choices() % models_.size()];
    const bool whole = choices() % 3 == 0;
    const std::size_t begin = whole ? 0 : choices() % rows_;
    const std::size_t end = whole ? rows_ : begin + choices() % (rows_ - begin + 1);
    const TensorId id =
        store_.rows(model.id, static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end));
    const std::size_t offset = begin * model.row_bytes;
    const auto expected = std::span(model.bytes).subspan(offset, (end - begin) * model.row_bytes);
    Access access = engine_.template access<Access>(choices);
    const auto change = [&](const WriteLease& lease, std::size_t bytes) {
      fill_random(expected.first(bytes), random_());
      engine_.write(access, lease.view(), 0, expected.first(bytes));
    };
    const auto kind = choices() % 38;
    if (kind < 10) {
      access.record = kind != 0;
      compare(model, access, store_.read(id, access), offset);
    } else if (kind < 12) {
      const auto held = store_.read(id, access);
      const auto other = engine_.template access<Access>(choices);
      compare(model, other, store_.read(model.id, other), 0);
      compare(model, access, held, offset);
    } else if (kind < 18) {
      const auto lease = store_.update(id, access);
      compare(model, access, lease, offset);
      change(lease, expected.size() / 2);
    } else if (kind < 24) {
      change(store_.overwrite(id, access), expected.size());
    } else if (kind < 28) {
      store_.prefetch(id, access);
    } else if (kind == 28) {
      store_.discard(id);
      std::fill(expected.begin(), expected.end(), std::byte{0});
    } else if (kind == 29) {
      whole ? store_.erase_all(model.name) : store_.erase(model.id);
      create(model);
      std::fill(model.bytes.begin(), model.bytes.end(), std::byte{0});
    } else if (kind == 30) {
      const std::size_t bytes = choices() % (12'500 * rows_);
      (access.host ? store_.reserve(bytes) : store_.reserve_device(bytes)).release();
    } else if (kind == 31) {
      store_.flush();
    } else if (kind == 32) {
      gather(model, choices);
    } else if (kind == 33) {
      std::vector<std::byte> found(expected.size());
      static_cast<void>(store_.is_ready(id, access));
      store_.copy_out(id, found);
      if (!same_bytes(found, expected)) note_wrong(model.name);
    } else if (kind == 34) {
      change_budget(choices);
    } else if (kind == 35 && !model.grows) {
      store_.set_resident(id, true, access);
      attempt([&] { change(store_.update(id, access), expected.size() / 3); });
      attempt([&] { compare(model, access, store_.read(model.id, access), 0); });
      store_.set_resident(id, false, access);
    } else {
      Model& growing = models_[2];
      if (!growing.grows) return;
      store_.resize(growing.id, static_cast<std::int64_t>(end));
      std::ranges::fill(std::span(growing.bytes).subspan(end * growing.row_bytes), std::byte{0});
      attempt([&] { compare(growing, access, store_.read(growing.id, access), 0); });
      store_.resize(growing.id, static_cast<std::int64_t>(rows_));
    }
  }

  Store& store_;
  Engine engine_;
  std::mt19937 random_;
  std::size_t rows_;
  std::size_t most_budget_;
  std::vector<Model> models_;
};

/// The most that one player holds at once, with 16 rows.
inline constexpr std::size_t player_bytes = 2 * 132_KiB;

inline bool all_are(const std::vector<Errc>& errors, Errc code) {
  return std::all_of(errors.begin(), errors.end(), [&](Errc error) { return error == code; });
}

}  // namespace spillway::test
