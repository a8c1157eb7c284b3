/* Failing the job, now or if this process is lost. The message travels on a connection of its own,
 * so that it gets through whatever has become of the job's channel. */
#include "common/util/text.h"
#include "worker/api/job.h"

enum { DELIVERY_MS = 5000 };

static pace_status tell_broker(struct hello hello)
{
    if (!broker_client_has_broker())
        return PACE_OK;
    struct message *answer = broker_client_ask(hello, DELIVERY_MS);
    pace_status status = answer != NULL ? PACE_OK : PACE_DISCONNECTED;
    messages_clear(&answer);
    return status;
}

pace_status pace_job_fail(pace_job *job, const char *reason)
{
    if (job == NULL || !text_is_set(reason))
        return PACE_INVALID;
    struct sanitized text = text_sanitized(reason);
    return tell_broker((struct hello){.failure = text.text});
}

pace_status pace_job_must_finish(pace_job *job)
{
    return job == NULL ? PACE_INVALID : tell_broker((struct hello){.must_finish = true});
}
