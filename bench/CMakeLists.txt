add_executable(cpu_bench cpu_main.cc cpu_fills.cc cpu_peers.cc)
shardinit_configure(cpu_bench)
target_link_libraries(cpu_bench PRIVATE shardinit benchmark::benchmark ${CMAKE_DL_LIBS})

add_executable(model_bench models.cc)
shardinit_configure(model_bench)
target_link_libraries(model_bench PRIVATE shardinit benchmark::benchmark)

if(SHARDINIT_HAS_CUDA AND TARGET CUDA::curand)
  add_executable(gpu_bench gpu_fills.cc)
  shardinit_configure(gpu_bench)
  target_link_libraries(gpu_bench PRIVATE shardinit benchmark::benchmark CUDA::cudart_static CUDA::curand)
endif()
