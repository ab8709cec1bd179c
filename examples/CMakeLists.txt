add_executable(transformer_rank transformer_rank.cc)
shardinit_configure(transformer_rank)
target_link_libraries(transformer_rank PRIVATE shardinit::shardinit)
add_test(NAME transformer_rank COMMAND transformer_rank 2 2 3)

# The same program on the shared library, whichever kind is installed.
add_executable(transformer_rank_shared $<TARGET_OBJECTS:transformer_rank>)
shardinit_configure(transformer_rank_shared)
target_link_libraries(transformer_rank_shared PRIVATE shardinit_shared)
add_test(NAME transformer_rank_shared COMMAND transformer_rank_shared 2 2 3)

# The manual's C++ example, as it stands there.
set(page ${PROJECT_SOURCE_DIR}/docs/cpp.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${text}")
file(CONFIGURE OUTPUT manual.cpp CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(manual ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
target_link_libraries(manual PRIVATE shardinit::shardinit)
add_test(NAME manual COMMAND manual)
