// The gated delta rule, token by token. A head's state is kept as [key, value], so that no sum runs across
// lanes.
#include "call.h"

enum { VECTORS = 4, SPAN = VECTORS * LANES, SPAN_LINES = 4 * SPAN / CACHE_LINE, WIDEST_KEY = 4096 };

// One key's row of SPAN columns of a head's state. No column depends on another.
typedef Floats Span[VECTORS];

typedef struct {
    const float *qkv, *log_decay, *strength;
    const bool *starts_afresh, *is_real;
    int64_t length, qkv_width, key_heads, heads, key_width, value_width;
    float *state, *result;
} DeltaRule;

// One token, as one head sees it. The query and the key come with the factors that normalise them.
typedef struct {
    const float *query, *key, *value;
    float query_factor, key_factor, overlap, decay, strength;
} Token;

static float *result_at(const DeltaRule *self, int64_t at, int64_t head) {
    return self->result + (at * self->heads + head) * self->value_width;
}

static Token token_at(const DeltaRule *self, int64_t at, int64_t head) {
    int64_t keys = self->key_width, key_head = head / (self->heads / self->key_heads);
    const float *qkv = self->qkv + at * self->qkv_width;
    Token token = {qkv + key_head * keys, qkv + (self->key_heads + key_head) * keys,
                   qkv + 2 * self->key_heads * keys + head * self->value_width};
    token.query_factor = 1 / sqrtf((dot_product(token.query, token.query, keys) + 1e-6f) * keys);
    token.key_factor = 1 / sqrtf(dot_product(token.key, token.key, keys) + 1e-6f);
    token.overlap = dot_product(token.query, token.key, keys);
    token.decay = expf(self->log_decay[at * self->heads + head]);
    token.strength = self->strength[at * self->heads + head];
    return token;
}

// Updates the state's columns from `column` on with a token, and reads them with its query. Each of the two
// passes asks for half as much of the next head's state as it reads.
INLINE void update(const DeltaRule *self, const Token *token, int64_t column, Span *state, float *result,
                   Stream *next_head) {
    int64_t keys = self->key_width;
    Span recalled = {0}, read = {0}, change;
    for (int64_t i = 0; i < keys; i++) {
        ask_for(next_head, SPAN_LINES / 2);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            recalled[v] = fused(state[i][v], splat(token->key[i]), recalled[v]);
            read[v] = fused(state[i][v], splat(token->query[i]), read[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
        int64_t at = column + v * LANES, count = self->value_width - at;
        Floats missing =
            load_some(token->value + at, count) - recalled[v] * (token->decay * token->key_factor);
        change[v] = missing * (token->strength * token->key_factor);
        store_some(result + at, (read[v] * token->decay + change[v] * token->overlap) * token->query_factor,
                   count);
    }
    Floats decay = splat(token->decay);
    for (int64_t i = 0; i < keys; i++) {
        ask_for(next_head, SPAN_LINES / 2);
        Floats key = splat(token->key[i]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) state[i][v] = fused(change[v], key, state[i][v] * decay);
    }
}

// Takes a row's tokens through some columns of a head's state. It works on a copy of those, because where
// they lie they are so far apart that they evict each other from the first-level cache.
static void run_columns(const DeltaRule *self, int64_t row, int64_t head, int64_t column, float *state,
                        Stream *next_head) {
    int64_t keys = self->key_width, values = self->value_width;
    Span copy[keys];
    for (int64_t i = 0; i < keys; i++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            copy[i][v] = load_some(state + i * values + column + v * LANES, values - column - v * LANES);
    for (int64_t at = row * self->length; at < (row + 1) * self->length; at++) {
        if (!self->is_real[at]) continue;
        Token token = token_at(self, at, head);
        update(self, &token, column, copy, result_at(self, at, head), next_head);
    }
    for (int64_t i = 0; i < keys; i++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            store_some(state + i * values + column + v * LANES, copy[i][v], values - column - v * LANES);
}

static void run_heads(const void *work, int64_t first, int64_t end) {
    const DeltaRule *self = work;
    int64_t size = self->key_width * self->value_width;
    for (int64_t item = first; item < end; item++) {
        int64_t row = item / self->heads, head = item % self->heads;
        float *state = self->state + item * size;
        if (self->starts_afresh[row]) memset(state, 0, size * sizeof *state);
        bool is_idle = true;
        for (int64_t at = row * self->length; at < (row + 1) * self->length; at++) {
            if (self->is_real[at]) is_idle = false;
            else memset(result_at(self, at, head), 0, self->value_width * sizeof(float));
        }
        if (is_idle) continue;
        Stream next_head = stream_of(state + size, size * sizeof *state);
        for (int64_t column = 0; column < self->value_width; column += SPAN)
            run_columns(self, row, head, column, state, &next_head);
    }
}

void delta_rule(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *qkv = &inputs[0], *log_decay = &inputs[1], *strength = &inputs[2], *state = &inputs[3];
    const Tensor *starts_afresh = &inputs[4], *is_real = &inputs[5];
    const char *misfit = "The delta rule's inputs do not fit each other.";
    require(call, qkv->rank == 3 && state->rank == 4 && state->count > 0, misfit);
    int64_t rows = qkv->shape[0], length = qkv->shape[1], heads = state->shape[1], values = state->shape[2],
            keys = state->width;
    int64_t key_heads = (qkv->width - heads * values) / (2 * keys);
    require(
        call,
        key_heads > 0 && heads % key_heads == 0 && state->shape[0] == rows && starts_afresh->count == rows,
        misfit);
    require(call,
            is_real->count == rows * length && log_decay->count == rows * length * heads &&
                strength->count == log_decay->count,
            misfit);
    require(call, keys <= WIDEST_KEY,
            "The delta rule's keys are too wide for our kernels. Set hw.kernels=stock.");
    DeltaRule self = {qkv->data,      log_decay->data,
                      strength->data, starts_afresh->data,
                      is_real->data,  length,
                      qkv->width,     key_heads,
                      heads,          keys,
                      values};
    self.result = output(call, 0, (int64_t[]){rows, length, heads, values}, 4);
    self.state = updated_state(call, 1, state);
    in_parallel(&attributes->team, run_heads, &self, rows * heads, state->count * (length + 4) / 20);
}
