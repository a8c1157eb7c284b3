#include "common/s3/credentials.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/s3/credential_process.h"
#include "common/s3/xml.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

#define CONTAINER_HOST "169.254.170.2"
#define INSTANCE_URL "http://169.254.169.254"
#define MOST_TOKEN_BYTES (64 * KIB)

enum { MOST_ROLES = 8, MOST_ATTEMPTS = 4, FIRST_PAUSE_MS = 200 };

struct search {
    const struct profiles *profiles;
    struct http *http;
    struct credentials *found;
    struct error *error;
};

void credentials_clear(struct credentials *credentials)
{
    free(credentials->keys.id);
    free(credentials->keys.secret);
    free(credentials->keys.token);
    *credentials = (struct credentials){0};
}

static void hide(const char *secret, char *text)
{
    for (char *at = text; text_is_set(secret) && (at = strstr(at, secret)) != NULL; at++)
        memset(at, '*', strlen(secret));
}

void credentials_hide(const struct credentials *credentials, char *text)
{
    hide(credentials->keys.id, text);
    hide(credentials->keys.secret, text);
    hide(credentials->keys.token, text);
}

/* Without the spaces and line ends that files and pasted values have around them. NULL if nothing
 * is left, or if it could not stand in a header. */
static char *clean_copy(const char *text)
{
    text = text == NULL ? "" : text + strspn(text, " \t\r\n");
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    return length == 0 || strcspn(text, "\r\n") < length ? NULL
                                                         : xformat("%.*s", (int)length, text);
}

/* As in 2030-01-02T03:04:05.6+01:00. Returns 0 for anything else. */
static time_t parse_time(const char *text)
{
    struct tm time = {0};
    const char *rest = text == NULL ? NULL : strptime(text, "%Y-%m-%dT%H:%M:%S", &time);
    if (rest == NULL)
        return 0;
    strptime(rest + strspn(rest, ".0123456789"), "%z", &time);
    long offset = time.tm_gmtoff;
    return timegm(&time) - offset;
}

static bool take(const struct search *search, const char *source, const char *id,
                 const char *secret, const char *token, const char *expiry)
{
    credentials_clear(search->found);
    *search->found = (struct credentials){{clean_copy(id), clean_copy(secret), clean_copy(token)},
                                          parse_time(expiry)};
    strbuf_set(&search->found->source, "%s", source);
    return (search->found->keys.id != NULL && search->found->keys.secret != NULL) ||
           FAIL(search->error,
                "the credentials from %s lack the access key or its secret; give both", source);
}

