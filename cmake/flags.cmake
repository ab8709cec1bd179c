# The settings of every target in this project.
function(shardinit_configure target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_EXTENSIONS OFF CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None
    POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE ${random123_headers})
  # Random123's SSE and AES types are of no use here, and not every compiler accepts them.
  target_compile_definitions(${target} PRIVATE R123_USE_SSE=0)

  # The values depend on these: no fast math and no fusing, whatever a parent project has set.
  set(host -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wconversion)
  list(APPEND host -Werror=switch)  # The tables of dtypes and formulas are switches.
  set(device --fmad=false --ftz=false --prec-div=true --prec-sqrt=true --expt-relaxed-constexpr)
  list(APPEND device -Xfatbin=-compress-all)  # By default nvcc leaves machine code as it is.
  if(SHARDINIT_CUDA_CODE)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
    list(APPEND device ${SHARDINIT_CUDA_CODE})
  endif()
  # Linked with fast math, a library would flush subnormals in every program that loads it.
  target_link_options(${target} PRIVATE $<HOST_LINK:-fno-fast-math>)
  if(SHARDINIT_WERROR)
    list(APPEND host -Werror)
    list(APPEND device --Werror=all-warnings)
  endif()
  if(SHARDINIT_SANITIZE)
    set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    list(APPEND host ${sanitize} -DSHARDINIT_QUICK_BUILD)
    target_link_options(${target} PUBLIC ${sanitize})
  elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    # A parent project that names no build type would get kernels twenty times slower.
    list(APPEND host -O3)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${host}>" "$<$<COMPILE_LANGUAGE:CUDA>:${device}>")
endfunction()

# Hides all symbols of a shared object but those that match. Hidden visibility does not reach the
# standard library's templates or a static library, whose symbols would then stand in for those of
# other libraries in the process, such as PyTorch's CUDA runtime.
function(shardinit_export_only target patterns)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.exports)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: @patterns@; local: *; };\n" @ONLY)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()
