// Catch2 version 2 ships no main of its own.
#define CATCH_CONFIG_MAIN
#include <catch2/catch.hpp>
