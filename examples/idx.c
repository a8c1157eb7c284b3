#include "idx.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

/* The first word of a file is this plus its number of dimensions. */
enum { UNSIGNED_BYTES = 0x800, BLOCK = 1 << 20 };

#define COMPLAIN(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), false)

struct idx_file {
    char path[4096];
    gzFile stream;
    uint32_t count;
};

static bool read_exactly(const struct idx_file *file, void *bytes, unsigned size)
{
    int code;
    if (gzread(file->stream, bytes, size) == (int)size)
        return true;
    gzerror(file->stream, &code);
    if (code == Z_ERRNO)
        return COMPLAIN("cannot read %s: %s", file->path, strerror(errno));
    return COMPLAIN("%s is %s; get a new copy", file->path,
                    code == Z_DATA_ERROR ? "damaged" : "truncated");
}

static bool read_header(struct idx_file *file, uint32_t dimensions)
{
    uint32_t words[4] = {0};
    if (!read_exactly(file, words, 4))
        return false;
    if (ntohl(words[0]) != UNSIGNED_BYTES + dimensions)
        return COMPLAIN("%s is not an IDX file of %s", file->path,
                        dimensions == 1 ? "labels" : "images");
    if (!read_exactly(file, words + 1, 4 * dimensions))
        return false;
    if (dimensions == 3 && (ntohl(words[2]) != SIDE || ntohl(words[3]) != SIDE))
        return COMPLAIN("%s has images of %ux%u pixels, but the model takes %dx%d", file->path,
                        ntohl(words[2]), ntohl(words[3]), SIDE, SIDE);
    file->count = ntohl(words[1]);
    return file->count > 0 || COMPLAIN("%s has no items", file->path);
}

/* Memory grows with what is really there, whatever the header claims. */
static bool read_items(const struct idx_file *file, size_t size, uint8_t **items)
{
    int code;
    for (size_t done = 0; done < size; done += BLOCK) {
        size_t block = size - done < BLOCK ? size - done : BLOCK;
        uint8_t *larger = realloc(*items, done + block);
        if (larger == NULL)
            return COMPLAIN("%s does not fit in memory", file->path);
        *items = larger;
        if (!read_exactly(file, larger + done, (unsigned)block))
            return false;
    }
    /* Reading on makes zlib verify the checksum, unless it thinks that it is at the end. */
    gzclearerr(file->stream);
    if (gzgetc(file->stream) >= 0)
        return COMPLAIN("%s has more than the %u items that it states", file->path, file->count);
    gzerror(file->stream, &code);
    return code == Z_OK || COMPLAIN("%s is %s; get a new copy", file->path,
                                    code == Z_BUF_ERROR ? "truncated" : "damaged");
}

static bool read_file(struct idx_file *file, const char *folder, const char *part,
                      uint32_t dimensions, uint8_t **items)
{
    snprintf(file->path, sizeof file->path, "%s/%s-%s-idx%u-ubyte", folder, part,
             dimensions == 1 ? "labels" : "images", dimensions);
    size_t length = strlen(file->path);
    if (access(file->path, F_OK) != 0)
        snprintf(file->path + length, sizeof file->path - length, ".gz");
    if ((file->stream = gzopen(file->path, "rb")) == NULL)
        return COMPLAIN(
            "cannot open %.*s[.gz]: %s; install Debian's dataset-fashion-mnist, or name "
            "the folder with --data",
            (int)length, file->path, strerror(errno));
    bool ok = read_header(file, dimensions) &&
              read_items(file, (size_t)file->count * (dimensions == 1 ? 1 : PIXELS), items);
    gzclose(file->stream);
    return ok;
}

bool dataset_load(struct dataset *dataset, const char *folder, const char *part)
{
    struct idx_file images;
    struct idx_file labels;
    *dataset = (struct dataset){0};
    if (!read_file(&images, folder, part, 3, &dataset->images) ||
        !read_file(&labels, folder, part, 1, &dataset->labels))
        return false;
    if (images.count != labels.count)
        return COMPLAIN("%s has %u images, but %s has %u labels; use files that belong together",
                        images.path, images.count, labels.path, labels.count);
    for (uint32_t i = 0; i < labels.count; i++)
        if (dataset->labels[i] >= CLASSES)
            return COMPLAIN("%s has the label %u at item %u, but the model has %d classes",
                            labels.path, dataset->labels[i], i, CLASSES);
    dataset->count = images.count;
    return true;
}

void dataset_free(struct dataset *dataset)
{
    free(dataset->images);
    free(dataset->labels);
}
