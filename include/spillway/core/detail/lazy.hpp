#pragma once

#include <spillway/version.hpp>

namespace spillway::detail {

/// The only argument of classes and functions that are templates so that the compiler builds them,
/// and the containers in them, where they are used instead of wherever their header is included.
struct Lazy;

}  // namespace spillway::detail
