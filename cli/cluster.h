/* cluster.h: the processes of `paceline run`: starting them, restarting them and ending them. */
#ifndef PACE_CLI_CLUSTER_H
#define PACE_CLI_CLUSTER_H

#include "cli/display.h"
#include "cli/gpus.h"
#include "cli/tracebacks.h"
#include "common/os/lines.h"

struct cluster_process {
    pid_t pid;
    unsigned failures;
};

struct cluster {
    const struct options *options;
    const struct gpus *gpus;
    struct display *display;
    struct tracebacks tracebacks;
    struct lines out, err; /* What the processes print. */
    int out_fd, err_fd;
    struct lines announcements; /* The coordinator's address. */
    int announcements_fd;
    struct address address;   /* Its port is 0 until the coordinator has found one. */
    struct address dashboard; /* Likewise. */
    struct cluster_process coord;
    struct cluster_process *nodes;
    uint32_t nodes_count;
    bool stopping, job_ended, job_failed;
    int exit_status; /* -1 until the coordinator has ended, or the cluster cannot go on. */
};

/* Starts the coordinator. Call cluster_close() on failure too. */
bool cluster_open(struct cluster *cluster, const struct options *options, const struct gpus *gpus,
                  struct display *display, struct error *error);

/* Ends every descendant. */
void cluster_close(struct cluster *cluster);

/* Shows what has been printed, and starts the nodes once the coordinator has an address. */
void cluster_read(struct cluster *cluster);

/* On SIGCHLD. */
void cluster_reap(struct cluster *cluster);

/* The first call stops the job. Once the job has ended, it ends the workers instead. */
void cluster_stop(struct cluster *cluster);

void cluster_signal_nodes(const struct cluster *cluster, int number);
bool cluster_has_nodes(const struct cluster *cluster);

#endif
