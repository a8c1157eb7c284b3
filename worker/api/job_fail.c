/* Failing the job. The reason travels on a connection of its own, so that it gets through whatever
 * has become of the job's channel. */
#include "common/util/text.h"
#include "worker/api/job.h"

enum { DELIVERY_MS = 5000 };

pace_status pace_job_fail(pace_job *job, const char *reason)
{
    if (job == NULL || !text_is_set(reason))
        return PACE_INVALID;
    if (!broker_client_has_broker())
        return PACE_OK;
    struct sanitized text = text_sanitized(reason);
    struct message *answer = broker_client_ask((struct hello){.failure = text.text}, DELIVERY_MS);
    pace_status status = answer != NULL ? PACE_OK : PACE_DISCONNECTED;
    messages_clear(&answer);
    return status;
}
