# Installs the library, its public headers, a package for find_package(shardinit), and a file for
# pkg-config.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardinit)

install(TARGETS ${public_library} EXPORT shardinit-targets)
install(DIRECTORY include/shardinit TYPE INCLUDE)
install(EXPORT shardinit-targets NAMESPACE shardinit:: DESTINATION ${package_dir})

configure_package_config_file(cmake/shardinit-config.cmake.in shardinit-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(shardinit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardinit-config.cmake
              ${PROJECT_BINARY_DIR}/shardinit-config-version.cmake cmake/nvcc_standard.cmake
        DESTINATION ${package_dir})

# Only one kind of library is installed, so a static one's dependencies are not Libs.private.
set(link_flags "")
if(NOT SHARDINIT_SHARED)
  # By name, because nvcc knows neither -fopenmp nor -pthread.
  foreach(library IN LISTS OpenMP_CXX_LIBRARIES)
    cmake_path(GET library PARENT_PATH folder)
    cmake_path(GET library STEM name)
    if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
      string(APPEND link_flags " -L${folder}")
    endif()
    string(REGEX REPLACE "^lib" " -l" flag ${name})
    string(APPEND link_flags ${flag})
  endforeach()
  string(APPEND link_flags " -lpthread")
  if(SHARDINIT_HAS_CUDA)
    get_target_property(cuda_runtime CUDA::cudart_static IMPORTED_LOCATION)
    cmake_path(GET cuda_runtime PARENT_PATH cuda_libraries)
    string(APPEND link_flags " -L${cuda_libraries} -lcudart_static -ldl -lrt")
  endif()
endif()
# The paths are relative to the file itself, since `cmake --install --prefix` may move it.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
  OUTPUT_VARIABLE headers_from_libraries)
configure_file(cmake/shardinit.pc.in shardinit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shardinit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
