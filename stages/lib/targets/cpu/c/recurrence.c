// The gated delta rule, token by token. Without strengths it is Mamba-2's linear attention, in which a token
// adds its value to the state as it is. A head's state is [key, value], so that no sum runs across lanes.
#include "spans.h"

enum { VECTORS = 4, STRIP = VECTORS * LANES, STRIP_LINES = 4 * STRIP / CACHE_LINE, WIDEST_KEY = 4096 };

// One key's row of STRIP columns of a head's state. No column depends on another.
typedef Floats Strip[VECTORS];

typedef struct {
    const Attributes *attributes;
    const Tensor *query, *key, *value;
    const float *log_decay, *strength;
    int64_t heads, key_width, value_width;
    Spans spans;
    Region states, pending;
    float *result;
} Recurrence;

// One token, as one head sees it. A tentative one waits as its two gates, then its key, then its value.
typedef struct {
    const float *query, *key, *value;
    float log_decay, strength;
} Token;

static int64_t pending_width(const Recurrence *self) { return 2 + self->key_width + self->value_width; }

static float *pending_at(const Recurrence *self, const Span *span, int64_t head, int64_t number) {
    return (float *)entry_of(&self->pending, span->state) +
           (number * self->heads + head) * pending_width(self);
}

static Token token_at(const Recurrence *self, int64_t at, int64_t head) {
    const Attributes *attributes = self->attributes;
    int64_t key_column = head / (self->heads / attributes->kv_heads) * self->key_width;
    return (Token){
        row_of(self->query, at) + attributes->query_offset + key_column,
        row_of(self->key, at) + attributes->key_offset + key_column,
        row_of(self->value, at) + attributes->value_offset + head * self->value_width,
        self->log_decay[at * self->heads + head],
        self->strength ? self->strength[at * self->heads + head] : 1,
    };
}

// A token's tensors lie far from those of the one before it, so the processor would not fetch them in time.
INLINE void ask_for_token(const Recurrence *self, Token token, int64_t column, float *result) {
    for (int64_t i = 0; i < self->key_width; i += CACHE_LINE / 4)
        __builtin_prefetch(token.query + i), __builtin_prefetch(token.key + i);
    for (int64_t i = column; i < column + STRIP; i += CACHE_LINE / 4)
        __builtin_prefetch(token.value + i), __builtin_prefetch(result + i, true);
}

