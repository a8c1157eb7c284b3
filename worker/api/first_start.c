/* Asks the broker about the job's first start. The program has no job yet, since that depends on
 * the answer. */
#include "worker/io/broker_client.h"

pace_status pace_ask_first_start(pace_first_start *first_start)
{
    struct job_beginning beginning = {.first_start.workers = 1};
    if (first_start == NULL || first_start->size < sizeof *first_start)
        return PACE_INVALID;
    if (broker_client_has_broker()) {
        /* A broker that is frozen has its workers wait, as in any other call. */
        struct message *answer =
            broker_client_ask((struct hello){.asks_first_start = true}, UINT32_MAX);
        bool has_answer = answer != NULL && answer->type == MSG_FIRST_START;
        if (has_answer)
            beginning = answer->first_start;
        messages_clear(&answer);
        if (!has_answer)
            return PACE_DISCONNECTED;
    }
    *first_start =
        (pace_first_start){first_start->size, beginning.first_start.workers,
                           beginning.first_start.step, beginning.is_fixed, beginning.has_begun};
    return first_start->workers == 0 ? PACE_AGAIN : PACE_OK;
}
