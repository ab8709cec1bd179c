# Finds a CUDA Toolkit, and sets SHARDINIT_HAS_CUDA. Where AUTO falls back to a CPU build it sets
# cuda_fallback_reason, which the Python package repeats on a machine with a GPU, since pip hides
# what a build prints.

include(CheckLanguage)

# A validator for find_program. `nvcc` may be a list, with arguments.
function(shardinit_is_new_enough result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE output ERROR_QUIET)
  if(output MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 12)
    set_property(GLOBAL PROPERTY shardinit_old_cuda ${CMAKE_MATCH_1})
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets CMAKE_CUDA_COMPILER in the cache, or else `problem` to why there is none to use.
function(shardinit_find_nvcc problem)
  if(NOT CMAKE_CUDA_COMPILER)
    # check_language caches its failure, which would outlast installing a toolkit.
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()

  # A compiler that the user names is the only candidate.
  set(named ${CMAKE_CUDA_COMPILER})
  if(NOT named)
    separate_arguments(named UNIX_COMMAND "$ENV{CUDACXX}")
  endif()
  if(named)
    set(is_usable TRUE)
    shardinit_is_new_enough(is_usable "${named}")
  else()
    find_program(shardinit_nvcc nvcc NO_CACHE VALIDATOR shardinit_is_new_enough
      HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT
      PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
    set(is_usable ${shardinit_nvcc})
  endif()

  get_property(old_version GLOBAL PROPERTY shardinit_old_cuda)
  if(NOT is_usable AND old_version)
    set(${problem} "the CUDA Toolkit is ${old_version}, and 12 or later is needed" PARENT_SCOPE)
  elseif(NOT is_usable)
    set(${problem} "no nvcc is on PATH, in CUDA_HOME or in /usr/local/cuda" PARENT_SCOPE)
  else()
    # check_language tries the compiler in a project of its own, which sees only the environment.
    if(NOT named)
      set(ENV{CUDACXX} ${shardinit_nvcc})
    endif()
    check_language(CUDA)
    if(NOT named)
      unset(ENV{CUDACXX})
    endif()
    if(NOT CMAKE_CUDA_COMPILER)
      set(${problem} "nvcc cannot compile a test program, perhaps because it does not support this \
C++ compiler, in which case CUDAHOSTCXX can name another" PARENT_SCOPE)
    endif()
  endif()
endfunction()

set(SHARDINIT_HAS_CUDA OFF)
set(cuda_fallback_reason "")
if(NOT SHARDINIT_CUDA)
  return()
endif()

shardinit_find_nvcc(cuda_fallback_reason)
string(TOUPPER "${SHARDINIT_CUDA}" cuda_choice)
if(cuda_fallback_reason AND cuda_choice STREQUAL "AUTO")
  message(WARNING "shardinit is being built for CPUs alone, and will not run on a GPU: "
                  "${cuda_fallback_reason}. Pass -DSHARDINIT_CUDA=OFF if that is what you want.")
  return()
elseif(cuda_fallback_reason)
  message(FATAL_ERROR "SHARDINIT_CUDA is ON, but ${cuda_fallback_reason}. "
                      "CUDACXX can name the nvcc to use.")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(shardinit_default_architectures ON)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
if(shardinit_default_architectures)
  # Machine code also runs on the later GPUs of its major version: sm_80's on the RTX 30 and 40
  # series and the L40, for example. The PTX is that of sm_80, which every later GPU can compile.
  set(architectures 80 90-real)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(SHARDINIT_CUDA_ARCHITECTURES "${architectures}" CACHE INTERNAL "")
endif()
set(SHARDINIT_HAS_CUDA ON)
