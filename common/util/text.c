#include "common/util/text.h"

#include <stdio.h>
#include <string.h>

/* The length of the valid character at `text`, or 0. */
static size_t character_length(const char *text)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    uint8_t lead = (uint8_t)text[0];
    if (lead < 0x80)
        return 1;
    if (lead < 0xc0 || lead >= 0xf8)
        return 0;
    size_t length = 2 + (size_t)(lead >= 0xe0) + (size_t)(lead >= 0xf0);
    uint32_t point = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if (((uint8_t)text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | ((uint8_t)text[i] & 0x3fU);
    }
    bool surrogate = point >= 0xd800 && point < 0xe000;
    return point < smallest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

bool text_is_utf8(const char *text)
{
    while (*text != '\0') {
        size_t length = character_length(text);
        if (length == 0)
            return false;
        text += length;
    }
    return true;
}

void text_repair_utf8(char *text)
{
    while (*text != '\0') {
        size_t length = character_length(text);
        if (length == 0)
            *text = '?';
        text += max_u64(length, 1);
    }
}

static bool is_control(const uint8_t *bytes, size_t length)
{
    if (length == 1)
        return bytes[0] < ' ' || bytes[0] == 0x7f;
    if (length == 2)
        return bytes[0] == 0xc2 && bytes[1] < 0xa0;
    /* Line separators and changes of direction: U+2028 to U+202E, and U+2066 to U+2069. */
    return bytes[0] == 0xe2 && ((bytes[1] == 0x80 && bytes[2] >= 0xa8 && bytes[2] <= 0xae) ||
                                (bytes[1] == 0x81 && bytes[2] >= 0xa6 && bytes[2] <= 0xa9));
}

void text_sanitize(char *text, bool lines)
{
    char *out = text;
    while (*text != '\0') {
        size_t length = character_length(text);
        if (*text == '\t' || *text == '\n') {
            *out++ = lines && *text == '\n' ? '\n' : ' ';
        } else if (length == 0 || is_control((const uint8_t *)text, length)) {
            *out++ = '?';
        } else {
            memmove(out, text, length);
            out += length;
        }
        text += max_u64(length, 1);
    }
    *out = '\0';
}

struct sanitized text_sanitized(const char *text)
{
    struct sanitized sanitized;
    snprintf(sanitized.text, sizeof sanitized.text, "%s", text == NULL ? "" : text);
    text_sanitize(sanitized.text, false);
    return sanitized;
}
