pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET GLOBAL openblas)
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET GLOBAL zlib)
add_executable(fashion-mnist fashion_mnist.c idx.c mlp.c mlp_cpu.c)
target_link_libraries(fashion-mnist PRIVATE paceline PkgConfig::OPENBLAS PkgConfig::ZLIB m)
# These let the compiler vectorise Adam.
target_compile_options(fashion-mnist PRIVATE -O3 -fno-math-errno -fno-trapping-math)

if(NOT WITH_CUDA)
  return()
endif()
# A toolkit from wheels has only the versioned name.
file(STRINGS ${CUDA_INCLUDE_DIR}/cuda.h version REGEX "^#define CUDA_VERSION ")
string(REGEX REPLACE ".* ([0-9]+)[0-9][0-9][0-9]$" "\\1" major "${version}")
find_path(CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDA_ROOT} PATH_SUFFIXES include)
find_library(CUBLAS_LIBRARY NAMES cublas libcublas.so.${major} NAMES_PER_DIR HINTS ${CUDA_ROOT}
  PATH_SUFFIXES lib64 lib)
find_library(CUDART_LIBRARY cudart_static HINTS ${CUDA_ROOT} PATH_SUFFIXES lib64 lib)
if(NOT (CUBLAS_INCLUDE_DIR AND CUBLAS_LIBRARY AND CUDART_LIBRARY))
  message(STATUS "Building without fashion-mnist-gpu. For it, install cuBLAS and the CUDA runtime")
  return()
endif()

# Without exceptions and guarded statics, the kernels need no C++ library.
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/mlp_kernels.o)
add_custom_command(OUTPUT ${kernels}
  COMMAND ${NVCC} -c -arch=${PACELINE_CUDA_ARCHITECTURES} --fmad=false -O3
    -Wno-deprecated-gpu-targets -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics
    ${CMAKE_CURRENT_SOURCE_DIR}/mlp_kernels.cu -o ${kernels}
  DEPENDS mlp_kernels.cu mlp_kernels.h mlp_math.h mlp.h idx.h VERBATIM)

# All but the kernels and NVIDIA's libraries, for which the tests have stand-ins.
add_library(gpu_example OBJECT fashion_mnist.c idx.c mlp.c mlp_gpu.c)
target_include_directories(gpu_example SYSTEM PUBLIC ${CUBLAS_INCLUDE_DIR})
target_link_libraries(gpu_example PUBLIC paceline cuda_headers PkgConfig::ZLIB m)

add_executable(fashion-mnist-gpu ${kernels})
target_link_libraries(fashion-mnist-gpu PRIVATE gpu_example ${CUBLAS_LIBRARY} ${CUDART_LIBRARY}
  Threads::Threads rt ${CMAKE_DL_LIBS})