static const char *member(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

static bool take_json(const struct search *search, const char *source, const char *text)
{
    json_t *json = json_loads(text, 0, NULL);
    const char *token = member(json, "SessionToken");
    bool ok = take(search, source, member(json, "AccessKeyId"), member(json, "SecretAccessKey"),
                   token != NULL ? token : member(json, "Token"), member(json, "Expiration"));
    json_decref(json);
    return ok;
}

static bool from_environment(const struct search *search)
{
    return take(search, "the environment", aws_variable("AWS_ACCESS_KEY_ID"),
                aws_variable("AWS_SECRET_ACCESS_KEY"), aws_variable("AWS_SESSION_TOKEN"), NULL);
}

/* The caller frees it. */
static char *read_token(const char *path, struct error *error)
{
    char *text = file_tail(profiles_path(path).text, MOST_TOKEN_BYTES, error);
    char *token = clean_copy(text);
    if (text != NULL && token == NULL)
        error_set(error, "%s does not hold one token; check what writes it", path);
    free(text);
    return token;
}

static struct strbuf describe(const struct http_response *response)
{
    struct strbuf text;
    strbuf_set(&text, "its answer has the status %ld", response->status);
    if (response->failure != HTTP_ANSWERED)
        strbuf_set(&text, "%s", response->cause);
    return text;
}

/* A machine outside AWS has no service of its own, so silence from one is final. */
static struct http_response ask(const struct search *search, const struct http_request *request)
{
    for (unsigned attempt = 1;; attempt++) {
        struct http_response response = http_ask(search->http, request);
        bool is_passing = response.failure != HTTP_ANSWERED
                              ? response.failure == HTTP_NO_ANSWER && !request->is_near
                              : response.status == 429 || response.status >= 500 ||
                                    strstr(response.text, "<Code>Throttling") != NULL ||
                                    strstr(response.text, "<Code>IDPCommunicationError") != NULL;
        if (!is_passing || attempt == MOST_ATTEMPTS)
            return response;
        http_response_clear(&response);
        http_await(search->http,
                   clock_now_ms() + random_id() % ((uint64_t)FIRST_PAUSE_MS << attempt));
    }
}

/* Roles */

static void add_field(char **form, const char *name, const char *value)
{
    char *encoded = value == NULL ? NULL : http_encode(value, false);
    if (encoded != NULL)
        xreplace(form, "%s&%s=%s", *form, name, encoded);
    free(encoded);
}

static bool take_role(const struct search *search, const char *action, const char *role,
                      const char *web_token, const struct http_response *response)
{
    struct strbuf outer, inner, source, cause = describe(response);
    strbuf_set(&outer, "%sResponse", action);
    strbuf_set(&inner, "%sResult", action);
    strbuf_set(&source, "the role %s", role);
    json_t *xml = xml_parse(response->text);
    json_t *keys = xml_child(xml_child(xml_child(xml, outer.text), inner.text), "Credentials");
    json_t *refusal = xml_child(xml_child(xml, "ErrorResponse"), "Error");
    if (refusal != NULL) {
        char *words = xformat("%s: %s", xml_text(refusal, "Code"), xml_text(refusal, "Message"));
        credentials_hide(search->found, words);
        hide(web_token, words);
        strbuf_set(&cause, "%s", text_sanitized(words).text);
        free(words);
    }
    bool ok = keys != NULL ? take(search, source.text, xml_text(keys, "AccessKeyId"),
                                  xml_text(keys, "SecretAccessKey"), xml_text(keys, "SessionToken"),
                                  xml_text(keys, "Expiration"))
                           : FAIL(search->error, "cannot assume %s: %s; check its trust policy",
                                  source.text, cause.text);
    json_decref(xml);
    return ok;
}

/* With a web identity's token, or else with the keys that have been found so far. */
static bool assume_role(const struct search *search, const char *profile, const char *role,
                        const char *web_token)
{
    const struct profiles *profiles = search->profiles;
    const char *region = profiles_region(profiles) ? profiles_region(profiles) : DEFAULT_REGION;
    const char *action = web_token != NULL ? "AssumeRoleWithWebIdentity" : "AssumeRole";
    const char *session = profile == NULL ? aws_variable("AWS_ROLE_SESSION_NAME")
                                          : profiles_get(profiles, profile, "role_session_name");
    struct url_parts endpoint;
    bool is_custom;
    if (!profiles_endpoint(profiles, "sts", region, &endpoint, &is_custom, search->error))
        return false;
    char *form = xformat("Action=%s&Version=2011-06-15", action);
    add_field(&form, "RoleArn", role);
    add_field(&form, "RoleSessionName", session != NULL ? session : "paceline");
    add_field(&form, "WebIdentityToken", web_token);
    add_field(&form, "ExternalId", profiles_get(profiles, profile, "external_id"));
    add_field(&form, "DurationSeconds", profiles_get(profiles, profile, "duration_seconds"));
    struct path path = path_format("%s/", endpoint.path.text);
    struct path url = path_format("http%s://%s%s", endpoint.is_tls ? "s" : "",
                                  endpoint.authority.text, path.text);
    struct body body = {&(struct iovec){form, strlen(form)}, 0, strlen(form)};
    struct strings headers = {0};
    strings_add(&headers, "Content-Type: application/x-www-form-urlencoded");
    if (web_token == NULL)
        signature_add(&(struct signed_parts){"POST", endpoint.authority.text, path.text, "", body,
                                             region, "sts", time(NULL)},
                      &search->found->keys, &headers);
    const char *bundle = profiles_setting(profiles, "AWS_CA_BUNDLE", "ca_bundle");
    struct path bundle_path = profiles_path(bundle == NULL ? "" : bundle);
    struct http_response response =
        ask(search, &(struct http_request){"POST", url.text, &headers, body,
                                           .ca_bundle = bundle == NULL ? NULL : bundle_path.text});
    bool ok = take_role(search, action, role, web_token, &response);
    http_response_clear(&response);
    strings_clear(&headers);
    free(form);
    return ok;
}

static bool from_web_identity(const struct search *search, const char *profile, const char *role,
                              const char *token_file)
{
    if (role == NULL)
        return FAIL(search->error, "AWS_WEB_IDENTITY_TOKEN_FILE needs a role; set AWS_ROLE_ARN");
    char *token = read_token(token_file, search->error);
    bool ok = token != NULL && assume_role(search, profile, role, token);
    free(token);
    return ok;
}

/* The machine's own services */

/* The authorization token must not cross a network in the clear. */
static bool is_container_host(const char *host)
{
    struct in_addr address;
    const char *known[] = {"localhost", "[::1]", CONTAINER_HOST, "169.254.170.23",
                           "[fd00:ec2::23]"};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(host, known[i]) == 0)
            return true;
    return inet_pton(AF_INET, host, &address) == 1 && ntohl(address.s_addr) >> 24 == 127;
}

