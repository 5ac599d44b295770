#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <spillway/accel/generator.hpp>

namespace spillway {

/// What a checkpoint keeps beside its tensors.
struct TrainingState {
  std::uint64_t step = 0;  ///< The engine's own count.
  GeneratorState generator{};
  std::map<std::string, std::string> metadata{};  ///< Anything else, as UTF-8.
  /// `Optimizer::steps()`. The save of an optimizer sets it, and a load into one needs it.
  std::optional<std::uint64_t> optimizer_steps{};

  friend bool operator==(const TrainingState&, const TrainingState&) = default;
};

}  // namespace spillway
