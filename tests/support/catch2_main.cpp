// Catch2 version 2 ships no main of its own. Like version 3's, this one fails if a filter matches
// no test.
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): `run` catches.
  Catch::Session session;
  session.configData().warnings = Catch::WarnAbout::NoTests;
  return session.run(argc, argv);
}
