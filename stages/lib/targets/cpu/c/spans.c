#include "spans.h"

static const int64_t LAST_POSITION = 1ll << 31;

Spans spans_of(Call *call, const Tensor *spans, const Tensor *x) {
    const char *misfit = "The spans do not fit the run's tokens.";
    require(call, x->rank == 3 && x->width > 0 && spans->width == sizeof(Span) / sizeof(int64_t), misfit);
    Spans self = {spans->data, spans->count / spans->width, x->count / x->width};
    for (int64_t index = 0, end = 0; index < self.count; index++) {
        const Span *span = &self.each[index];
        require(call, span->first >= end && span->count >= 0 && span->count <= self.tokens - span->first,
                misfit);
        require(call, span->position >= 0 && span->position < LAST_POSITION,
                "A token's position lies outside the context.");
        end = span->first + span->count;
    }
    return self;
}

void clear_padding(const Spans *spans, float *result, int64_t width) {
    for (int64_t index = 0, token = 0; index <= spans->count; index++) {
        int64_t end = index < spans->count ? spans->each[index].first : spans->tokens;
        memset(result + token * width, 0, (end - token) * width * sizeof *result);
        if (index < spans->count) token = end + spans->each[index].count;
    }
}

Region region_of(Call *call, const Tensor pool_and_offset[2], int64_t count) {
    const Tensor *pool = &pool_and_offset[0], *given = &pool_and_offset[1];
    if (!pool->count) return (Region){0};
    require(call, pool->rank && (pool->type == FLOAT32 || pool->type == FLOAT16), "A pool must hold floats.");
    int64_t width = pool->count / pool->shape[0], bytes = pool->type == FLOAT16 ? 2 : 4;
    int64_t offset = given->count ? *(const int64_t *)given->data : 0;
    require(call, offset >= 0 && count <= width - offset, "A layer's state does not fit its pool.");
    return (Region){(uint8_t *)pool->data + offset * bytes, pool->shape[0], width * bytes};
}

void check_states(Call *call, const Spans *spans, const Region *states, const Region *pending) {
    for (const Span *span = spans->each; span < spans->each + spans->count; span++) {
        bool uses_pending = span->replayed || span->tentative;
        require(call,
                span->state >= 0 && span->state < states->entries &&
                    (!uses_pending || span->state < pending->entries),
                "A span's state lies outside its pool.");
        require(call,
                span->replayed >= 0 && span->replayed <= smaller_of(span->position, MOST_TENTATIVE) &&
                    span->tentative >= 0 && span->tentative <= smaller_of(span->count, MOST_TENTATIVE),
                "A span has too many tentative tokens.");
    }
}
