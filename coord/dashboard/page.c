#include "coord/dashboard/page.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/dashboard/views.h"

#define DATA_ELEMENT "<script id=\"data\" type=\"application/json\">"

static const unsigned char page[] = {
#include "page.inc"
    0};

const char *page_live(void)
{
    return (const char *)page;
}

char *page_report(const struct status *status, const struct history *history)
{
    char *data = view_text(or_abort(
        json_pack("{so,so}", "status", view_status(status), "history", view_history(history))));
    const char *rest =
        (const char *)or_abort(strstr(page_live(), DATA_ELEMENT)) + strlen(DATA_ELEMENT);
    char *text = NULL;
    size_t size;
    FILE *out = or_abort(open_memstream(&text, &size));
    fwrite(page, 1, (size_t)(rest - page_live()), out);
    /* Only a '<' can end the element, and JSON has one only in a string. */
    for (const char *at = data; *at != '\0'; at++) {
        if (*at == '<')
            fputs("\\u003c", out);
        else
            fputc(*at, out);
    }
    fputs(rest, out);
    fclose(out);
    free(data);
    return or_abort(text);
}
