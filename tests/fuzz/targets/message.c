/* Any bytes as a message. What can be decoded must survive being encoded again. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/scene.h"

/* Empty if the input is no message. */
static struct bytes encode_again(const uint8_t *data, size_t size)
{
    struct bytes bytes = {0};
    struct error error;
    struct message *message = message_decode(data, size, &error);
    if (message != NULL)
        expect(message_encode(message, &bytes), "a decoded message can be encoded");
    message_unref(message);
    return bytes;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes first = encode_again(data, size);
    bool foreign = message_has_other_version(data, size);
    if (first.size == 0)
        return 0;
    /* The input itself may differ, since msgpack has several ways to write a number. */
    struct bytes second = encode_again(first.data, first.size);
    expect(!foreign, "a decoded message has this version");
    expect(first.size <= size, "no encoding is shorter than ours");
    expect(second.size == first.size && memcmp(second.data, first.data, first.size) == 0,
           "a round trip changes nothing");
    free(first.data);
    free(second.data);
    return 0;
}
