#include "broker/allreduce/retransmit.h"

#include <utlist.h>

#include "broker/allreduce/internal.h"

void allreduce_rewind_cursor(const struct comm *comm, struct allreduce *allreduce,
                             const struct participant *participant)
{
    bool other = participant != comm->self;
    allreduce->cursors[participant - comm->participants] = (struct cursor){
        .part = other && !participant_is_receive_only(comm->self) && participant->member.owner
                    ? 0
                    : UINT32_MAX,
        .sum = other && participant->member.receiver ? 0 : UINT32_MAX};
}

void comm_rewind(struct comm *comm, uint64_t peer)
{
    struct participant *participant = comm_find_participant(comm, peer);
    struct allreduce *allreduce;
    if (participant == NULL)
        return;
    DL_FOREACH (comm->allreduces, allreduce)
        if (allreduce->chunks != NULL)
            allreduce_rewind_cursor(comm, allreduce, participant);
}
