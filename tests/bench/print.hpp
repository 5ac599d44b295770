#pragma once

#include <cstdio>

#include <nlohmann/json.hpp>

namespace bench {

/// One line, for a driver to read.
inline void print(const nlohmann::ordered_json& figures) { std::puts(figures.dump().c_str()); }

}  // namespace bench
