# scripts/fuzz builds these. Other builds only list them, for the linter.
paceline_part(fuzz_support FILES scene.c specimen.c USES test_support)

add_library(fuzz_mutator OBJECT mutator.c)
target_link_libraries(fuzz_mutator PRIVATE fuzz_support)

# The simulator, with a recorder in front of the state machines.
add_executable(fuzz-seeds recorder.c seeds.c $<TARGET_OBJECTS:simulator>)
target_link_libraries(fuzz-seeds PRIVATE fuzz_support)
foreach(function main coord_new coord_step broker_new broker_step store_new store_handle
                 trainer_handle)
  target_link_options(fuzz-seeds PRIVATE LINKER:--wrap=${function})
endforeach()

add_custom_target(fuzzers DEPENDS fuzz-seeds)
file(GLOB fuzz_sources CONFIGURE_DEPENDS targets/*.c)
foreach(source ${fuzz_sources})
  cmake_path(GET source STEM name)
  add_executable(fuzz-${name} ${source})
  target_link_libraries(fuzz-${name} PRIVATE fuzz_support)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  # These take plain bytes, from libFuzzer's own mutator. The others take a scene.
  if(NOT name MATCHES "^(message|manifest|xml)$")
    target_link_libraries(fuzz-${name} PRIVATE fuzz_mutator)
  endif()
  add_dependencies(fuzzers fuzz-${name})
endforeach()
