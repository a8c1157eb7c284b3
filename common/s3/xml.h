/* xml.h: reads the XML of an answer, through Expat. */
#ifndef PACE_COMMON_S3_XML_H
#define PACE_COMMON_S3_XML_H

#include <jansson.h>

#include "common/util/util.h"

/* An element becomes its text, or else an object with a list for each name of its children. Returns
 * the object around the root element, or NULL if the text is no XML. */
json_t *xml_parse(const char *text);

/* These accept NULL, and take a child that is absent for NULL or "". */
json_t *xml_child(const json_t *element, const char *name);
const char *xml_text(const json_t *element, const char *name);

/* Loops `child` over the children of that name. */
#define EACH_CHILD(child, element, name)                                                           \
    for (size_t child##_at = 0;                                                                    \
         ((child) = json_array_get(json_object_get(element, name), child##_at)) != NULL;           \
         child##_at++)

#endif
