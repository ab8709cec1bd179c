# The C++ tests, the CUDA example and the Python extension, linked again with a stand-in for CUDA.
# `./dev ptx` builds them, from the objects of the ordinary build.
#
# The stand-in runs the library's PTX, translated to C. A kernel that is never launched, a
# misaligned or out-of-bounds access, or an unknown instruction fails the run. The frozen digests
# must hold with each approximate instruction off by one ulp either way, and faults planted in the
# PTX must be caught. tests/ptx also runs the Llama example on it, JAX's first contact with good,
# old and faulty GPUs, and `shardinit check` through a stub for CuPy.
if(NOT SHARDINIT_HAS_CUDA)
  return()
endif()

# It plays the runtime and the driver, and the library looks for the driver by this name.
add_library(cuda_stand_in SHARED EXCLUDE_FROM_ALL api.cc device.cc)
shardinit_configure(cuda_stand_in)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(cuda_stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(cuda_stand_in PRIVATE ${CMAKE_DL_LIBS})

function(shardinit_link_stand_in target)
  add_dependencies(${target} shardinit)
  # The file and not the target, which would bring the real runtime.
  target_link_libraries(${target} PRIVATE
    $<TARGET_FILE:shardinit> cuda_stand_in OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})
  # An RPATH, unlike a RUNPATH, comes before a real driver on LD_LIBRARY_PATH.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

add_executable(ptx_tests EXCLUDE_FROM_ALL $<TARGET_OBJECTS:shardinit_tests>)
shardinit_link_stand_in(ptx_tests)
target_link_libraries(ptx_tests PRIVATE GTest::gtest_main)

add_executable(ptx_llama_rank EXCLUDE_FROM_ALL $<TARGET_OBJECTS:llama_rank_cuda>)
shardinit_link_stand_in(ptx_llama_rank)

if(SHARDINIT_PYTHON)
  add_library(ptx_core MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:_core>)
  shardinit_link_stand_in(ptx_core)
  set_target_properties(ptx_core PROPERTIES PREFIX "" OUTPUT_NAME _core)
endif()
