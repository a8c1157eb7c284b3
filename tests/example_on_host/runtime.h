#ifndef TESTS_EXAMPLE_ON_HOST_RUNTIME_H
#define TESTS_EXAMPLE_ON_HOST_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>

/* Whether these bytes lie within one block from cudaMalloc(). */
bool is_on_device(const void *memory, size_t bytes);

#endif
