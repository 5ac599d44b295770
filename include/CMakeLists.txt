# For add_subdirectory(spillway/include), and FetchContent with SOURCE_SUBDIR include. It builds and
# installs nothing.
cmake_minimum_required(VERSION 3.16...4.0)
project(spillway LANGUAGES CXX)

set(SPILLWAY_LIBURING AUTO CACHE STRING "Use io_uring through liburing: ON, OFF or AUTO")

if(TARGET spillway::spillway)
  return()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/spillway-targets.cmake")
_spillway_add_core("${CMAKE_CURRENT_LIST_DIR}" ${SPILLWAY_LIBURING} GLOBAL)
_spillway_add_full("${CMAKE_CURRENT_LIST_DIR}" GLOBAL)

get_property(missing TARGET spillway::spillway PROPERTY _spillway_missing)
if(missing)
  message(FATAL_ERROR "spillway cannot find: ${missing}. Install it, or add it to CMAKE_PREFIX_PATH.")
endif()
