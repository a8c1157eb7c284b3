#include "checkpoint/io/export.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/format/format.h"
#include "common/os/folder.h"
#include "common/proto/fingerprint.h"
#include "common/util/json.h"
#include "common/util/xalloc.h"

#define DEFAULT_PART "model"

struct exported {
    uint64_t in_flat_buffer, in_data, size;
};

struct export
{
    struct path path, temporary;
    int fd;
    uint64_t head_size, data_size;
    struct exported *tensors;
    uint32_t tensors_count;
};

/* The frameworks' loaders want different files. */
enum framework { FRAMEWORK_NONE, FRAMEWORK_TORCH, FRAMEWORK_PADDLE };

/* Only the Python package stores the train mode, and only for Paddle does it give an optimizer a
 * `learning_rate`. See docs/checkpoint-format.md. */
static enum framework framework_of(const struct tree *tree)
{
    bool python = false;
    bool paddle = false;
    EACH (entry, tree, entries) {
        python |= entry->parent == 0 && strcmp(entry->key, MODES_KEY) == 0;
        if (strcmp(entry->key, "learning_rate") != 0)
            continue;
        const struct entry *owner = &tree->entries[entry->parent];
        owner = owner->indexed ? &tree->entries[owner->parent] : owner;
        paddle |= owner->parent == 0 && strcmp(owner->key, "optimizer") == 0;
    }
    return !python ? FRAMEWORK_NONE : paddle ? FRAMEWORK_PADDLE : FRAMEWORK_TORCH;
}

/* Returns 0, the root, if no entry has that path. */
static uint32_t find_entry(const struct tree *tree, const char *wanted)
{
    uint32_t found = 0;
    for (uint32_t id = 1; found == 0 && id < tree->entries_count; id++) {
        char *path = or_abort(tree_path(tree, id));
        found = strcmp(path, wanted) == 0 ? id : 0;
        free(path);
    }
    return found;
}

static bool fail_with_choices(const struct tree *tree, const char *part, struct error *error)
{
    const char *separator = " ";
    error_set(error, "the state has no '%s'; give --state one of:", part);
    for (uint32_t id = 1; id < tree->entries_count; id++) {
        if (tree->entries[id].parent != 0)
            continue;
        char *path = or_abort(tree_path(tree, id));
        error_set(error, "%s%s%s", error->text, separator, path);
        separator = ", ";
        free(path);
    }
    return false;
}

/* The entry's dotted name below `top`, or NULL if it is neither `top` nor below it. */
static char *name_of(const struct tree *tree, uint32_t id, uint32_t top)
{
    if (id == 0)
        return NULL;
    const struct entry *entry = &tree->entries[id];
    char *name = entry->indexed ? xformat("%" PRId64, entry->index) : xformat("%s", entry->key);
    if (id == top || entry->parent == top)
        return name;
    char *above = name_of(tree, entry->parent, top);
    if (above != NULL)
        xreplace(&above, "%s.%s", above, name);
    free(name);
    return above;
}

/* Takes ownership of the text. The first value of a name stays. */
static void add_metadata(json_t *header, const char *name, json_t *text)
{
    json_t *metadata = json_object_get(header, "__metadata__");
    if (json_object_get(metadata, name) == NULL)
        json_object_set(metadata, name, text);
    json_decref(text);
}

/* Safetensors has no scalars, so they become strings in its metadata. */
static void add_scalar(json_t *header, const char *name, const struct entry *entry)
{
    json_t *text = entry->kind == ENTRY_TEXT    ? json_string(entry->text)
                   : entry->kind == ENTRY_FLOAT ? json_sprintf("%.17g", entry->real)
                   : entry->kind == ENTRY_INT   ? json_sprintf("%" PRId64, entry->integer)
                                                : json_string(entry->integer ? "true" : "false");
    add_metadata(header, name, text);
}

static bool add_tensor(struct export *export, json_t *header, const char *name,
                       const struct entry *tensor, struct error *error)
{
    uint64_t size = entry_size(tensor);
    if (json_object_get(header, name) != NULL)
        return FAIL(error, "two tensors would both be called '%s'; export each part with --state",
                    name);
    if (export->data_size + size > MAX_BYTES)
        return FAIL(error, "the tensors are too large together; export each part with --state");
    safetensors_add(header, name, tensor->dtype, safetensors_shape(tensor), export->data_size,
                    export->data_size + size);
    if (tensor->dtype == DTYPE_C128)
        add_metadata(header, name, json_string("complex128, as pairs of F64"));
    *APPEND(export, tensors) = (struct exported){tensor->offset, export->data_size, size};
    export->data_size += size;
    return true;
}

/* safetensors.torch.load_model() takes tied weights under only one name, and ties them again.
 * Paddle's loaders want every name. So for PyTorch, this notes the later names in a state_dict() as
 * save_model() does, and returns true for them. `firsts` has each tensor's first entry there. */
