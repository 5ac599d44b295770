# Defines spillway::spillway, for the swapper and the store, and spillway::full, which adds what
# spillway.hpp needs. Both the installed package and the source tree use it.

# Gives `target` the folder of `header`, or the project's own target `theirs` if there is one.
function(_spillway_use target include_dir header theirs)
  if(TARGET ${theirs})
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES ${theirs})
    return()
  endif()
  string(MAKE_C_IDENTIFIER "spillway_${header}_DIR" folder)
  find_path(${folder} ${header} HINTS "${include_dir}/spillway-bundled" PATH_SUFFIXES eigen3)
  if(${folder})
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${${folder}}")
  else()
    set_property(TARGET ${target} APPEND PROPERTY _spillway_missing "<${header}>")
    # CMake names a target that does not exist only if something links to it.
    string(MAKE_C_IDENTIFIER "${header}" name)
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES spillway::cannot_find_${name})
  endif()
endfunction()

# ARGN is GLOBAL, or nothing. With `liburing` as ON it is required, and as AUTO used if it is there.
function(_spillway_add_core include_dir liburing)
  add_library(spillway::spillway INTERFACE IMPORTED ${ARGN})
  set_target_properties(spillway::spillway PROPERTIES
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES -pthread)
  _spillway_use(spillway::spillway "${include_dir}" xxhash.h xxHash::xxhash)
  if(NOT liburing)
    return()
  endif()
  find_path(spillway_liburing_h_DIR liburing.h)
  find_library(spillway_uring_LIBRARY uring)
  if(spillway_liburing_h_DIR AND spillway_uring_LIBRARY)
    set_property(TARGET spillway::spillway APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${spillway_liburing_h_DIR}")
    set_property(TARGET spillway::spillway APPEND PROPERTY INTERFACE_LINK_LIBRARIES "${spillway_uring_LIBRARY}")
    set_property(TARGET spillway::spillway PROPERTY INTERFACE_COMPILE_DEFINITIONS SPILLWAY_WITH_LIBURING)
  elseif(NOT liburing STREQUAL "AUTO")
    set_property(TARGET spillway::spillway APPEND PROPERTY _spillway_missing liburing)
  endif()
endfunction()

function(_spillway_add_full include_dir)
  add_library(spillway::full INTERFACE IMPORTED ${ARGN})
  set_target_properties(spillway::full PROPERTIES INTERFACE_LINK_LIBRARIES spillway::spillway)
  _spillway_use(spillway::full "${include_dir}" Eigen/Core Eigen3::Eigen)
  _spillway_use(spillway::full "${include_dir}" nlohmann/json.hpp nlohmann_json::nlohmann_json)
  _spillway_use(spillway::full "${include_dir}" boost/hana.hpp Boost::hana)
  _spillway_use(spillway::full "${include_dir}" range/v3/version.hpp range-v3::range-v3)
endfunction()
