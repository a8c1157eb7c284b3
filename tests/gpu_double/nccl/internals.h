/* internals.h: what the files of NCCL's double share. */
#ifndef DOUBLE_NCCL_INTERNALS_H
#define DOUBLE_NCCL_INTERNALS_H

#include "tests/gpu_double/tasks.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

enum { MOST_RANKS = 32, MOST_CALLS = 4096, WIRE_SIZE = 256 * 1024 };

/* A set of ranks is a word with a bit for each. */
#define RANK_BIT(rank) (UINT32_C(1) << (rank))

/* A queue of bytes from one rank to another. */
struct wire {
    _Atomic uint64_t written, read;
    atomic_bool opened;   /* The sender has launched a group that involves the receiver. */
    atomic_bool given_up; /* The sender has aborted in a way that lets the receiver go on. */
};

struct member {
    atomic_uint bell; /* A futex, which changes with each of this rank's wires. */
    int gpu, version, pid;
    char host[128];
};

/* The file that a unique id names. Most of it stays a hole. */
struct meeting {
    atomic_int size;
    _Atomic uint32_t claimed, joined, left_early, aborting;
    struct member members[MOST_RANKS];
    struct wire wires[MOST_RANKS][MOST_RANKS];
    uint8_t bytes[MOST_RANKS][MOST_RANKS][WIRE_SIZE];
};

/* As the program has last been told, so that a lucky timing excuses nothing. */
enum phase { PHASE_JOINING, PHASE_READY, PHASE_LAUNCHING, PHASE_FAILED, PHASE_ABORTED };

struct ncclComm {
    int rank, size;
    CUcontext context;
    CUstream stream;
    struct meeting *meeting;
    atomic_uint users; /* Of the meeting: the program, and each group on the stream. */

    enum phase phase;
    uint64_t due_ns;  /* Joining or launching takes until then at least. */
    uint32_t awaited; /* The ranks that the launch involves. */
    _Atomic ncclResult_t error;
    atomic_bool aborted;
    struct ncclComm *next;
};

enum kind { KIND_ALLREDUCE, KIND_ALLGATHER, KIND_SEND, KIND_RECEIVE };

/* What ranks must agree on. */
struct signature {
    enum kind kind;
    ncclDataType_t type;
    ncclRedOp_t op;
    size_t count;
};

struct call {
    struct signature signature;
    int peer;
    size_t size; /* Of one rank's input. */
    uintptr_t in_address, out_address;
    void *in, *out; /* Where the host has those. `in` stays NULL for a call in place. */
};

struct group {
    ncclComm_t comm;
    uint64_t number;
    const atomic_bool *faulted;
    uint32_t deserters; /* Ranks that have given up on it. */
    size_t count;
    struct call calls[];
};

static inline bool is_collective(const struct call *call)
{
    return call->signature.kind == KIND_ALLREDUCE || call->signature.kind == KIND_ALLGATHER;
}

static inline size_t output_size(const struct call *call, ncclComm_t comm)
{
    if (call->signature.kind == KIND_SEND)
        return 0;
    return call->signature.kind == KIND_ALLGATHER ? call->size * (size_t)comm->size : call->size;
}

static inline uint32_t all_ranks(ncclComm_t comm)
{
    return UINT32_MAX >> (MOST_RANKS - comm->size);
}

/* communicators.c */
void comm_require_ready(ncclComm_t comm, const char *call);
void comm_release(ncclComm_t comm);

/* For a group that has just gone on the stream. Returns what ncclGroupEnd() does. */
ncclResult_t comm_follow_launch(ncclComm_t comm, uint32_t peers);

/* Like fires(), and makes nccl-fault-WORKER. */
bool fault_fires(const char *name, uint64_t number);
void set_last_error(const char *format, ...) PRINTF_LIKE(1, 2);

/* wires.c */
struct transfer {
    int peer;
    bool sends;
    uint8_t *bytes;
    size_t size;
};

/* Those with one peer and direction go in order. False if an abort or a fault has ended them. */
bool wires_move(struct group *group, struct transfer *transfers, size_t count);
void wires_await_abort(const struct group *group);
void wires_give_up(ncclComm_t comm, uint32_t peers);
void wires_ring(ncclComm_t comm, int rank);

/* matching.c */
uint32_t group_peers(const struct group *group);

/* Compares the calls with each peer's. False as for wires_move(). */
bool group_match(struct group *group);

/* collectives.c. False as for wires_move(). */
bool group_move_data(struct group *group);

/* kernel.c: a group's task on its stream. */
void group_run(void *argument, const atomic_bool *faulted);

#endif