static bool note_as_tied(const struct tree *tree, uint32_t id, uint32_t *firsts, json_t *header)
{
    const struct entry *entry = &tree->entries[id];
    uint32_t *first = &firsts[entry->kind == ENTRY_ALIAS ? entry->target : id];
    if (*first == 0) {
        *first = id;
        return false;
    }
    add_metadata(header, entry->key, json_string(tree->entries[*first].key));
    return true;
}

/* The widest elements come first, which keeps every tensor aligned. */
static bool describe(struct export *export, const struct tree *tree, uint32_t top, json_t *header,
                     struct error *error)
{
    enum framework framework = framework_of(tree);
    uint32_t *firsts = xcalloc(tree->entries_count, sizeof *firsts);
    bool ok = true;
    /* PaddleNLP refuses any other format. */
    if (framework == FRAMEWORK_PADDLE)
        json_object_set_new(json_object_get(header, "__metadata__"), "format", json_string("np"));
    for (size_t width = 8; width > 0; width /= 2) {
        for (uint32_t id = 1; ok && id < tree->entries_count; id++) {
            const struct entry *entry = &tree->entries[id];
            bool tensor = entry->kind >= ENTRY_TENSOR;
            if (entry->kind <= ENTRY_NONE ||
                width != (tensor ? dtype_size(dtype_stored(entry->dtype)) : 1))
                continue;
            if (framework == FRAMEWORK_TORCH && tensor && entry->parent == top && !entry->indexed &&
                note_as_tied(tree, id, firsts, header))
                continue;
            char *name = name_of(tree, id, top);
            if (name != NULL && tensor)
                ok = add_tensor(export, header, name,
                                entry->kind == ENTRY_ALIAS ? &tree->entries[entry->target] : entry,
                                error);
            else if (name != NULL)
                add_scalar(header, name, entry);
            free(name);
        }
    }
    free(firsts);
    return ok;
}

static bool cannot_write(const struct export *export, struct error *error)
{
    return FAIL(error, "cannot write %s: %s; check its folder and the disk", export->path.text,
                strerror(errno));
}

static bool open_file(struct export *export, struct iovec head, struct error *error)
{
    struct stat status;
    if (head.iov_len > MAX_HEADER)
        return FAIL(error,
                    "there are too many tensors for one file; export each part with --state");
    if (stat(export->path.text, &status) == 0 && !S_ISREG(status.st_mode))
        return FAIL(error, "%s is not a plain file; name one, such as model.safetensors",
                    export->path.text);
    export->head_size = head.iov_len;
    export->fd = open(export->temporary.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return (export->fd >= 0 && write_all(export->fd, head.iov_base, head.iov_len)) ||
           cannot_write(export, error);
}

struct export *export_begin(const struct tree *tree, const char *part, uint64_t step,
                            const char *path, struct error *error)
{
    struct export *export = xcalloc(1, sizeof *export);
    *export = (struct export){path_format("%s", path),
                              path_format("%s.%d.tmp", path, (int)getpid()), .fd = -1};
    uint32_t top = find_entry(tree, part == NULL ? DEFAULT_PART : part);
    json_t *header = safetensors_header_new();
    json_object_set_new(json_object_get(header, "__metadata__"), "paceline_step",
                        json_sprintf("%" PRIu64, step));
    bool ok = (top != 0 || part == NULL || fail_with_choices(tree, part, error)) &&
              describe(export, tree, top, header, error);
    struct iovec head = safetensors_head(header, 8);
    ok = ok && open_file(export, head, error);
    free(head.iov_base);
    if (ok)
        return export;
    export_free(export);
    return NULL;
}

bool export_add(struct export *export, const struct snapshot *share, struct error *error)
{
    EACH (tensor, export, tensors) {
        uint64_t begin = max_u64(tensor->in_flat_buffer, share->begin);
        uint64_t end = min_u64(tensor->in_flat_buffer + tensor->size, share->end);
        uint64_t offset = export->head_size + tensor->in_data + (begin - tensor->in_flat_buffer);
        if (begin < end &&
            (lseek(export->fd, (off_t)offset, SEEK_SET) < 0 ||
             !write_all(export->fd, span_bytes(share->bytes) + (begin - share->begin),
                        end - begin)))
            return cannot_write(export, error);
    }
    return true;
}

uint32_t export_tensors(const struct export *export)
{
    return export->tensors_count;
}

bool export_finish(struct export *export, struct error *error)
{
    if (fsync(export->fd) != 0 || rename(export->temporary.text, export->path.text) != 0)
        return cannot_write(export, error);
    return folder_sync(dirname(path_format("%s", export->path.text).text), error);
}

void export_free(struct export *export)
{
    if (export == NULL)
        return;
    if (export->fd >= 0) {
        close(export->fd);
        unlink(export->temporary.text);
    }
    free(export->tensors);
    free(export);
}
