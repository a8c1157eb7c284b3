#include "common/s3/xml.h"

#include <expat.h>
#include <string.h>

#include "common/util/xalloc.h"

enum { DEEPEST = 16 };

struct reader {
    XML_Parser parser;
    json_t *open; /* The objects of the elements that have begun, from the outside in. */
    char *text;
};

static json_t *innermost(const struct reader *reader)
{
    return json_array_get(reader->open, json_array_size(reader->open) - 1);
}

static void on_start(void *context, const char *name, const char **attributes)
{
    struct reader *reader = context;
    (void)name;
    (void)attributes;
    if (json_array_size(reader->open) > DEEPEST)
        XML_StopParser(reader->parser, XML_FALSE);
    json_array_append_new(reader->open, or_abort(json_object()));
    reader->text[0] = '\0';
}

static void on_text(void *context, const char *text, int length)
{
    struct reader *reader = context;
    xreplace(&reader->text, "%s%.*s", reader->text, length, text);
}

static void on_end(void *context, const char *name)
{
    struct reader *reader = context;
    json_t *element = json_object_size(innermost(reader)) > 0 ? json_incref(innermost(reader))
                                                              : json_string(reader->text);
    json_array_remove(reader->open, json_array_size(reader->open) - 1);
    if (json_object_get(innermost(reader), name) == NULL)
        json_object_set_new(innermost(reader), name, or_abort(json_array()));
    json_array_append_new(json_object_get(innermost(reader), name), or_abort(element));
    reader->text[0] = '\0';
}

json_t *xml_parse(const char *text)
{
    struct reader reader = {or_abort(XML_ParserCreate(NULL)), or_abort(json_pack("[{}]")),
                            xcalloc(1, 1)};
    XML_SetUserData(reader.parser, &reader);
    XML_SetElementHandler(reader.parser, on_start, on_end);
    XML_SetCharacterDataHandler(reader.parser, on_text);
    /* S3 sends spaces first, to keep a slow answer's connection open. */
    text += strspn(text, " \r\n");
    bool ok = XML_Parse(reader.parser, text, (int)strlen(text), XML_TRUE) == XML_STATUS_OK;
    json_t *document = ok ? json_incref(json_array_get(reader.open, 0)) : NULL;
    XML_ParserFree(reader.parser);
    json_decref(reader.open);
    free(reader.text);
    return document;
}

json_t *xml_child(const json_t *element, const char *name)
{
    return json_array_get(json_object_get(element, name), 0);
}

const char *xml_text(const json_t *element, const char *name)
{
    const char *text = json_string_value(xml_child(element, name));
    return text == NULL ? "" : text;
}
