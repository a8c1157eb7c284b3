/* idx.h: reads labelled images from IDX files, gzipped or plain, as MNIST is distributed. */
#ifndef IDX_H
#define IDX_H

#include <stdbool.h>
#include <stdint.h>

enum { SIDE = 28, PIXELS = SIDE * SIDE, CLASSES = 10 };

struct dataset {
    uint32_t count;
    uint8_t *images, *labels;
};

/* Reads FOLDER/PART-images-idx3-ubyte and FOLDER/PART-labels-idx1-ubyte, with or without ".gz".
 * On failure it prints what is wrong with which file. Call dataset_free() either way. */
bool dataset_load(struct dataset *dataset, const char *folder, const char *part);
void dataset_free(struct dataset *dataset);

#endif
