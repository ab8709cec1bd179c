# A target that links shardinit gets C++20 for its CUDA files too. CMake before 3.25.2 does not know
# nvcc's flag for that, and would stop. These are in the cache so that every folder sees them.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
endif()

# Takes the arguments of find_package. CMake 3.25 would stop on a toolkit without nvToolsExt, such as
# CUDA 13, as it marks that library as deprecated. It does so only for projects that require 3.25.
function(shardinit_find_cuda_toolkit)
  set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
  find_package(CUDAToolkit ${ARGN})
  set(CUDAToolkit_VERSION ${CUDAToolkit_VERSION} PARENT_SCOPE)
  set(CUDAToolkit_INCLUDE_DIRS ${CUDAToolkit_INCLUDE_DIRS} PARENT_SCOPE)
endfunction()
