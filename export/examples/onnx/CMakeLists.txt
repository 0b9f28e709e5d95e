cmake_minimum_required(VERSION 3.20)
project(kronos_host CXX)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(forecast forecast.cpp)
target_compile_features(forecast PRIVATE cxx_std_20)
target_include_directories(forecast SYSTEM PRIVATE ${ORT_INCLUDE})
target_link_libraries(forecast PRIVATE ${ORT_LIBRARY})
# ONNX Runtime may bring a newer C++ library than the compiler's; that is settled when the program starts.
target_link_options(forecast PRIVATE $<$<PLATFORM_ID:Linux>:-Wl,--allow-shlib-undefined>)
