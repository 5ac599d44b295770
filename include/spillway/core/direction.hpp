#pragma once

#include <spillway/version.hpp>

namespace spillway {

/// Which way data moves: `read` toward the computation, `write` away from it.
enum class Direction { read, write };

}  // namespace spillway
