#include "common/s3/signature.h"

#include <gnutls/crypto.h>
#include <stdio.h>
#include <string.h>

#include "common/util/xalloc.h"

#define ALGORITHM "AWS4-HMAC-SHA256"

struct digest {
    uint8_t bytes[32];
};

struct hex_digest {
    char text[2 * sizeof(struct digest) + 1];
};

static struct hex_digest in_hex(struct digest digest)
{
    struct hex_digest hex;
    for (size_t i = 0; i < sizeof digest.bytes; i++)
        snprintf(hex.text + 2 * i, 3, "%02x", digest.bytes[i]);
    return hex;
}

static struct digest hash_of(gnutls_digest_algorithm_t algorithm, struct body body)
{
    struct digest digest = {0};
    gnutls_hash_hd_t hash;
    if (gnutls_hash_init(&hash, algorithm) != 0)
        out_of_memory();
    for (uint64_t at = 0; at < body.size; at += body_piece(body, at).iov_len)
        gnutls_hash(hash, body_piece(body, at).iov_base, body_piece(body, at).iov_len);
    gnutls_hash_deinit(hash, digest.bytes);
    return digest;
}

static struct hex_digest sha256_of(struct body body)
{
    return in_hex(hash_of(GNUTLS_DIG_SHA256, body));
}

static struct strbuf md5_of(struct body body)
{
    struct digest digest = hash_of(GNUTLS_DIG_MD5, body);
    gnutls_datum_t bytes = {digest.bytes, gnutls_hash_get_len(GNUTLS_DIG_MD5)};
    gnutls_datum_t encoded;
    struct strbuf text;
    if (gnutls_base64_encode2(&bytes, &encoded) != 0)
        out_of_memory();
    strbuf_set(&text, "%.*s", (int)encoded.size, encoded.data);
    gnutls_free(encoded.data);
    return text;
}

static struct digest hmac(const void *key, size_t size, const char *text)
{
    struct digest digest;
    if (gnutls_hmac_fast(GNUTLS_MAC_SHA256, key, size, text, strlen(text), digest.bytes) != 0)
        out_of_memory();
    return digest;
}

void signature_add(const struct signed_parts *request, const struct keys *keys,
                   struct strings *headers)
{
    char time[sizeof "20000101T000000Z"];
    char day[sizeof "20000101"];
    struct tm utc;
    gmtime_r(&request->now, &utc);
    strftime(time, sizeof time, "%Y%m%dT%H%M%SZ", &utc);
    strftime(day, sizeof day, "%Y%m%d", &utc);
    /* SeaweedFS, for one, checks the body against an MD5 but not against a SHA-256. */
    bool has_md5 = request->body.size > 0 && strcmp(request->service, "s3") == 0;
    struct strbuf md5 = has_md5 ? md5_of(request->body) : (struct strbuf){""};
    struct hex_digest body =
        has_md5 ? (struct hex_digest){"UNSIGNED-PAYLOAD"} : sha256_of(request->body);
    const char *names[] = {"content-md5", "host", "x-amz-content-sha256", "x-amz-date",
                           "x-amz-security-token"};
    const char *values[] = {md5.text, request->authority, body.text, time, keys->token};
    char *text = xformat("%s\n%s\n%s\n", request->method, request->path, request->query);
    struct strbuf listed = {""};
    for (size_t i = !has_md5; i < COUNT_OF(names) && values[i] != NULL; i++) {
        strings_add(headers, "%s: %s", names[i], values[i]);
        xreplace(&text, "%s%s:%s\n", text, names[i], values[i]);
        strbuf_set(&listed, "%s%s%s", listed.text, listed.text[0] == '\0' ? "" : ";", names[i]);
    }
    xreplace(&text, "%s\n%s\n%s", text, listed.text, body.text);
    struct strbuf scope;
    strbuf_set(&scope, "%s/%s/%s/aws4_request", day, request->region, request->service);
    xreplace(&text, ALGORITHM "\n%s\n%s\n%s", time, scope.text,
             sha256_of((struct body){&(struct iovec){text, strlen(text)}, 0, strlen(text)}).text);
    char *secret = xformat("AWS4%s", keys->secret);
    struct digest digest = hmac(secret, strlen(secret), day);
    const char *steps[] = {request->region, request->service, "aws4_request", text};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        digest = hmac(digest.bytes, sizeof digest.bytes, steps[i]);
    strings_add(headers,
                "Authorization: " ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                keys->id, scope.text, listed.text, in_hex(digest).text);
    free(secret);
    free(text);
}
