/* context.h: the state of the coordinator, and the services that all of its modules need.
 *
 * Each folder declares its part of the state in its state.h. Only that folder writes the part, and
 * any module may read it. A module never calls one in a higher folder: it returns a fact to its
 * caller, or makes one of the requests below. */
#ifndef PACE_COORD_CONTEXT_H
#define PACE_COORD_CONTEXT_H

#include "common/proto/outbox.h"
#include "coord/checkpoint/state.h"
#include "coord/handlers/state.h"
#include "coord/integrity/state.h"
#include "coord/job/state.h"
#include "coord/membership/state.h"
#include "coord/monitor/state.h"
#include "coord/options.h"
#include "coord/plan/state.h"
#include "coord/policy/state.h"

struct coord {
    struct job_options options;
    uint32_t pid;
    uint64_t random; /* Differs for each start of the coordinator. */
    uint64_t term;   /* 0 unless the job lives in a place; see common/proto/term.h. */
    struct outbox *outbox;
    uint64_t now_ms, wake_at_ms;
    uint64_t advanced_ms; /* When the modules were last advanced. */
    bool change_requested, reconcile_requested;

    /* job/ */
    struct job job;
    struct record_store store;
    struct faults faults;

    /* membership/ */
    struct membership membership;

    /* integrity/ */
    struct drift drift;
    struct rollback rollback;

    /* checkpoint/ */
    struct copies copy_index; /* Sorted by shares_compare(). */
    struct replication replication;
    struct schedule schedule;
    struct shared_dir shared_dir;
    struct sharing_check sharing;
    struct leases leases;
    struct import import;

    /* policy/ */
    struct admission admission;
    struct admission_ranks admission_ranks;
    struct stragglers stragglers;
    struct balance balance;
    struct poison poison;
    struct leavers leavers;
    struct streams streams;
    struct maps maps;

    /* plan/ */
    struct change change;
    struct takeover takeover;
    struct link_wait link_wait;
    struct server_init server_init;
    struct saver saver;

    /* monitor/ */
    struct throughput throughput;
    struct staleness_monitor staleness;
    struct history_recorder history;
    struct goodput goodput;

    /* handlers/ */
    struct reply_cache reply_cache;
    struct stop_clients stop_clients;
    struct shutdown shutdown;
};

/* The record is in the shared dir then, and the nodes' own disks may go with their machines. */
static inline bool context_has_place(const struct coord *coord)
{
    return coord->term != 0;
}

/* Whether the time has come. If it has not, the coordinator is woken then. */
bool context_is_due(struct coord *coord, uint64_t at_ms);

/* Asks for another event at once, so that earlier modules see what a later one has done. */
void context_wake_now(struct coord *coord);

/* Puts a message in the outbox, marked with the job id, the current fence and the term. */
void context_send(struct coord *coord, enum action_kind kind, uint64_t target,
                  struct message message);

/* Asks for a new plan. The request stays until plan/change.c has decided on one. */
void context_request_change(struct coord *coord);

void context_clear_change_request(struct coord *coord);

/* Asks checkpoint/reconcile.c for a pass over the checkpoints before its timer runs out. */
void context_request_reconcile(struct coord *coord);

void context_clear_reconcile_request(struct coord *coord);

/* The least time between two passes over all nodes. It grows with their number. */
uint64_t context_pause_ms(const struct coord *coord);

#endif
