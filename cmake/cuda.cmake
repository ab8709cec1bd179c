# Finds a CUDA Toolkit, and sets SHARDINIT_HAS_CUDA. Where AUTO falls back to a CPU build it sets
# cuda_fallback_reason, which the Python package repeats on a machine with a GPU, since pip hides
# what a build prints.

# Whether this nvcc compiles C++20 with that C++ compiler, or with its default one if that is empty.
function(shardinit_try_nvcc result nvcc host_compiler)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/nvcc_probe.cu)
  file(WRITE ${probe} "#include <span>\n__global__ void probe(std::span<int>) {}\n")
  list(TRANSFORM host_compiler PREPEND -ccbin=)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
  execute_process(COMMAND ${nvcc} ${host_compiler} -forward-unknown-to-host-compiler ${flags}
                          -std=c++20 -c ${probe} -o ${probe}.o
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    set(${result} TRUE PARENT_SCOPE)
  else()
    set(${result} FALSE PARENT_SCOPE)
    string(SUBSTRING "${output}" 0 1000 output)
    set_property(GLOBAL PROPERTY shardinit_nvcc_output "\nIt ended with: ${status}\n${output}")
  endif()
endfunction()

# A validator for find_program, which can answer only through global properties. `nvcc` may be a
# list, with arguments.
function(shardinit_validate_nvcc result nvcc)
  list(GET nvcc 0 program)
  set(${result} FALSE PARENT_SCOPE)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE output ERROR_QUIET)
  if(output MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 12)
    set_property(GLOBAL PROPERTY shardinit_nvcc_problem
      "${program} is of CUDA ${CMAKE_MATCH_1}, and 12 or later is needed")
    return()
  endif()

  set(host_compiler "${CMAKE_CUDA_HOST_COMPILER}")
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(host_compiler "$ENV{CUDAHOSTCXX}")
  elseif(NOT host_compiler AND CMAKE_CROSSCOMPILING)
    set(host_compiler ${CMAKE_CXX_COMPILER})
  endif()
  shardinit_try_nvcc(works "${nvcc}" "${host_compiler}")
  if(NOT works AND NOT host_compiler)
    # On a cluster, the system's compiler is often too old and the user has named a newer one.
    set(host_compiler ${CMAKE_CXX_COMPILER})
    shardinit_try_nvcc(works "${nvcc}" "${host_compiler}")
  endif()
  if(works)
    set(${result} TRUE PARENT_SCOPE)
    set_property(GLOBAL PROPERTY shardinit_nvcc_host_compiler "${host_compiler}")
  else()
    set_property(GLOBAL PROPERTY shardinit_nvcc_problem "${program} cannot compile a C++20 program")
  endif()
endfunction()

# Chooses the compilers for enable_language, or else sets `problem` to why there is none to use.
function(shardinit_find_nvcc problem)
  set_property(GLOBAL PROPERTY shardinit_nvcc_problem
    "no nvcc is on PATH, in CUDA_HOME or in /usr/local/cuda")
  if(CMAKE_CUDA_COMPILER)
    shardinit_validate_nvcc(is_usable "${CMAKE_CUDA_COMPILER}")
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    separate_arguments(command UNIX_COMMAND "$ENV{CUDACXX}")
    shardinit_validate_nvcc(is_usable "${command}")
  else()
    find_program(shardinit_nvcc nvcc NO_CACHE VALIDATOR shardinit_validate_nvcc
      HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT
      PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
    set(is_usable ${shardinit_nvcc})
    if(is_usable)
      set(CMAKE_CUDA_COMPILER ${shardinit_nvcc} CACHE FILEPATH "CUDA compiler" FORCE)
    endif()
  endif()

  get_property(reason GLOBAL PROPERTY shardinit_nvcc_problem)
  get_property(host_compiler GLOBAL PROPERTY shardinit_nvcc_host_compiler)
  if(NOT is_usable)
    set(${problem} "${reason}" PARENT_SCOPE)
  elseif(host_compiler)
    set(CMAKE_CUDA_HOST_COMPILER ${host_compiler} CACHE FILEPATH "The C++ compiler for nvcc")
  endif()
endfunction()

set(SHARDINIT_HAS_CUDA OFF)
set(cuda_fallback_reason "")
# An empty value comes from a shell variable that was not set, and is no decision against CUDA.
string(TOUPPER "${SHARDINIT_CUDA}" cuda_choice)
if(cuda_choice STREQUAL "")
  set(cuda_choice AUTO)
elseif(NOT SHARDINIT_CUDA)
  return()
endif()

shardinit_find_nvcc(cuda_fallback_reason)
if(cuda_fallback_reason)
  get_property(nvcc_output GLOBAL PROPERTY shardinit_nvcc_output)
  set(cure "CUDACXX can name another nvcc, and CUDAHOSTCXX the C++ compiler for it.${nvcc_output}")
  if(NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "SHARDINIT_CUDA is ${SHARDINIT_CUDA}, but ${cuda_fallback_reason}. ${cure}")
  endif()
  message(WARNING "shardinit is being built for CPUs alone, and will not run on a GPU: "
                  "${cuda_fallback_reason}. Pass -DSHARDINIT_CUDA=OFF if that is what you want. ${cure}")
  return()
endif()

# Unless the user has named architectures, enable_language caches nvcc's own default. Ours take its
# place for as long as nobody changes it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  enable_language(CUDA)
  set(SHARDINIT_NVCC_DEFAULT "${CMAKE_CUDA_ARCHITECTURES}" CACHE INTERNAL "")
else()
  enable_language(CUDA)
endif()
shardinit_find_cuda_toolkit(12 REQUIRED)
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "${SHARDINIT_NVCC_DEFAULT}")
  # Machine code also runs on the later GPUs of its major version: sm_80's on the RTX 30 and 40
  # series and the L40, for example. The PTX is that of sm_80, which every later GPU can compile.
  # All machine code is made from that PTX too. That halves the build, and leaves no GPU with code
  # that `./dev ptx` has not run.
  set(targets compute_80,sm_80,sm_90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    string(APPEND targets ,sm_100,sm_120)
  endif()
  set(SHARDINIT_CUDA_CODE "--generate-code=arch=compute_80,code=[${targets}]")
endif()
set(SHARDINIT_HAS_CUDA ON)
