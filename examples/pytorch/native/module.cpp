// The store as Python sees it: spillway._cpu, or spillway._cuda. _cpu.pyi describes both.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/plan/chrome_trace.hpp>

#include "window.hpp"

namespace binding {
namespace {

namespace nb = nanobind;
using Path = std::filesystem::path;
using Sizes = std::vector<std::int64_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

constexpr const char* capsule_name = "dltensor";

/// Erasing waits for transfers, and the last owner may or may not have the GIL.
void delete_without_gil(Bytes* bytes) {
  std::optional<nb::gil_scoped_release> release;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release.emplace();
  delete bytes;
}

struct StoreHandle {
  std::shared_ptr<Store> store;

  /// Plans match tensors by name, so one that is made anew in each step takes the same again.
  std::string free_name(const std::string& wanted) const {
    std::string name = wanted;
    for (int count = 2; store->contains(name); ++count) name = wanted + '#' + std::to_string(count);
    return name;
  }
};
struct BytesHandle {
  BytesHandle(const StoreHandle& of, spillway::TensorId id)
      : bytes(new Bytes(of.store, id), delete_without_gil) {}
  std::shared_ptr<Bytes> bytes;
};
struct WindowHandle {
  std::shared_ptr<Window> window = std::make_shared<Window>();
};

nb::object to_capsule(spillway::DlpackPtr<> managed) {
  PyObject* capsule = PyCapsule_New(managed.get(), capsule_name, [](PyObject* self) {
    if (PyCapsule_IsValid(self, capsule_name) == 0) return;  // Its consumer has renamed it.
    const spillway::DlpackPtr<> unused(
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, capsule_name)));
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = managed.release();
  return nb::steal(capsule);
}

spillway::TensorView view_of(nb::handle capsule) {
  const void* managed = PyCapsule_GetPointer(capsule.ptr(), capsule_name);
  if (managed == nullptr) throw nb::python_error();
  return spillway::from_dlpack(static_cast<const DLManagedTensor*>(managed)->dl_tensor);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const spillway::Error& error) {
    const char* kind = error.code() == spillway::Errc::over_budget ? "OverBudget" : "Error";
    const std::string_view text = error.what();  // Paths need not be UTF-8.
    const nb::object message = nb::steal(
        PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
    const nb::object type = nb::module_::import_("spillway._errors").attr(kind);
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

nb::dict stats_of(const StoreHandle& self) {
  const spillway::StoreStats stats = self.store->stats();
  nb::dict all;
  all["budget_bytes"] = self.store->budget_bytes();
  all["used_bytes"] = stats.used_bytes;
  all["peak_bytes"] = stats.peak_bytes;
  all["bytes_read"] = stats.bytes_read;
  all["bytes_written"] = stats.bytes_written;
  all["disk_bytes"] = stats.disk_bytes;
  all["remapped_bytes"] = stats.remapped_bytes;
  all["stall_seconds"] = stats.stall_seconds;
  all["demand_fetches"] = stats.demand_fetches;
  all["prefetches"] = stats.prefetches;
  all["steps"] = stats.steps;
  all["plans"] = stats.plans;
  all["off_plan_accesses"] = stats.off_plan_accesses;
  all["device_peak_bytes"] = stats.device.peak_bytes;
  all["bytes_to_device"] = stats.device.bytes_to_device;
  all["bytes_to_host"] = stats.device.bytes_to_host;
  all["backend"] = stats.io.backend;
  all["fallbacks"] = stats.io.fallbacks;
  return all;
}

auto list_safetensors(const Path& path) {
  spillway::SafetensorsListing listing = spillway::list_safetensors(path);
  std::vector<std::tuple<std::string, std::string, Sizes, std::uint64_t>> tensors;
  for (const spillway::SafetensorsEntry& entry : listing.tensors) {
    Sizes shape;
    for (std::size_t dim = 0; dim < entry.shape.rank(); ++dim) shape.push_back(entry.shape[dim]);
    tensors.emplace_back(entry.name, entry.dtype.name(), std::move(shape), entry.offset);
  }
  return std::tuple(std::move(tensors), std::move(listing.files.at(0).metadata));
}

void bind_window(nb::module_& module) {
  nb::class_<WindowHandle>(module, "Window")
      .def("lease",
           [](const WindowHandle& self, int mode, bool record, std::uintptr_t stream) {
             spillway::DlpackPtr<> managed;
             {
               const nb::gil_scoped_release release;
               managed = self.window->lease(static_cast<spillway::AccessMode>(mode),
                                            access_on(stream, record));
             }
             return to_capsule(std::move(managed));
           })
      .def(
          "abandon",
          [](const WindowHandle& self, std::uintptr_t stream) {
            self.window->abandon(access_on(stream, false));
          },
          WithoutGil())
      .def(
          "prefetch",
          [](const WindowHandle& self) {
            self.window->bytes->store().prefetch(self.window->range);
          },
          WithoutGil())
      .def("footprint", [](const WindowHandle& self) {
        return self.window->bytes->store().footprint(self.window->range);
      });
}

void bind_bytes(nb::module_& module) {
  nb::class_<BytesHandle>(module, "Bytes")
      .def("window",
           [](const BytesHandle& self, std::int64_t begin, std::int64_t end, std::size_t skip_bytes,
              std::uint8_t type_code, std::uint8_t type_bits, Sizes shape, Sizes strides) {
             WindowHandle made;
             Window& window = *made.window;
             window.bytes = self.bytes;
             window.range = self.bytes->range(begin, end);
             window.skip_bytes = skip_bytes;
             window.type = {type_code, type_bits, 1};
             window.shape = std::move(shape);
             window.strides = std::move(strides);
             return made;
           })
      .def(
          "set_resident",
          [](const BytesHandle& self, bool resident) {
            self.bytes->store().set_resident(self.bytes->id(), resident);
          },
          WithoutGil())
      .def("gather_rows",
           [](const BytesHandle& self, const Sizes& rows, nb::handle to, std::uintptr_t stream) {
             const spillway::TensorView view = view_of(to);
             const nb::gil_scoped_release release;
             self.bytes->store().gather_rows(self.bytes->id(), rows, view,
                                             access_on(stream, false));
           })
      .def("copy_out", [](const BytesHandle& self, std::int64_t begin, nb::handle to) {
        const auto bytes = view_of(to).bytes();
        const nb::gil_scoped_release release;
        self.bytes->store().copy_out(self.bytes->range(begin, begin + std::ssize(bytes)), bytes);
      });
}

void bind_store(nb::module_& module) {
  using spillway::DType;
  using Extents = std::vector<std::tuple<Path, std::uint64_t, std::uint64_t>>;
  nb::class_<StoreHandle>(module, "Store")
      .def(
          "__init__",
          [](StoreHandle* self, std::size_t budget, const std::vector<Path>& swap_dirs, int device,
             std::size_t device_budget) {
            new (self) StoreHandle{open_store(
                {.budget = budget, .swap_dirs = swap_dirs, .device_budget = device_budget},
                device)};
          },
          WithoutGil())
      .def("create",
           [](const StoreHandle& self, const std::string& name, std::int64_t rows,
              std::int64_t row_bytes) {
             return BytesHandle(
                 self, self.store->create(self.free_name(name), DType::u8, {rows, row_bytes}));
           })
      .def("attach",
           [](const StoreHandle& self, const std::string& name, std::int64_t rows,
              std::int64_t row_bytes, const Extents& pieces) {
             std::vector<spillway::FileExtent> extents;
             for (const auto& [path, offset, bytes] : pieces)
               extents.push_back({path, offset, bytes});
             return BytesHandle(self, self.store->attach(self.free_name(name), DType::u8,
                                                         {rows, row_bytes}, extents));
           })
      .def(
          "step",
          [](const StoreHandle& self, const std::string& name) { return self.store->step(name); },
          WithoutGil())
      .def(
          "keep_open",
          [](const StoreHandle& self, const Path& path) { self.store->keep_open(path); },
          WithoutGil())
      .def("stats", stats_of)
      .def("start_timeline", [](const StoreHandle& self) { self.store->start_timeline(); })
      .def(
          "stop_timeline",
          [](const StoreHandle& self) {
            return spillway::to_chrome_trace(self.store->stop_timeline());
          },
          WithoutGil())
      .def_static("budget_for", Store::budget_for);
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // Models commonly live until the process ends.
  nb::register_exception_translator(translate);
  module.def("parse_bytes", [](const std::string& text) { return spillway::parse_bytes(text); });
  module.def("list_safetensors", list_safetensors, WithoutGil());
  nb::class_<spillway::Step>(module, "Step")
      .def("join", &spillway::Step::join)
      .def("finish", &spillway::Step::finish, WithoutGil());
  bind_window(module);
  bind_bytes(module);
  bind_store(module);
}

}  // namespace
}  // namespace binding

#ifdef SPILLWAY_FOR_CUDA
NB_MODULE(_cuda, module) { binding::bind(module); }
#else
NB_MODULE(_cpu, module) { binding::bind(module); }
#endif
