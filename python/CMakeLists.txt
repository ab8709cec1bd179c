# Where a Python package keeps some of its files. This does not import it.
function(shardinit_package_dir variable package requirement)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(*find_spec('${package}').submodule_search_locations)"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT directory)
    message(FATAL_ERROR "The Python extension needs ${package}:\n  pip install ${requirement}")
  endif()
  set(${variable} ${directory} PARENT_SCOPE)
endfunction()

shardinit_package_dir(pybind11_package pybind11 pybind11)
find_package(pybind11 2.12 CONFIG REQUIRED HINTS ${pybind11_package})

# A handler built on newer FFI headers is refused by an older jaxlib, or crashes it. The module
# records the version that it was built on, and shardinit.jax checks it.
shardinit_package_dir(jaxlib_package jaxlib jaxlib==0.10.2)
file(STRINGS ${jaxlib_package}/version.py jaxlib_version REGEX "^_version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" jaxlib_version "${jaxlib_version}")

pybind11_add_module(_core NO_EXTRAS
  binding/arguments.cc binding/arrays.cc binding/distributions.cc binding/fills.cc
  binding/module.cc binding/quantizing.cc binding/summaries.cc binding/tables.cc
  xla/cpu_handlers.cc xla/cuda_handlers.cc xla/first_contact.cc xla/request.cc)
shardinit_configure(_core)
target_include_directories(_core SYSTEM PRIVATE ${jaxlib_package}/include ${dlpack_headers})
target_compile_definitions(_core PRIVATE
  SHARDINIT_VERSION="${PROJECT_VERSION}" SHARDINIT_JAXLIB_VERSION="${jaxlib_version}"
  SHARDINIT_CUDA_FALLBACK_REASON="${cuda_fallback_reason}")
# Extensions with the same tag share pybind11's state, exception translators included. A wheel has
# its own C++ runtime, whose exceptions must not reach PyTorch's translators.
target_compile_definitions(_core PRIVATE PYBIND11_COMPILER_TYPE="shardinit")
target_link_libraries(_core PRIVATE shardinit)
shardinit_export_only(_core PyInit__core)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS _core LIBRARY DESTINATION shardinit)
# A checkout has a link to this file, which a zip archive of the sources does not keep.
install(FILES ${PROJECT_SOURCE_DIR}/tests/golden.txt DESTINATION shardinit/_check)
