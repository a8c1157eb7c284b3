#include "common/os/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

/* A peer that leaves more than this unread, or lends more than this, is broken. */
#define MAX_QUEUED (4 * MAX_MESSAGE)
enum { MAX_LOANS = 4096, FDS_PER_WRITE = 64 };

enum frame_kind {
    FRAME_MESSAGE, /* `size` encoded bytes follow. */
    FRAME_MAP,     /* The next descriptor is buffer `spans[0].id`. */
    FRAME_RETURN,  /* `size` loans of that buffer are over. */
    FRAME_FORGET,  /* That buffer will not be lent again. */
};

struct frame {
    uint32_t kind, size;
    struct {
        uint64_t id, offset, size;
    } spans[2];
};

struct loan {
    uint64_t id;
    /* The channel caches it. A lender also has one reference for each of `count`. */
    struct buffer *buffer;
    uint32_t count;
    int fd; /* A borrower has this in place of the buffer until it has been able to map it. */
    struct loan *prev, *next;
};

struct channel {
    int fd;
    struct bytes in, out;
    struct bytes fds_in, fds_out; /* Queues of ints, which travel ahead of their frames. */
    struct loan *lent, *borrowed;
    uint32_t borrowed_count;
    uint64_t last_id;
};

struct channel *channel_new(int fd)
{
    struct channel *channel = calloc(1, sizeof *channel);
    if (channel == NULL)
        close(fd);
    else
        channel->fd = fd;
    return channel;
}

static void consume(struct bytes *bytes, size_t size)
{
    bytes->size -= size;
    if (bytes->size > 0)
        memmove(bytes->data, bytes->data + size, bytes->size);
}

static int take_fd(struct bytes *fds)
{
    int fd = -1;
    if (fds->size > 0) {
        memcpy(&fd, fds->data, sizeof fd);
        consume(fds, sizeof fd);
    }
    return fd;
}

static void end_loans(struct loan *loan, uint32_t count)
{
    loan->count -= count;
    atomic_fetch_sub(&loan->buffer->references, count);
}

static void drop(struct loan **list, struct loan *loan)
{
    DL_DELETE(*list, loan);
    if (loan->buffer != NULL)
        buffer_unkeep(loan->buffer);
    else
        close(loan->fd);
    free(loan);
}

static void drop_borrowed(struct channel *channel, struct loan *loan)
{
    if (loan->buffer != NULL)
        loan->buffer->retired = true;
    channel->borrowed_count--;
    drop(&channel->borrowed, loan);
}

void channel_free(struct channel *channel)
{
    if (channel == NULL)
        return;
    close(channel->fd);
    while (channel->lent != NULL) {
        end_loans(channel->lent, channel->lent->count);
        drop(&channel->lent, channel->lent);
    }
    while (channel->borrowed != NULL)
        drop_borrowed(channel, channel->borrowed);
    while (channel->fds_in.size > 0)
        close(take_fd(&channel->fds_in));
    while (channel->fds_out.size > 0)
        close(take_fd(&channel->fds_out));
    free(channel->in.data);
    free(channel->out.data);
    free(channel->fds_in.data);
    free(channel->fds_out.data);
    free(channel);
}

int channel_fd(const struct channel *channel)
{
    return channel->fd;
}

bool channel_is_blocked(const struct channel *channel)
{
    return channel->out.size > 0;
}

static bool queue_notice(struct channel *channel, enum frame_kind kind, uint64_t id, uint32_t size)
{
    struct frame frame = {kind, size, {{.id = id}}};
    return bytes_append(&channel->out, &frame, sizeof frame);
}

static struct loan *lend(struct channel *channel, struct buffer *buffer)
{
    struct loan *loan;
    DL_SEARCH_SCALAR(channel->lent, loan, buffer, buffer);
    if (loan == NULL) {
        int fd = fcntl(buffer->fd, F_DUPFD_CLOEXEC, 0);
        if (fd < 0)
            return NULL;
        if (!bytes_append(&channel->fds_out, &fd, sizeof fd)) {
            close(fd);
            return NULL;
        }
        if (!queue_notice(channel, FRAME_MAP, ++channel->last_id, 0) ||
            (loan = malloc(sizeof *loan)) == NULL)
            return NULL;
        *loan = (struct loan){.id = channel->last_id, .buffer = buffer};
        buffer_keep(buffer);
        DL_PREPEND(channel->lent, loan);
    }
    loan->count++;
    buffer_ref(buffer);
    return loan;
}

