cmake_minimum_required(VERSION 3.25)

file(STRINGS include/shardinit/version.h version_lines REGEX "^#define SHARDINIT_VERSION_[A-Z]+ [0-9]+$")
string(REGEX MATCHALL "[0-9]+" version_numbers "${version_lines}")
list(JOIN version_numbers . version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/shardinit/version.h)

project(shardinit VERSION ${version} LANGUAGES NONE
        DESCRIPTION "Random weights written straight into each shard")

set(SHARDINIT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO where nvcc is found")
option(SHARDINIT_SHARED "Make shardinit::shardinit a shared library" OFF)
option(SHARDINIT_DOWNLOAD "Download the libraries that the system lacks" ON)
option(SHARDINIT_TESTS "Build the tests and examples" OFF)
option(SHARDINIT_BENCHMARKS "Build the benchmarks" OFF)
option(SHARDINIT_PYTHON "Build the Python extension" OFF)
option(SHARDINIT_SANITIZE "Build host code with ASan and UBSan" OFF)
option(SHARDINIT_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/dependencies.cmake)
include(cmake/cuda_on_cmake_3_25.cmake)
include(cmake/cuda.cmake)
include(GNUInstallDirs)
include(cmake/flags.cmake)

# The tests and the Python extension use the library's insides, so they link this one.
add_library(shardinit STATIC
  core/batch.cc
  core/finish.cc
  core/float_mode.cc
  core/key.cc
  core/layout.cc
  core/mesh_ranks.cc
  core/model.cc
  core/names.cc
  core/overlap.cc
  core/pieces.cc
  core/plan.cc
  core/resolve.cc
  core/rounding.cc
  core/shard.cc
  core/summary.cc
  core/value_range.cc
  core/philox/normal_mass.cc
  core/philox/planning.cc
  core/threefry/planning.cc
  cpu/dispatch.cc
  cpu/fill.cc
  cpu/huge_pages.cc
  cpu/integers.cc
  cpu/processor.cc
  cpu/quantize.cc
  cpu/scalar_kernels.cc
  cpu/schedule.cc
  cpu/summary.cc
  cpu/table.cc
  cpu/task_queue.cc
  cpu/task_set.cc
  cpu/team.cc
  cpu/vector_kernels.cc
  cpu/writer.cc
  cuda/grid_plan.cc
  cuda/launch_shape.cc)
shardinit_configure(shardinit)
set_target_properties(shardinit PROPERTIES
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(shardinit SYSTEM PRIVATE ${highway_headers})
set(linked_libraries OpenMP::OpenMP_CXX Threads::Threads)

add_custom_target(shardinit_check_layers
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${PROJECT_SOURCE_DIR}/cmake/check_layers.cmake
  COMMENT "Checking the direction of includes" VERBATIM)
add_dependencies(shardinit shardinit_check_layers)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT SHARDINIT_SANITIZE)
  # The kernels are written in the order that needs the fewest registers. These passes would undo
  # that order, and the spills would cost Philox a third of its speed on AVX2.
  set_source_files_properties(cpu/vector_kernels.cc PROPERTIES
    COMPILE_OPTIONS "-fno-tree-ter;-fno-tree-reassoc")
endif()

if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # It warns of each `omp simd` loop that it leaves scalar, as it does all of them under a sanitizer.
  set_source_files_properties(cpu/quantize.cc cpu/summary.cc PROPERTIES
    COMPILE_OPTIONS -Wno-pass-failed)
endif()

# Without the instruction, each multiply-add is a call to libm.
set_source_files_properties(cpu/scalar_kernels.cc PROPERTIES COMPILE_OPTIONS -fno-plt)

if(SHARDINIT_HAS_CUDA)
  target_sources(shardinit PRIVATE cuda/driver.cc cuda/fill.cc cuda/finish_kernels.cu cuda/launch.cu
    cuda/spot_check.cc cuda/status.cc)
  # The static runtime loads the driver on first use, so the library runs where there is none.
  list(APPEND linked_libraries CUDA::cudart_static)
else()
  target_sources(shardinit PRIVATE cuda/absent.cc)
endif()

add_library(shardinit_shared SHARED $<TARGET_OBJECTS:shardinit>)
add_dependencies(shardinit_shared shardinit)
shardinit_configure(shardinit_shared)
shardinit_export_only(shardinit_shared "_ZN9shardinit*; _ZNK9shardinit*")
set_target_properties(shardinit_shared PROPERTIES
  OUTPUT_NAME shardinit EXPORT_NAME shardinit LINKER_LANGUAGE CXX INSTALL_RPATH_USE_LINK_PATH ON
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

foreach(library shardinit shardinit_shared)
  target_compile_features(${library} PUBLIC cxx_std_20)
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE ${linked_libraries})
endforeach()

if(SHARDINIT_SHARED)
  set(public_library shardinit_shared)
else()
  set(public_library shardinit)
  set_target_properties(shardinit_shared PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
add_library(shardinit::shardinit ALIAS ${public_library})

if(SHARDINIT_PYTHON)
  add_subdirectory(python)
endif()
if(SHARDINIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
  add_subdirectory(tools/ptx)
  add_subdirectory(tools/cuda)
endif()
if(SHARDINIT_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
