// Attention of some queries to one block of a head's cache. Blocks start at multiples of KEY_BLOCK and are
// merged in order, so a query's result does not depend on the queries beside it, or on which thread took
// which block.
#pragma once

#include "spans.h"

enum { KEY_BLOCK = 128, QUERY_BLOCK = 96 };

// What a query has gathered so far: the sums of values, and of their weights, relative to the highest score.
typedef struct {
    float highest, total;
    _Alignas(CACHE_LINE) float sums[];
} Gathered;

// The keys and values of one sequence and one key head.
typedef struct {
    uint8_t *keys, *values;  // Where they start in page 0.
    const int64_t *pages;
    int64_t page_tokens, page_bytes, head_bytes, row_bytes;
    bool is_half;
} Cache;

INLINE int64_t offset_in(const Cache *cache, uint32_t position) {
    uint32_t length = cache->page_tokens;
    return cache->pages[position / length] * cache->page_bytes + position % length * cache->row_bytes;
}

// Up to QUERY_BLOCK consecutive queries of one key head. Each token has `group` of them, one for each query
// head.
typedef struct {
    const Attributes *attributes;
    Cache cache;
    int64_t width, group;
    const float *queries;
    int64_t first, count;      // Query number q is at position q / group.
    const int64_t *lookahead;  // How many later tokens each token sees, from the first query's on, or NULL.
} Queries;

// Returns the last position that one of the queries sees. They are counted from the first.
INLINE int64_t last_seen(const Queries *queries, int64_t q) {
    int64_t position = (queries->first + q) / queries->group;
    return position +
           (queries->lookahead ? queries->lookahead[position - queries->first / queries->group] : 0);
}

INLINE int64_t gathered_bytes(int64_t width) {
    return sizeof(Gathered) + divide_up(4 * width, CACHE_LINE) * CACHE_LINE;
}

INLINE Gathered *gathered_at(void *array, int64_t index, int64_t width) {
    return (Gathered *)((uint8_t *)array + index * gathered_bytes(width));
}

// Returns the first position that the token at a position sees.
INLINE int64_t horizon(const Attributes *attributes, int64_t position) {
    if (attributes->window > 0 && attributes->chunked) return position - position % attributes->window;
    return attributes->window > 0 ? larger_of(position + 1 - attributes->window, 0) : 0;
}

// Starts with nothing, or with a sink, which is a score that has no value.
void begin_gathering(Gathered *gathered, int64_t width, const float *sink);

// The keys that a thread is likely to take next: a block, of the head that lies so many further on.
typedef struct {
    int64_t block, heads_on;
} NextKeys;

// Adds a block to an array that has a Gathered for each query.
void gather_block(const Queries *queries, int64_t block, NextKeys next, void *gathered);

void merge(Gathered *into, const Gathered *more, int64_t width);
