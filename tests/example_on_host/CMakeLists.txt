# fashion-mnist-gpu with the CPU in the place of the GPU, so that any machine can check its results.
if(TARGET gpu_example)
  add_executable(test-fashion-mnist-on-host cublas.c job.c kernels.c runtime.c)
  target_include_directories(test-fashion-mnist-on-host PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(test-fashion-mnist-on-host PRIVATE gpu_example PkgConfig::OPENBLAS)
  target_link_options(test-fashion-mnist-on-host PRIVATE LINKER:--wrap=pace_job_set_gpu)
endif()
