// The least program that shows that a way in gives the headers, the flags and the libraries. With
// FULL it must find what spillway.hpp needs too.
#include <cstdio>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/io/auto_io.hpp>

#if defined(FULL) && !(__has_include(<Eigen/Core>) && __has_include(<nlohmann/json.hpp>) && \
                       __has_include(<boost/hana.hpp>) && __has_include(<range/v3/version.hpp>))
#error "a dependency of spillway.hpp is not on the include path"
#endif

int main() {  // NOLINT(bugprone-exception-escape)
  const spillway::AutoIo backend;
  const bool built_in = backend.info().fallback.find("not built in") == std::string::npos;
  std::printf("%d.%d.%d %s liburing, %016jx\n", SPILLWAY_VERSION_MAJOR, SPILLWAY_VERSION_MINOR,
              SPILLWAY_VERSION_PATCH, built_in ? "with" : "without",
              std::uintmax_t{spillway::detail::checksum("")});
}
