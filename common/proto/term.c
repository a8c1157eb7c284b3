#include "common/proto/term.h"

enum write_verdict term_judge_write(const struct term *before, const struct term *sent,
                                    const struct term *found)
{
    if (terms_equal(found, sent))
        return WRITE_DONE;
    return terms_equal(found, before) ? WRITE_AGAIN : WRITE_LOST;
}
