#include "common/s3/profiles.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

const char *aws_variable(const char *name)
{
    return text_is_set(getenv(name)) ? getenv(name) : NULL;
}

struct path profiles_path(const char *text)
{
    bool is_at_home = strncmp(text, "~/", 2) == 0 && aws_variable("HOME") != NULL;
    return is_at_home ? path_format("%s%s", getenv("HOME"), text + 1) : path_format("%s", text);
}

static char *trimmed(char *text)
{
    for (size_t end = strlen(text); end > 0 && isspace((unsigned char)text[end - 1]);)
        text[--end] = '\0';
    return text + strspn(text, " \t");
}

struct parser {
    json_t *sections, *section;
    bool is_config;
    struct strbuf outer; /* The last key without a value, which indented ones belong to. */
};

static void begin_section(struct parser *parser, char *title)
{
    struct strbuf name;
    char *rest = title + strcspn(title, " \t");
    if (!parser->is_config || strcmp(title, "default") == 0)
        strbuf_set(&name, "profile %s", title);
    else
        strbuf_set(&name, "%.*s %s", (int)(rest - title), title, trimmed(rest));
    if (json_object_get(parser->sections, name.text) == NULL)
        json_object_set_new_nocheck(parser->sections, name.text, or_abort(json_object()));
    parser->section = json_object_get(parser->sections, name.text);
    parser->outer.text[0] = '\0';
}

static bool parse_line(struct parser *parser, char *line)
{
    bool is_nested = isblank((unsigned char)line[0]) && parser->outer.text[0] != '\0';
    line = trimmed(line);
    if (line[0] == '\0' || line[0] == '#' || line[0] == ';')
        return true;
    char *end = strchr(line, line[0] == '[' ? ']' : '=');
    if (end == NULL || (line[0] != '[' && parser->section == NULL))
        return false;
    *end = '\0';
    if (line[0] == '[') {
        begin_section(parser, trimmed(line + 1));
        return true;
    }
    struct strbuf key;
    const char *value = trimmed(end + 1);
    strbuf_set(&key, "%s%s%s", is_nested ? parser->outer.text : "", is_nested ? "." : "",
               trimmed(line));
    for (char *at = key.text; *at != '\0'; at++)
        *at = (char)tolower((unsigned char)*at);
    if (!is_nested)
        strbuf_set(&parser->outer, "%s", value[0] == '\0' ? key.text : "");
    json_object_set_new_nocheck(parser->section, key.text, or_abort(json_string_nocheck(value)));
    return true;
}

/* An error never quotes a line, which may hold a secret. */
static bool read_file(json_t *sections, bool is_config, struct error *error)
{
    const char *given = aws_variable(is_config ? "AWS_CONFIG_FILE" : "AWS_SHARED_CREDENTIALS_FILE");
    const char *usual = is_config ? "~/.aws/config" : "~/.aws/credentials";
    struct path path = profiles_path(given != NULL ? given : usual);
    FILE *file = fopen(path.text, "re");
    if (file == NULL)
        return errno == ENOENT || errno == ENOTDIR ||
               FAIL(error, "cannot read %s: %s; check its permissions", path.text, strerror(errno));
    struct parser parser = {sections, .is_config = is_config};
    char *line = NULL;
    size_t room = 0;
    bool ok = true;
    for (unsigned number = 1; ok && getline(&line, &room, file) >= 0; number++) {
        size_t skipped = strlen(BYTE_ORDER_MARK);
        ok = parse_line(&parser, line + (strncmp(line, BYTE_ORDER_MARK, skipped) ? 0 : skipped)) ||
             FAIL(error, "line %u of %s is neither a [section] nor a `key = value` in one; mend it",
                  number, path.text);
    }
    free(line);
    fclose(file);
    return ok;
}

bool profiles_load(struct profiles *profiles, struct error *error)
{
    const char *named = aws_variable("AWS_PROFILE");
    named = named != NULL ? named : aws_variable("AWS_DEFAULT_PROFILE");
    *profiles = (struct profiles){or_abort(json_object()), named != NULL ? named : "default"};
    return read_file(profiles->sections, true, error) &&
           read_file(profiles->sections, false, error) &&
           (named == NULL || profiles_have(profiles, named) ||
            FAIL(error, "there is no AWS profile '%s'; check AWS_PROFILE and ~/.aws/config",
                 named));
}

void profiles_clear(struct profiles *profiles)
{
    json_decref(profiles->sections);
    *profiles = (struct profiles){0};
}

static const json_t *section_of(const struct profiles *profiles, const char *kind, const char *name)
{
    struct strbuf title;
    strbuf_set(&title, "%s %s", kind, name == NULL ? "" : name);
    return json_object_get(profiles->sections, title.text);
}

static const char *value_in(const json_t *section, const char *key)
{
    const char *value = json_string_value(json_object_get(section, key));
    return text_is_set(value) ? value : NULL;
}

bool profiles_have(const struct profiles *profiles, const char *profile)
{
    return section_of(profiles, "profile", profile) != NULL;
}

const char *profiles_get(const struct profiles *profiles, const char *profile, const char *key)
{
    return value_in(section_of(profiles, "profile", profile), key);
}

const char *profiles_setting(const struct profiles *profiles, const char *variable, const char *key)
{
    return aws_variable(variable) != NULL ? aws_variable(variable)
                                          : profiles_get(profiles, profiles->chosen, key);
}

const char *profiles_region(const struct profiles *profiles)
{
    return aws_variable("AWS_REGION") != NULL
               ? aws_variable("AWS_REGION")
               : profiles_setting(profiles, "AWS_DEFAULT_REGION", "region");
}

static const char *find_endpoint(const struct profiles *profiles, const char *service)
{
    struct strbuf key;
    strbuf_set(&key, "%s.endpoint_url", service);
    const char *services = profiles_get(profiles, profiles->chosen, "services");
    const char *ignores = profiles_setting(profiles, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                                           "ignore_configured_endpoint_urls");
    const char *found[] = {
        aws_variable(strcmp(service, "s3") == 0 ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS"),
        aws_variable("AWS_ENDPOINT_URL"),
        value_in(section_of(profiles, "services", services), key.text),
        profiles_get(profiles, profiles->chosen, "endpoint_url")};
    for (size_t i = 0; i < COUNT_OF(found); i++)
        if (found[i] != NULL && (ignores == NULL || strcasecmp(ignores, "true") != 0))
            return found[i];
    return NULL;
}

bool profiles_endpoint(const struct profiles *profiles, const char *service, const char *region,
                       struct url_parts *endpoint, bool *is_custom, struct error *error)
{
    struct strbuf own;
    const char *custom = find_endpoint(profiles, service);
    /* The region is a part of a host's name, to which credentials are sent. */
    for (const char *at = region; *at != '\0'; at++)
        if (!isalnum((unsigned char)*at) && *at != '-' && *at != '_')
            return FAIL(error, "'%s' cannot be a region; set AWS_REGION to one such as eu-west-1",
                        text_sanitized(region).text);
    strbuf_set(&own, "https://%s.%s.amazonaws.com%s", service, region,
               strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
    *is_custom = custom != NULL;
    return http_split_url(custom != NULL ? custom : own.text, endpoint) ||
           FAIL(error, "AWS_ENDPOINT_URL or the profile's endpoint_url is not of the form "
                       "https://HOST[:PORT]; give that, without a user or a password");
}
