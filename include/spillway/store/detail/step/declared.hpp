// Turns the accesses that a step is declared to make into a recording of a step that made them.
#pragma once

#include <span>

#include <spillway/store/detail/step/recording.hpp>
#include <spillway/store/detail/tier/catalog.hpp>

namespace spillway::detail {

inline double declared_seconds(const StepAccess& access, const Range& range) {
  constexpr double usual_bytes_per_second = 10e9;
  if (!(access.seconds >= 0 && access.seconds < 1e9)) {
    fail(Errc::invalid_argument, "step: the access to '", range.label(), "' has ", access.seconds,
         " seconds; give a time, or 0");
  }
  if (access.seconds != 0) return access.seconds;
  return static_cast<double>(range.bytes().bytes) / usual_bytes_per_second;
}

/// `size_of(access, range)` gives the size of its block, or nothing for one that is to be left out.
template <class SizeOf>
Recording recording_of(std::span<const StepAccess> declared, const Catalog& catalog,
                       SizeOf size_of) {
  Recording step;
  AccessList accesses;
  accesses.reserve(std::min(declared.size(), Recording::max_accesses));
  bool released = true;
  for (const StepAccess& access : declared) {
    const Range range = catalog.get(access.id, "step");
    const double seconds = declared_seconds(access, range);
    released = released || !access.with_previous;
    const std::optional<std::size_t> size = size_of(access, range);
    if (size && accesses.size() != Recording::max_accesses) {
      if (std::exchange(released, false)) step.ops.emplace_back();
      const auto op = static_cast<std::uint32_t>(step.ops.size() - 1);
      accesses.push_back(
          {range.key(), access.mode, op, op, *size, range.bytes(), range.tensor->spec});
    }
    if (!step.ops.empty()) step.ops.back().seconds += seconds;
  }
  step.accesses = std::make_shared<const AccessList>(std::move(accesses));
  return step;
}

}  // namespace spillway::detail