static struct path container_url(void)
{
    const char *relative = aws_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const char *full = aws_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
    return relative != NULL ? path_format("http://" CONTAINER_HOST "%s", relative)
                            : path_format("%s", full == NULL ? "" : full);
}

static bool from_container(const struct search *search)
{
    struct path url = container_url();
    struct url_parts parts;
    if (!http_split_url(url.text, &parts) || !(parts.is_tls || is_container_host(parts.host.text)))
        return FAIL(search->error, "AWS_CONTAINER_CREDENTIALS_FULL_URI must be an https URL, or "
                                   "name this machine or the container's agent; change it");
    const char *file = aws_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    char *token = file != NULL ? read_token(file, search->error)
                               : clean_copy(aws_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
    if (file != NULL && token == NULL)
        return false;
    struct strings headers = {0};
    if (token != NULL)
        strings_add(&headers, "Authorization: %s", token);
    struct http_response response =
        ask(search, &(struct http_request){"GET", url.text, &headers, .is_near = !parts.is_tls});
    bool ok = http_is_success(&response)
                  ? take_json(search, "the container's agent", response.text)
                  : FAIL(search->error,
                         "the container's agent gives no credentials: %s; check the task's role",
                         describe(&response).text);
    http_response_clear(&response);
    strings_clear(&headers);
    free(token);
    return ok;
}

/* Returns the answer's text or NULL. */
static char *ask_instance(const struct search *search, const char *method, const char *path,
                          const char *header)
{
    const char *given = profiles_setting(search->profiles, "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                                         "ec2_metadata_service_endpoint");
    struct url_parts base;
    if (!http_split_url(given != NULL ? given : INSTANCE_URL, &base))
        return NULL;
    struct path url = path_format("http%s://%s%s/latest/%s", base.is_tls ? "s" : "",
                                  base.authority.text, base.path.text, path);
    struct strings headers = {0};
    strings_add(&headers, "%s", header);
    struct http_response response =
        ask(search, &(struct http_request){method, url.text, &headers, .is_near = true});
    char *text = http_is_success(&response) ? xformat("%s", response.text) : NULL;
    http_response_clear(&response);
    strings_clear(&headers);
    return text;
}

static bool from_instance(const struct search *search)
{
    const char *disabled = aws_variable("AWS_EC2_METADATA_DISABLED");
    bool is_allowed = disabled == NULL || strcasecmp(disabled, "true") != 0;
    char *answer = is_allowed ? ask_instance(search, "PUT", "api/token",
                                             "x-aws-ec2-metadata-token-ttl-seconds: 60")
                              : NULL;
    /* A container may be too many hops away for a token, and may do without. libcurl leaves out a
     * header that has no value. */
    char *token = clean_copy(answer);
    char *header = xformat("x-aws-ec2-metadata-token:%s%s", token ? " " : "", token ? token : "");
    struct path path = path_format("meta-data/iam/security-credentials/");
    char *roles = is_allowed ? ask_instance(search, "GET", path.text, header) : NULL;
    if (roles != NULL)
        path = path_format("%s%.*s", path.text, (int)strcspn(roles, "\r\n"), roles);
    char *keys = roles == NULL ? NULL : ask_instance(search, "GET", path.text, header);
    bool ok = keys != NULL
                  ? take_json(search, "the instance's role", keys)
                  : FAIL(search->error,
                         "there are no AWS credentials here; set AWS_ACCESS_KEY_ID and "
                         "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role");
    free(answer);
    free(token);
    free(header);
    free(roles);
    free(keys);
    return ok;
}

/* Profiles */

static bool has(const struct search *search, const char *profile, const char *key)
{
    return profiles_get(search->profiles, profile, key) != NULL;
}

static bool uses_sso(const struct search *search, const char *profile)
{
    return has(search, profile, "sso_session") || has(search, profile, "sso_start_url");
}

static bool from_keys_or_process(const struct search *search, const char *profile)
{
    const struct profiles *profiles = search->profiles;
    const char *command = profiles_get(profiles, profile, "credential_process");
    struct strbuf source;
    strbuf_set(&source, "the profile '%s'", profile);
    if (command == NULL && !has(search, profile, "aws_access_key_id") && uses_sso(search, profile))
        return FAIL(search->error,
                    "%s signs in through SSO, which Paceline does not do itself; use another with "
                    "`credential_process = aws configure export-credentials --profile %s`",
                    source.text, profile);
    if (command == NULL || has(search, profile, "aws_access_key_id"))
        return take(search, source.text, profiles_get(profiles, profile, "aws_access_key_id"),
                    profiles_get(profiles, profile, "aws_secret_access_key"),
                    profiles_get(profiles, profile, "aws_session_token"), NULL);
    strbuf_set(&source, "the credential_process of %s", source.text);
    char *output = credential_process_run(command, search->http, search->error);
    bool ok = output != NULL ? take_json(search, source.text, output)
                             : FAIL(search->error, "%s has failed: %s; run it by hand to see why",
                                    source.text, search->error->text);
    free(output);
    return ok;
}

static bool from_named_source(const struct search *search, const char *profile)
{
    const char *name = profiles_get(search->profiles, profile, "credential_source");
    if (name != NULL && strcmp(name, "Environment") == 0)
        return from_environment(search);
    if (name != NULL && strcmp(name, "EcsContainer") == 0)
        return from_container(search);
    if (name != NULL && strcmp(name, "Ec2InstanceMetadata") == 0)
        return from_instance(search);
    return FAIL(search->error,
                "the profile '%s' has a role but no way to it; give it a source_profile, or a "
                "credential_source of Environment, EcsContainer or Ec2InstanceMetadata",
                profile);
}

static bool from_profile(const struct search *search, const char *profile, unsigned depth)
{
    const char *role = profiles_get(search->profiles, profile, "role_arn");
    const char *source = profiles_get(search->profiles, profile, "source_profile");
    const char *token_file = profiles_get(search->profiles, profile, "web_identity_token_file");
    if (role == NULL || (depth > 0 && has(search, profile, "aws_access_key_id")))
        return from_keys_or_process(search, profile);
    if (token_file != NULL)
        return from_web_identity(search, profile, role, token_file);
    if (has(search, profile, "mfa_serial"))
        return FAIL(search->error,
                    "the profile '%s' asks for an MFA code, which nobody is there to type; use one "
                    "without, or a credential_process",
                    profile);
    if (depth == MOST_ROLES)
        return FAIL(search->error, "the source_profile of '%s' leads in a circle; mend it",
                    profile);
    return (source != NULL ? from_profile(search, source, depth + 1)
                           : from_named_source(search, profile)) &&
           assume_role(search, profile, role, NULL);
}

static bool search_all(const struct search *search)
{
    const char *profile = search->profiles->chosen;
    const char *token_file = aws_variable("AWS_WEB_IDENTITY_TOKEN_FILE");
    if (aws_variable("AWS_ACCESS_KEY_ID") != NULL)
        return from_environment(search);
    if (token_file != NULL && !has(search, profile, "role_arn"))
        return from_web_identity(search, NULL, aws_variable("AWS_ROLE_ARN"), token_file);
    if (has(search, profile, "role_arn") || has(search, profile, "aws_access_key_id") ||
        has(search, profile, "credential_process") || uses_sso(search, profile))
        return from_profile(search, profile, 0);
    return container_url().text[0] != '\0' ? from_container(search) : from_instance(search);
}

bool credentials_find(const struct profiles *profiles, struct http *http,
                      struct credentials *credentials, struct error *error)
{
    bool ok = search_all(&(struct search){profiles, http, credentials, error});
    if (!ok)
        credentials_clear(credentials);
    return ok;
}