// Updates the state's columns from `column` on with a token, and reads them with its query if there is a
// result. Each of the two passes asks for half as much of the next head's state as it reads.
INLINE void update(const Recurrence *self, const bool is_delta, Token token, int64_t column, Strip *state,
                   float *result, Stream *next_head) {
    int64_t keys = self->key_width;
    float query_factor =
        is_delta ? 1 / sqrtf((dot_product(token.query, token.query, keys) + 1e-6f) * keys) : 1;
    float key_factor = is_delta ? 1 / sqrtf(dot_product(token.key, token.key, keys) + 1e-6f) : 1;
    float overlap = dot_product(token.query, token.key, keys), decay = expf(token.log_decay);
    Strip recalled = {0}, read = {0}, change;
    Stream ahead = *next_head;
    for (int64_t i = 0; i < keys; i++) {
        ask_for(&ahead, divide_up(STRIP_LINES, 2));
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            if (is_delta) recalled[v] = fused(state[i][v], splat(token.key[i]), recalled[v]);
            read[v] = fused(state[i][v], splat(token.query[i]), read[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
        int64_t at = column + v * LANES, count = self->value_width - at;
        change[v] = load_some(token.value + at, count);
        if (is_delta)
            change[v] = (change[v] - recalled[v] * (decay * key_factor)) * (token.strength * key_factor);
        if (result) store_some(result + at, (read[v] * decay + change[v] * overlap) * query_factor, count);
    }
    for (int64_t i = 0; i < keys; i++) {
        ask_for(&ahead, divide_up(STRIP_LINES, 2));
        Floats key = splat(token.key[i]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) state[i][v] = fused(change[v], key, state[i][v] * decay);
    }
    *next_head = ahead;
}

// Takes a span's tokens through some columns of a head's state. It works on a copy of those, because where
// they lie they are so far apart that they evict each other from the first-level cache.
static void run_columns(const Recurrence *self, const Span *span, int64_t head, int64_t column, float *state,
                        Stream *next_head) {
    int64_t keys = self->key_width, values = self->value_width;
    Strip copy[keys];
    for (int64_t i = 0; i < keys; i++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            copy[i][v] = load_some(state + i * values + column + v * LANES, values - column - v * LANES);
    for (int64_t number = -span->replayed;; number++) {
        for (int64_t i = 0; number == span->count - span->tentative && i < keys; i++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++)
                store_some(state + i * values + column + v * LANES, copy[i][v], values - column - v * LANES);
        if (number == span->count) return;
        Token token;
        float *result = NULL;
        if (number < 0) {
            const float *kept = pending_at(self, span, head, span->replayed + number);
            token = (Token){kept + 2, kept + 2, kept + 2 + keys, kept[0], kept[1]};
        } else {
            token = token_at(self, span->first + number, head);
            result = self->result + ((span->first + number) * self->heads + head) * values;
            if (number + 2 < span->count)
                ask_for_token(self, token_at(self, span->first + number + 2, head), column,
                              result + 2 * self->heads * values);
        }
        if (self->strength) update(self, true, token, column, copy, result, next_head);
        else update(self, false, token, column, copy, result, next_head);
    }
}

static void run_heads(const void *work, int64_t first, int64_t end) {
    const Recurrence *self = work;
    int64_t keys = self->key_width, size = keys * self->value_width;
    for (int64_t item = first; item < end; item++) {
        const Span *span = &self->spans.each[item / self->heads];
        int64_t head = item % self->heads;
        float *state = (float *)entry_of(&self->states, span->state) + head * size;
        if (!span->count) continue;
        if (!span->position) memset(state, 0, size * sizeof *state);
        bool is_last = head + 1 == self->heads && item + 1 < self->spans.count * self->heads;
        Stream next_head =
            stream_of(is_last ? entry_of(&self->states, span[1].state) : state + size, size * sizeof *state);
        for (int64_t column = 0; column < self->value_width; column += STRIP)
            run_columns(self, span, head, column, state, &next_head);
        for (int64_t number = 0; number < span->tentative; number++) {
            Token token = token_at(self, span->first + span->count - span->tentative + number, head);
            float *kept = pending_at(self, span, head, number);
            kept[0] = token.log_decay, kept[1] = token.strength;
            memcpy(kept + 2, token.key, keys * sizeof *kept);
            memcpy(kept + 2 + keys, token.value, self->value_width * sizeof *kept);
        }
    }
}

void recurrence(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *log_decay = &inputs[3], *strength = &inputs[4];
    int64_t heads = attributes->heads, key_heads = attributes->kv_heads, keys = attributes->key_width,
            values = attributes->value_width;
    Recurrence self = {
        attributes,     &inputs[0], &inputs[1], &inputs[2], log_decay->data,
        strength->data, heads,      keys,       values,     spans_of(call, &inputs[5], inputs)};
    int64_t tokens = self.spans.tokens, size = heads * keys * values;
    const char *misfit = "The recurrence's inputs do not fit each other.";
    require(call, key_heads > 0 && heads > 0 && heads % key_heads == 0 && keys > 0 && values > 0, misfit);
    require(call, holds(self.query, tokens, attributes->query_offset, key_heads * keys), misfit);
    require(call, holds(self.key, tokens, attributes->key_offset, key_heads * keys), misfit);
    require(call, holds(self.value, tokens, attributes->value_offset, heads * values), misfit);
    require(call,
            log_decay->count == tokens * heads && (!self.strength || strength->count == log_decay->count),
            misfit);
    require(call, keys <= WIDEST_KEY,
            "The recurrence's keys are too wide for our kernels. Set hw.kernels=stock.");
    self.states = region_of(call, &inputs[6], size);
    self.pending = region_of(call, &inputs[8], MOST_TENTATIVE * heads * pending_width(&self));
    check_states(call, &self.spans, &self.states, &self.pending);
    self.result = self.strength
                      ? output(call, (int64_t[]){inputs->shape[0], inputs->shape[1], heads, values}, 4)
                      : output_like(call, self.query, heads * values);
    clear_padding(&self.spans, self.result, heads * values);
    in_parallel(&attributes->team, run_heads, &self, self.spans.count * heads,
                size * (tokens + 4 * self.spans.count) / 20);
}
