# Finds each library on the system, or else downloads a pinned release of it. Nothing has a slow
# fallback.

include(CheckLanguage)
include(FetchContent)

# Each release is an archive and its SHA-256.
set(highway_release
  https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
  e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c)
set(random123_release
  https://github.com/DEShawResearch/random123/archive/refs/tags/v1.14.0.tar.gz
  effafd8656b18030b2a5b995cd3650c51a7c45052e6e1c21e48b9fa7a59d926e)
set(dlpack_release
  https://github.com/dmlc/dlpack/archive/v1.3.tar.gz
  f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f)
set(googletest_release
  https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
  6e3191c1455468b3fc35a417fb565c1c5071aee1b7e7f85e30cf48a98d37d8b5)
set(benchmark_release
  https://github.com/google/benchmark/archive/v1.9.5.tar.gz
  9631341c82bac4a288bef951f8b26b41f69021794184ece969f8473977eaa340)

# All that is missing goes into one message, with its Debian packages.
set(missing_names "")
set(missing_packages "")
set(downloads "")

macro(shardinit_require found what package)
  if(NOT ${found})
    list(APPEND missing_names "${what}")
    list(APPEND missing_packages ${package})
  endif()
endmacro()

# For a library that has a release above. A local copy needs no leave to download.
macro(shardinit_require_or_download found what package name)
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_SHARDINIT_${name} local_copy)
  if(${local_copy} OR (SHARDINIT_DOWNLOAD AND NOT ${found}))
    list(APPEND downloads ${name})
    set(${name}_package ${package})
  else()
    shardinit_require(${found} "${what}" ${package})
  endif()
endmacro()

# Sets <name>_SOURCE_DIR. The other arguments go to FetchContent_Declare. The prefix keeps our
# declaration from taking the place of a parent project's own.
function(shardinit_download name)
  list(GET ${name}_release 0 url)
  list(GET ${name}_release 1 sha256)
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_SHARDINIT_${name} local_copy)
  if(NOT ${local_copy})
    message(NOTICE "shardinit: ${name} is not installed, so it comes from ${url}. Without a network, "
                   "install it (${${name}_package} on Debian), or unpack that archive and pass "
                   "-D${local_copy}=<its folder>.")
  endif()
  FetchContent_Declare(shardinit_${name} URL ${url} URL_HASH SHA256=${sha256} ${ARGN})
  FetchContent_MakeAvailable(shardinit_${name})
  set(${name}_SOURCE_DIR ${shardinit_${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

check_language(CXX)
shardinit_require(CMAKE_CXX_COMPILER "a C++20 compiler" g++)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Threads REQUIRED)
  find_package(OpenMP QUIET COMPONENTS CXX)
  shardinit_require(OpenMP_CXX_FOUND "OpenMP for this compiler" libomp-dev)
else()
  # check_language caches its failure, which would outlast installing the compiler.
  unset(CMAKE_CXX_COMPILER CACHE)
endif()

find_package(hwy 1.0.3 CONFIG QUIET)
shardinit_require_or_download(hwy_FOUND "Highway 1.0.3 or later" libhwy-dev highway)
if(hwy_FOUND)
  get_target_property(highway_headers hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
endif()

find_path(SHARDINIT_RANDOM123_DIR Random123/philox.h)
shardinit_require_or_download(SHARDINIT_RANDOM123_DIR Random123 librandom123-dev random123)
set(random123_headers ${SHARDINIT_RANDOM123_DIR})

if(SHARDINIT_PYTHON)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
  shardinit_require(Python_FOUND "Python 3.11 or later with its headers" python3-dev)
  find_path(SHARDINIT_DLPACK_DIR dlpack/dlpack.h)
  shardinit_require_or_download(SHARDINIT_DLPACK_DIR DLPack libdlpack-dev dlpack)
  set(dlpack_headers ${SHARDINIT_DLPACK_DIR})
endif()
if(SHARDINIT_TESTS)
  find_package(GTest QUIET)
  shardinit_require_or_download(GTest_FOUND GoogleTest libgtest-dev googletest)
endif()
if(SHARDINIT_BENCHMARKS)
  find_package(benchmark CONFIG QUIET)
  shardinit_require_or_download(benchmark_FOUND "Google Benchmark" libbenchmark-dev benchmark)
endif()

if(missing_packages)
  list(JOIN missing_names "; " names)
  list(JOIN missing_packages " " packages)
  message(FATAL_ERROR "shardinit needs: ${names}. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${packages}\n"
                      "Elsewhere, add their prefixes to CMAKE_PREFIX_PATH.")
endif()

# Of these three only the headers are used. A SOURCE_SUBDIR that does not exist keeps FetchContent
# from adding their targets.
if(highway IN_LIST downloads)
  shardinit_download(highway SOURCE_SUBDIR none)
  set(highway_headers ${highway_SOURCE_DIR})
endif()
if(random123 IN_LIST downloads)
  shardinit_download(random123 SOURCE_SUBDIR none)
  set(random123_headers ${random123_SOURCE_DIR}/include)
endif()
if(dlpack IN_LIST downloads)
  shardinit_download(dlpack SOURCE_SUBDIR none)
  set(dlpack_headers ${dlpack_SOURCE_DIR}/include)
endif()

if(googletest IN_LIST downloads)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  shardinit_download(googletest SYSTEM)
endif()
if(benchmark IN_LIST downloads)
  set(BENCHMARK_ENABLE_INSTALL OFF)
  set(BENCHMARK_ENABLE_TESTING OFF)
  set(BENCHMARK_ENABLE_WERROR OFF)
  shardinit_download(benchmark SYSTEM)
endif()
