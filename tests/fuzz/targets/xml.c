/* An S3 server's answer. */
#include "common/s3/xml.h"

#include <string.h>

#include "common/s3/http.h"
#include "common/util/xalloc.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    char *text = memcpy(xcalloc(size + 1, 1), bytes, size);
    json_t *document = xml_parse(text);
    const json_t *item;
    EACH_CHILD (item, xml_child(document, "ListBucketResult"), "Contents") {
        char *key = http_decode(xml_text(item, "Key"));
        char *encoded = http_encode(key, true);
        char *again = http_decode(encoded);
        if (strcmp(key, again) != 0)
            abort();
        free(key);
        free(encoded);
        free(again);
    }
    json_decref(document);
    free(text);
    return 0;
}
