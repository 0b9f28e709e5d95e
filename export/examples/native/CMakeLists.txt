cmake_minimum_required(VERSION 3.20)
project(kronos_replay CXX)

# Name the folder that `kronos-rt export --format native` wrote in CMAKE_PREFIX_PATH.
find_package(kronos_rt REQUIRED)

add_executable(replay replay.cpp)
target_compile_features(replay PRIVATE cxx_std_20)
target_link_libraries(replay PRIVATE kronos_rt::kronos_rt)