bool channel_send(struct channel *channel, const struct action *action, struct error *error)
{
    struct frame frame = {.kind = FRAME_MESSAGE, .size = (uint32_t)action->bytes.size};
    const struct span spans[] = {action->data, action->rows};
    if (action->bytes.size > MAX_MESSAGE)
        return FAIL(error, "a message of %zu bytes is over the limit of %zu; use fewer tensors",
                    action->bytes.size, MAX_MESSAGE);
    if (channel->out.size > MAX_QUEUED)
        return FAIL(error, "the other process has stopped reading its messages");
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        if (spans[i].buffer == NULL)
            continue;
        struct loan *loan = lend(channel, spans[i].buffer);
        if (loan == NULL)
            return FAIL(error, "cannot lend shared memory: %s", strerror(errno));
        frame.spans[i].id = loan->id;
        frame.spans[i].offset = spans[i].offset;
        frame.spans[i].size = spans[i].size;
    }
    return (bytes_append(&channel->out, &frame, sizeof frame) &&
            bytes_append(&channel->out, action->bytes.data, action->bytes.size)) ||
           FAIL(error, "out of memory while sending a message");
}

static bool queue_notices(struct channel *channel)
{
    struct loan *loan;
    struct loan *following;
    DL_FOREACH (channel->borrowed, loan) {
        if (loan->count == 0 || (loan->buffer != NULL && !buffer_is_idle(loan->buffer)))
            continue;
        if (!queue_notice(channel, FRAME_RETURN, loan->id, loan->count))
            return false;
        loan->count = 0;
    }
    DL_FOREACH_SAFE (channel->lent, loan, following) {
        if (loan->count > 0 || !loan->buffer->retired)
            continue;
        if (!queue_notice(channel, FRAME_FORGET, loan->id, 0))
            return false;
        drop(&channel->lent, loan);
    }
    return true;
}

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(FDS_PER_WRITE * sizeof(int))];
};

static bool write_some(struct channel *channel)
{
    union control control = {0};
    size_t fds_size = min_u64(channel->fds_out.size, FDS_PER_WRITE * sizeof(int));
    /* While descriptors wait, send a single byte, so that no frame overtakes its descriptor. */
    struct iovec vector = {channel->out.data,
                           fds_size < channel->fds_out.size ? 1 : channel->out.size};
    struct msghdr header = {.msg_iov = &vector, .msg_iovlen = 1};
    if (fds_size > 0) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(fds_size);
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(fds_size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.space + CMSG_LEN(0), channel->fds_out.data, fds_size);
    }
    ssize_t written = sendmsg(channel->fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written < 0)
        return false;
    consume(&channel->out, (size_t)written);
    for (; fds_size > 0; fds_size -= sizeof(int))
        close(take_fd(&channel->fds_out));
    return true;
}

bool channel_flush(struct channel *channel, bool eager, struct error *error)
{
    if ((eager || channel->out.size > 0) && !queue_notices(channel))
        return FAIL(error, "out of memory while sending a message");
    while (channel->out.size > 0) {
        if (write_some(channel) || errno == EINTR)
            continue;
        /* Descriptors that are on their way count against the same limit. */
        if (errno == ETOOMANYREFS)
            errno = EMFILE;
        /* A peer that has gone is noticed on reading, after its last messages. */
        if (errno == EPIPE || errno == ECONNRESET)
            channel->out.size = 0;
        else
            return errno == EAGAIN || FAIL(error, "cannot send a message: %s", strerror(errno));
    }
    return true;
}

static bool accept_map(struct channel *channel, uint64_t id, struct error *error)
{
    if (channel->borrowed_count == MAX_LOANS || channel->fds_in.size == 0)
        return FAIL(error, "the other process lent too much memory, or none where it said so");
    struct loan *loan = malloc(sizeof *loan);
    if (loan == NULL)
        return FAIL(error, "out of memory while reading a message");
    *loan = (struct loan){.id = id, .fd = take_fd(&channel->fds_in)};
    DL_PREPEND(channel->borrowed, loan);
    channel->borrowed_count++;
    return true;
}

