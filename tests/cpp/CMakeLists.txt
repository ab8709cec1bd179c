add_executable(shardinit_tests
  accuracy_test.cc backends.cc batch_test.cc cuda_body_test.cc errors_test.cc golden_test.cc
  host_grid.cc key_test.cc kernel_list_test.cc layout_test.cc model_test.cc process_test.cc
  long_runs_test.cc quantize_test.cc random_request.cc shard_test.cc summary_test.cc weight_test.cc)
shardinit_configure(shardinit_tests)
target_compile_definitions(shardinit_tests PRIVATE
  SHARDINIT_GOLDEN="${PROJECT_SOURCE_DIR}/tests/golden.txt" SHARDINIT_HAS_CUDA=$<BOOL:${SHARDINIT_HAS_CUDA}>)
target_link_libraries(shardinit_tests PRIVATE shardinit GTest::gtest_main Threads::Threads)
if(SHARDINIT_HAS_CUDA)
  target_sources(shardinit_tests PRIVATE gpu_test.cc)
  target_link_libraries(shardinit_tests PRIVATE CUDA::cudart_static)
endif()

# The GPU's thread body checks values here and not speed. Unrolled, it takes minutes to compile.
set_source_files_properties(host_grid.cc PROPERTIES
  COMPILE_DEFINITIONS SHARDINIT_QUICK_BUILD COMPILE_OPTIONS -O1)
if(SHARDINIT_SANITIZE)
  # These check every element, and would spend their time in calls to iterators.
  set_source_files_properties(cuda_body_test.cc random_request.cc PROPERTIES
    COMPILE_OPTIONS "-O2;-finline-functions")
endif()

# In parts, which `ctest -j` runs side by side.
foreach(part RANGE 3)
  add_test(NAME shardinit_tests_${part} COMMAND shardinit_tests --gtest_brief=1)
  set_tests_properties(shardinit_tests_${part} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${part}")
endforeach()

add_executable(accuracy_sweep ${PROJECT_SOURCE_DIR}/tools/numerics/accuracy_sweep.cc)
shardinit_configure(accuracy_sweep)
target_link_libraries(accuracy_sweep PRIVATE shardinit OpenMP::OpenMP_CXX)

# With the processor's own multiply-add, it takes seconds and not minutes.
add_executable(division_proof EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tools/numerics/division_proof.cc)
shardinit_configure(division_proof)
target_compile_options(division_proof PRIVATE -march=native)
target_link_libraries(division_proof PRIVATE shardinit OpenMP::OpenMP_CXX)
