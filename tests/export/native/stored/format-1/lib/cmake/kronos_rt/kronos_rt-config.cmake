# find_package(kronos_rt) defines the target kronos_rt::kronos_rt, and kronos_rt_MODEL, the folder to open.
get_filename_component(kronos_rt_MODEL "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET kronos_rt::kronos_rt)
  add_library(kronos_rt::kronos_rt SHARED IMPORTED)
  set_target_properties(
    kronos_rt::kronos_rt PROPERTIES
    IMPORTED_LOCATION "${kronos_rt_MODEL}/lib/libkronos_rt.so"
    IMPORTED_SONAME libkronos_rt.so
    INTERFACE_INCLUDE_DIRECTORIES "${kronos_rt_MODEL}/include")
endif()