static bool map_loan(struct loan *loan, struct error *error)
{
    if (loan->buffer != NULL)
        return true;
    int fd = fcntl(loan->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return FAIL(error, "cannot take more shared memory: %s", strerror(errno));
    if ((loan->buffer = buffer_map(fd, error)) == NULL)
        return false;
    loan->buffer->pool_references = 1;
    close(loan->fd);
    return true;
}

static bool attach(struct channel *channel, const struct frame *frame, size_t which,
                   struct message *message, struct error *error)
{
    struct loan *loan;
    struct span span = {NULL, frame->spans[which].offset, frame->spans[which].size};
    if (frame->spans[which].id == 0)
        return true;
    DL_SEARCH_SCALAR(channel->borrowed, loan, id, frame->spans[which].id);
    if (loan == NULL)
        return FAIL(error, "a message points outside the memory that was lent");
    loan->count++;
    if (!map_loan(loan, error)) {
        /* The receiver can do without a copy of the state, and must outlive the lack of one. */
        message->unmapped = "a process cannot map a copy of the state; raise its limits on "
                            "memory (`ulimit -v`) and open files";
        return message->type == MSG_SNAPSHOT || message->type == MSG_UPLOAD_SHARE ||
               message->type == MSG_DONATION || message->type == MSG_STORE_REPLY;
    }
    span.buffer = loan->buffer;
    if (span.offset > span.buffer->size || span.size > span.buffer->size - span.offset)
        return FAIL(error, "a message points outside the memory that was lent");
    *(which == 0 ? &message->data : &message->rows) = span_ref(span);
    return true;
}

static bool accept_message(struct channel *channel, const struct frame *frame, const uint8_t *body,
                           struct message **list, struct error *error)
{
    struct message *message = message_decode(body, frame->size, error);
    if (message == NULL)
        return false;
    if (!attach(channel, frame, 0, message, error) || !attach(channel, frame, 1, message, error)) {
        message_unref(message);
        return false;
    }
    DL_APPEND(*list, message);
    return true;
}

static bool accept_notice(struct channel *channel, const struct frame *frame, struct error *error)
{
    struct loan *loan;
    if (frame->kind == FRAME_MAP)
        return accept_map(channel, frame->spans[0].id, error);
    DL_SEARCH_SCALAR(frame->kind == FRAME_RETURN ? channel->lent : channel->borrowed, loan, id,
                     frame->spans[0].id);
    if (loan != NULL && frame->kind == FRAME_RETURN && frame->size <= loan->count)
        end_loans(loan, frame->size);
    else if (loan != NULL && frame->kind == FRAME_FORGET)
        drop_borrowed(channel, loan);
    else
        return FAIL(error, "the other process does not speak this version's protocol");
    return true;
}

static bool accept_frames(struct channel *channel, struct message **list, struct error *error)
{
    size_t at = 0;
    struct frame frame;
    while (channel->in.size - at >= sizeof frame) {
        memcpy(&frame, channel->in.data + at, sizeof frame);
        size_t size = frame.kind == FRAME_MESSAGE ? frame.size : 0;
        if (size > MAX_MESSAGE)
            return FAIL(error, "a message of %zu bytes is over the limit", size);
        if (size > channel->in.size - at - sizeof frame)
            break;
        at += sizeof frame;
        if (frame.kind == FRAME_MESSAGE
                ? !accept_message(channel, &frame, channel->in.data + at, list, error)
                : !accept_notice(channel, &frame, error))
            return false;
        at += size;
    }
    consume(&channel->in, at);
    return true;
}

static bool accept_fds(struct channel *channel, const struct msghdr *header,
                       const union control *control, struct error *error)
{
    if (header->msg_controllen >= CMSG_LEN(0) && control->header.cmsg_type == SCM_RIGHTS &&
        !bytes_append(&channel->fds_in, control->space + CMSG_LEN(0),
                      control->header.cmsg_len - CMSG_LEN(0)))
        return FAIL(error, "out of memory while reading a message");
    /* The kernel drops the descriptors for which there is no room. */
    if ((header->msg_flags & MSG_CTRUNC) != 0)
        return FAIL(error, "cannot take more shared memory: %s", strerror(EMFILE));
    return channel->fds_in.size <= MAX_LOANS * sizeof(int) ||
           FAIL(error, "the other process lent too much memory");
}

enum channel_state channel_receive(struct channel *channel, struct message **list,
                                   struct error *error)
{
    union control control;
    if (!bytes_reserve(&channel->in, 64 * KIB)) {
        error_set(error, "out of memory while reading a message");
        return CHANNEL_BROKEN;
    }
    struct iovec vector = {channel->in.data + channel->in.size,
                           channel->in.capacity - channel->in.size};
    struct msghdr header = {.msg_iov = &vector,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    ssize_t got = recvmsg(channel->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return CHANNEL_OPEN;
    if (got <= 0) {
        error_set(error, "the other process has gone");
        return CHANNEL_CLOSED;
    }
    channel->in.size += (size_t)got;
    return accept_fds(channel, &header, &control, error) && accept_frames(channel, list, error)
               ? CHANNEL_OPEN
               : CHANNEL_BROKEN;
}

socklen_t channel_address(const char *name, struct sockaddr_un *address)
{
    size_t length = min_u64(strlen(name), sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}
