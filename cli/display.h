/* display.h: what `paceline run` shows. On a terminal a progress bar stays below the lines that
 * scroll by. Elsewhere progress is a plain line now and then. */
#ifndef PACE_CLI_DISPLAY_H
#define PACE_CLI_DISPLAY_H

#include "cli/output_queue.h"
#include "common/proto/message.h"

struct display {
    struct output_queue output_queue;
    bool terminal;
    bool bar_shown, mid_line;
    struct message *status;
    uint64_t next_line_ms;
    struct error reason; /* The current one, since when, and whether it has been told. */
    uint64_t reason_since_ms;
    bool reason_told, node_lost, ended;
};

void display_open(struct display *display);

/* Takes the bar away for good. The output queue may still have something to write. */
void display_close(struct display *display);

/* A line of a child's output, for standard output or standard error. */
void display_output(struct display *display, int fd, const char *line, size_t size);

void display_say(struct display *display, enum log_level level, const char *text);
void display_event(struct display *display, const struct event *event);

/* Takes a STATUS message. */
void display_status(struct display *display, struct message *message, uint64_t now_ms);

/* Draws the bar again if something has taken its place. */
void display_refresh(struct display *display);

#endif
