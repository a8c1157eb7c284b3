#include "cli/display.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/describe.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

#define CLEAR_LINE "\r\033[K"

enum {
    PLAIN_LINE_MS = 5000,
    REASON_MS = 2000,
    NARROWEST_BAR = 8,
    WIDEST_BAR = 40,
    MAX_COLUMNS = 400
};

void display_open(struct display *display)
{
    const char *kind = getenv("TERM");
    log_as_daemon();
    *display = (struct display){.terminal = isatty(STDERR_FILENO) &&
                                            (kind == NULL || strcmp(kind, "dumb") != 0)};
}

static void hide_bar(struct display *display)
{
    if (display->bar_shown)
        output_queue_write(&display->output_queue, STDERR_FILENO, CLEAR_LINE, strlen(CLEAR_LINE));
    display->bar_shown = false;
}

void display_close(struct display *display)
{
    struct error lost;
    hide_bar(display);
    error_set(&lost, "some of the workers' output could not be written: %s; `paceline logs` has it",
              strerror(display->output_queue.lost_output));
    if (display->output_queue.lost_output != 0)
        display_say(display, LEVEL_WARNING, lost.text);
    message_unref(display->status);
    display->status = NULL;
}

void display_output(struct display *display, int fd, const char *line, size_t size)
{
    /* The daemons write to a pipe, and cannot tell that their lines end up on a terminal. */
    size_t stamp = fd == STDERR_FILENO ? log_stamp_length(line, size) : 0;
    if (stamp > 0 && !isatty(fd))
        stamp = 0;
    hide_bar(display);
    output_queue_write(&display->output_queue, fd, line + stamp, size - stamp);
    display->mid_line = line[size - 1] != '\n' && line[size - 1] != '\r' && isatty(fd);
}

void display_say(struct display *display, enum log_level level, const char *text)
{
    char *line = log_format(level, text_sanitized(text).text);
    display_output(display, STDERR_FILENO, line, strlen(line));
    free(line);
}

void display_event(struct display *display, const struct event *event)
{
    display->node_lost |= event->kind == EVENT_NODE_LOST;
    display->ended |= event->kind == EVENT_JOB_FINISHED || event->kind == EVENT_JOB_STOPPED ||
                      event->kind == EVENT_JOB_FAILED;
    if (event->kind != EVENT_PLAN && event->kind != EVENT_CHECKPOINT &&
        event->kind != EVENT_PROGRESS && (event->kind != EVENT_NODE_JOINED || display->node_lost))
        display_say(display, event_level(event->kind), event->text);
}

static int columns(void)
{
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0)
        return 80;
    return (int)min_u64(size.ws_col, MAX_COLUMNS);
}

static struct strbuf describe_progress(const struct status *status)
{
    struct strbuf words;
    strbuf_set(&words, "%" PRIu64, status->step);
    if (status->total_steps > 0)
        strbuf_set(&words, "%s/%" PRIu64, words.text, status->total_steps);
    strbuf_set(&words, "%s  %s", words.text, describe_pace(status).text);
    return words;
}

static void draw_bar(struct display *display)
{
    const struct status *status = &display->status->status;
    char line[MAX_COLUMNS];
    struct strbuf words = describe_progress(status);
    /* The line must not wrap, even after the terminal has echoed "^C". */
    int room = (int)max_u64((uint64_t)columns(), 4) - 3;
    int width = room - (int)strlen(words.text) - (int)strlen("[] ");
    size_t length = 0;
    if (width >= NARROWEST_BAR && status->total_steps > 0) {
        uint64_t cells = min_u64((uint64_t)width, WIDEST_BAR);
        line[length++] = '[';
        for (uint64_t i = 0; i < cells; i++)
            line[length++] = (i + 1) * status->total_steps <= status->step * cells ? '#' : '.';
        line[length++] = ']';
        line[length++] = ' ';
    }
    snprintf(line + length, sizeof line - length, "%.*s", room - (int)length, words.text);
    strbuf_set(&words, "\r%s\033[K", line);
    output_queue_write(&display->output_queue, STDERR_FILENO, words.text, strlen(words.text));
    display->bar_shown = true;
}

static bool has_progress(const struct display *display)
{
    return display->status != NULL && !display->ended &&
           status_has_steps(&display->status->status) && display->status->status.plan > 0 &&
           !job_has_ended(display->status->status.state);
}

void display_refresh(struct display *display)
{
    if (display->terminal && !display->bar_shown && !display->mid_line && has_progress(display))
        draw_bar(display);
}

/* Most waits are over at once, and are not worth a line. */
static void tell_lasting_reason(struct display *display, const struct status *status,
                                uint64_t now_ms)
{
    if (strncmp(status->reason, display->reason.text, sizeof display->reason.text - 1) != 0) {
        error_set(&display->reason, "%s", status->reason);
        display->reason_since_ms = now_ms;
        display->reason_told = false;
    }
    if (text_is_set(status->reason) && status->state != JOB_FAILED && !display->reason_told &&
        now_ms - display->reason_since_ms >= REASON_MS) {
        display_say(display, LEVEL_INFO, status->reason);
        display->reason_told = true;
    }
}

void display_status(struct display *display, struct message *message, uint64_t now_ms)
{
    const struct status *status = &message->status;
    message_unref(display->status);
    display->status = message;
    tell_lasting_reason(display, status, now_ms);
    if (!has_progress(display)) {
        hide_bar(display);
    } else if (display->terminal) {
        if (!display->mid_line)
            draw_bar(display);
    } else if ((status->samples_per_second > 0 || status->total_steps == 0) &&
               now_ms >= display->next_line_ms) {
        struct strbuf line;
        strbuf_set(&line, "step %s", describe_progress(status).text);
        display_say(display, LEVEL_INFO, line.text);
        display->next_line_ms = now_ms + PLAIN_LINE_MS;
    }
}
