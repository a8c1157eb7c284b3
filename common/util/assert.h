/* assert.h: checks of a daemon's own invariants. They stay on in every build.
 *
 * A daemon whose invariant is broken aborts, and is restarted like after any other death. Never
 * assert on what a peer has sent. libpaceline does not link this, since it must not end its host.
 */
#ifndef PACE_COMMON_UTIL_ASSERT_H
#define PACE_COMMON_UTIL_ASSERT_H

__attribute__((noreturn)) void assertion_failed(const char *condition, const char *file, int line);

#define ASSERT(condition) ((condition) ? (void)0 : assertion_failed(#condition, __FILE__, __LINE__))

#endif
