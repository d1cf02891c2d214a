// Attention of some queries to one block of a head's cache. Blocks start at multiples of KEY_BLOCK and are
// merged in order, so a query's result does not depend on the queries beside it, or on which thread took
// which block.
#pragma once

#include "call.h"

enum { KEY_BLOCK = 128, QUERY_BLOCK = 48 };

// What a query has gathered so far: the sums of values, and of their weights, relative to the highest score.
typedef struct {
    float highest, total;
    _Alignas(CACHE_LINE) float sums[];
} Gathered;

// Up to QUERY_BLOCK consecutive queries of one key head. Each token has `group` of them, one for each query
// head.
typedef struct {
    const Attributes *attributes;
    const uint8_t *keys, *values;  // The head's caches, as [positions, width].
    int64_t head_bytes;            // The distance to the next head's.
    bool is_half;
    int64_t width, group;
    const float *queries;
    int64_t first, count;  // Query number q is at position q / group.
} Queries;

INLINE int64_t gathered_bytes(int64_t width) {
    return sizeof(Gathered) + divide_up(4 * width, CACHE_LINE) * CACHE_LINE;
}

INLINE Gathered *gathered_at(void *array, int64_t index, int64_t width) {
    return (Gathered *)((uint8_t *)array + index * gathered_bytes(width));
}

// Returns the first position that the token at a position sees.
INLINE int64_t horizon(const Attributes *attributes, int64_t position) {
    return attributes->window > 0 ? larger_of(position + 1 - attributes->window, 0) : 0;
}

// Starts with nothing, or with a sink, which is a score that has no value.
void begin_gathering(Gathered *gathered, int64_t width, const float *sink);

// Adds a block to an array that has a Gathered for each query.
void gather_block(const Queries *queries, int64_t block, void *gathered);

void merge(Gathered *into, const Gathered *more, int64_t width);
