# A target that links shardinit gets C++20 for its CUDA files too. CMake before 3.25.2 does not know
# nvcc's flag for that, and would stop. These are in the cache so that every folder sees them.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
endif()
