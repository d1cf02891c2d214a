// Whole texts that lie end to end in one row of tokens.
#pragma once

#include "call.h"

// Text t has the tokens from starts[t] up to starts[t + 1].
typedef struct {
    const int64_t *starts;
    int64_t count, tokens, longest;
} Texts;

// Finds the texts among the tokens of `x`. `places` has a 0 for each token that starts one.
static inline Texts texts_of(Call *call, const Tensor *places, const Tensor *x) {
    const int64_t *place = places->data, tokens = places->count;
    require(call, tokens > 0 && place[0] == 0 && x->width > 0 && x->count == tokens * x->width,
            "The tokens' places do not fit the input.");
    int64_t *starts = scratch(call, (tokens + 1) * sizeof *starts), count = 0, longest = 0;
    starts[0] = 0;
    for (int64_t token = 1; token <= tokens; token++)
        if (token == tokens || place[token] == 0) {
            longest = larger_of(longest, token - starts[count]);
            starts[++count] = token;
        }
    return (Texts){starts, count, tokens, longest};
}
