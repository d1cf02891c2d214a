// What the operators that keep state share: which tokens belong to which sequence, and where its state lies.
#pragma once

#include "call.h"

enum { PAGE_TOKENS = 32, MOST_TENTATIVE = 8 };

// Consecutive tokens of one sequence. stages/lib/ir/paging.py explains the fields.
typedef struct {
    int64_t first, count, position, state, replayed, tentative;
} Span;

typedef struct {
    const Span *each;
    int64_t count, tokens;  // A token that lies in no span is padding.
} Spans;

// One layer's part of every entry of a pool. The operator updates it in place.
typedef struct {
    uint8_t *first;
    int64_t entries, stride;
} Region;

// Checks that the spans lie in order among the tokens of `x`.
Spans spans_of(Call *call, const Tensor *spans, const Tensor *x);

// Gives zeros to the padding in a result that has `width` floats for each token.
void clear_padding(const Spans *spans, float *result, int64_t width);

// Takes a pool and the offset in its entries, which may be left out, and checks that `count` elements fit.
Region region_of(Call *call, const Tensor pool_and_offset[2], int64_t count);

// Checks the entries that the spans name. `pending` has none in a graph that takes no tentative tokens.
void check_states(Call *call, const Spans *spans, const Region *states, const Region *pending);

INLINE void *entry_of(const Region *region, int64_t index) { return region->first + index * region->stride; }

// Says whether a tensor has a row for each token, with `width` elements from `offset` on.
INLINE bool holds(const Tensor *tensor, int64_t tokens, int64_t offset, int64_t width) {
    return tensor->count == tokens * tensor->width && offset >= 0 && offset <= tensor->width - width;
}

INLINE const float *row_of(const Tensor *tensor, int64_t token) {
    return (const float *)tensor->data + token * tensor->width;
}
