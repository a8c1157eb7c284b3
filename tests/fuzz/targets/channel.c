/* The far end of a Unix channel writes any bytes, with `detail` descriptors of the sort `who`. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>
#include <xxhash.h>

#include "common/os/channel.h"
#include "tests/fuzz/scene.h"

enum { DESCRIPTORS_LIMIT = 80, LENT_SIZE = 4096 };
enum sort { INTACT, EMPTY, UNSEALED, SORTS };

static int open_memory(enum sort sort)
{
    int fd = memfd_create("fuzz", MFD_ALLOW_SEALING);
    expect(fd >= 0 && ftruncate(fd, sort == EMPTY ? 0 : LENT_SIZE) == 0, "a descriptor is free");
    if (sort != UNSEALED)
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    return fd;
}

static void write_cue(int socket, const struct cue *cue)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(DESCRIPTORS_LIMIT * sizeof(int))];
    } control = {0};
    int fd = open_memory(cue->who % SORTS);
    size_t size = cue->detail % DESCRIPTORS_LIMIT * sizeof fd;
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    for (size_t at = 0; at < size; at += sizeof fd)
        memcpy(control.space + CMSG_LEN(at), &fd, sizeof fd);
    struct span data = bulk_span(&cue->data);
    sendmsg(socket,
            &(struct msghdr){.msg_iov = &(struct iovec){span_bytes(data), data.size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = size == 0 ? 0 : CMSG_SPACE(size)},
            MSG_DONTWAIT | MSG_NOSIGNAL);
    span_drop(&data);
    close(fd);
}

static void read_and_release(struct message **messages)
{
    const struct message *message;
    DL_FOREACH (*messages, message) {
        const struct span spans[] = {message->data, message->rows};
        for (size_t i = 0; i < COUNT_OF(spans); i++) {
            expect(spans[i].offset <= LENT_SIZE && spans[i].size <= LENT_SIZE - spans[i].offset,
                   "a span lies in what was lent");
            volatile uint64_t digest = XXH3_64bits(span_bytes(spans[i]), spans[i].size);
            (void)digest;
        }
    }
    messages_clear(messages);
}

static int count_open(int first)
{
    int count = 0;
    for (int fd = first; fd < first + DESCRIPTORS_LIMIT; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

static void play(const struct scene *scene)
{
    int ends[2];
    struct error error;
    struct message *messages = NULL;
    expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "a socket pair can be made");
    int open_before = count_open(ends[0]) - (int)COUNT_OF(ends);
    struct channel *channel = or_abort(channel_new(ends[0]));
    struct buffer *own = or_abort(buffer_new_shared(LENT_SIZE, &error));
    EACH (cue, scene, cues) {
        if (cue->kind % CHANNEL_CUES == CHANNEL_WRITE)
            write_cue(ends[1], cue);
        if (cue->kind % CHANNEL_CUES == CHANNEL_LEND)
            channel_send(channel, &(struct action){.data = {own, 0, LENT_SIZE}}, &error);
        if (cue->kind % CHANNEL_CUES == CHANNEL_RELEASE) {
            read_and_release(&messages);
            own->retired = true;
        }
        if (channel_receive(channel, &messages, &error) != CHANNEL_OPEN ||
            !channel_flush(channel, true, &error))
            break;
    }
    channel_free(channel);
    read_and_release(&messages);
    expect(own->references == 1, "each loan has ended exactly once");
    buffer_unref(own);
    close(ends[1]);
    expect(count_open(ends[0]) == open_before, "every descriptor is closed");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}
