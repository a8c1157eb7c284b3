#include "broker/io/traces.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/util/xalloc.h"

static struct message answer_to(const struct broker *broker, const struct trace *request)
{
    struct message answer = {MSG_TRACE, .trace = {.client = request->client,
                                                  .ticket = request->ticket,
                                                  .first_step = request->first_step,
                                                  .last_step = request->last_step,
                                                  .now_us = clock_now_us(),
                                                  .wall_seconds = clock_wall_seconds()}};
    broker_trace(broker, &answer.trace);
    return answer;
}

void traces_answer(const struct broker *broker, const struct trace *request,
                   struct net_socket *coord)
{
    struct message answer = answer_to(broker, request);
    net_send_message(coord, 0, &answer);
    free(answer.trace.intervals);
}

void traces_write_file(const struct broker *broker, const char *dir)
{
    struct message whole = answer_to(broker, &(struct trace){.last_step = NEVER});
    struct bytes bytes = {0};
    int fd = -1;
    if (whole.trace.intervals_count > 0 && message_encode(&whole, &bytes))
        fd = open(path_format("%s/" TRACE_FILE, dir).text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC,
                  0666);
    if (fd >= 0) {
        write_all(fd, bytes.data, bytes.size);
        close(fd);
    }
    free(bytes.data);
    free(whole.trace.intervals);
}

struct message *traces_read(const char *dir)
{
    struct stat file;
    struct error error;
    struct message *message = NULL;
    int fd = open(path_format("%s/" TRACE_FILE, dir).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    size_t size = fstat(fd, &file) == 0 ? min_u64((uint64_t)file.st_size, MAX_MESSAGE) : 0;
    uint8_t *bytes = xcalloc(size, 1);
    if (read(fd, bytes, size) == (ssize_t)size)
        message = message_decode(bytes, size, &error);
    free(bytes);
    close(fd);
    if (message != NULL && message->type == MSG_TRACE)
        return message;
    message_unref(message);
    return NULL;
}
