/* Failing the job. The reason travels on a connection of its own, so that it gets through whatever
 * has become of the job's channel. */
#include "common/os/clock.h"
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
    struct broker_client client;
    struct message *answer = NULL;
    struct error error;
    uint64_t deadline_ms = clock_now_ms() + DELIVERY_MS;
    pace_status status = broker_client_init(&client, &error);
    if (status == PACE_OK)
        status = broker_client_connect(
            &client, (struct message){MSG_HELLO, .hello.failure = text.text}, &error);
    while (status >= PACE_OK && answer == NULL && clock_now_ms() < deadline_ms)
        status = broker_client_wait(&client, deadline_ms, &answer, &error);
    status = answer != NULL ? PACE_OK : PACE_DISCONNECTED;
    messages_clear(&answer);
    broker_client_clear(&client);
    return status;
}
