/* key.h: the secret that a job's processes share. Both ends of a connection use it as their CURVE
 * key pair, so its public half is a secret too. */
#ifndef PACE_COMMON_NET_KEY_H
#define PACE_COMMON_NET_KEY_H

#include "common/util/error.h"

enum { KEY_SIZE = 32 };

struct key {
    bool present;
    uint8_t secret[KEY_SIZE], public[KEY_SIZE];
};

/* Never replaces a file. */
bool key_make(const char *path, struct error *error);

/* A NULL path gives a key that is not present. No error quotes the file's contents. */
bool key_load(const char *path, struct key *key, struct error *error);

/* Whether a word that should be a key's path is its text, which no message may quote. */
bool key_is_spelled_out(const char *word);

#endif
