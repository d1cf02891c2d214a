// The gated delta rule, token by token. A head's state is kept as [key, value], so that no sum runs across
// lanes.
#include "call.h"

enum { SPAN = SPAN_VECTORS * LANES };

typedef struct {
    const float *qkv, *log_decay, *strength, *keeps_state, *is_real;
    int64_t length, qkv_width, key_heads, heads, key_width, value_width;
    float *state, *result;
} DeltaRule;

// One token, as one head sees it. The query and the key come with the factors that normalise them.
typedef struct {
    const float *query, *key;
    float query_factor, key_factor, overlap, decay, strength;
} Token;

// Updates up to SPAN columns of a head's state with a token, and reads them with its query.
INLINE void update(const DeltaRule *self, const Token *token, float *state, const float *value, float *result,
                   int64_t count) {
    int64_t keys = self->key_width, stride = self->value_width;
    Floats recalled[SPAN_VECTORS] = {0}, read[SPAN_VECTORS] = {0}, change[SPAN_VECTORS];
    for (int64_t i = 0; i < keys; i++)
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++) {
            Floats old = load_some(state + i * stride + v * LANES, count - v * LANES);
            recalled[v] = fused(old, splat(token->key[i]), recalled[v]);
            read[v] = fused(old, splat(token->query[i]), read[v]);
        }
    UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++) {
        Floats missing = load_some(value + v * LANES, count - v * LANES) -
                         recalled[v] * (token->decay * token->key_factor);
        change[v] = missing * (token->strength * token->key_factor);
        store_some(result + v * LANES,
                   (read[v] * token->decay + change[v] * token->overlap) * token->query_factor,
                   count - v * LANES);
    }
    Floats decay = splat(token->decay);
    for (int64_t i = 0; i < keys; i++) {
        Floats key = splat(token->key[i]);
        UNROLLED_FOR (int v = 0; v < SPAN_VECTORS; v++) {
            float *at = state + i * stride + v * LANES;
            store_some(at, fused(change[v], key, load_some(at, count - v * LANES) * decay),
                       count - v * LANES);
        }
    }
}

static void run_heads(const void *work, int64_t first, int64_t end) {
    const DeltaRule *self = work;
    int64_t keys = self->key_width, values = self->value_width, lines = keys * values * 4 / CACHE_LINE;
    for (int64_t item = first; item < end; item++) {
        int64_t row = item / self->heads, head = item % self->heads,
                key_head = head / (self->heads / self->key_heads);
        float *state = self->state + item * keys * values;
        if (!self->keeps_state[row]) memset(state, 0, keys * values * sizeof *state);
        for (int64_t at = row * self->length; at < (row + 1) * self->length; at++) {
            float *result = self->result + (at * self->heads + head) * values;
            if (!self->is_real[at]) {
                memset(result, 0, values * sizeof *result);
                continue;
            }
            if (at == row * self->length) prefetch((const uint8_t *)state, lines);
            const float *qkv = self->qkv + at * self->qkv_width,
                        *value = qkv + 2 * self->key_heads * keys + head * values;
            Token token = {qkv + key_head * keys, qkv + (self->key_heads + key_head) * keys};
            token.query_factor = 1 / sqrtf((dot_product(token.query, token.query, keys) + 1e-6f) * keys);
            token.key_factor = 1 / sqrtf(dot_product(token.key, token.key, keys) + 1e-6f);
            token.overlap = dot_product(token.query, token.key, keys);
            token.decay = expf(self->log_decay[at * self->heads + head]);
            token.strength = self->strength[at * self->heads + head];
            for (int64_t column = 0; column < values; column += SPAN) {
                if (values - column >= SPAN)
                    update(self, &token, state + column, value + column, result + column, SPAN);
                else update(self, &token, state + column, value + column, result + column, values - column);
            }
        }
    }
}

void delta_rule(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *qkv = &inputs[0], *log_decay = &inputs[1], *strength = &inputs[2], *state = &inputs[3];
    const Tensor *keeps_state = &inputs[4], *is_real = &inputs[5];
    const char *misfit = "The delta rule's inputs do not fit each other.";
    require(call, qkv->rank == 3 && state->rank == 4 && state->count > 0, misfit);
    int64_t rows = qkv->shape[0], length = qkv->shape[1], heads = state->shape[1], values = state->shape[2],
            keys = state->width;
    int64_t key_heads = (qkv->width - heads * values) / (2 * keys);
    require(call,
            key_heads > 0 && heads % key_heads == 0 && state->shape[0] == rows && keeps_state->count == rows,
            misfit);
    require(call,
            is_real->count == rows * length && log_decay->count == rows * length * heads &&
                strength->count == log_decay->count,
            misfit);
    DeltaRule self = {qkv->data,      log_decay->data,
                      strength->data, keeps_state->data,
                      is_real->data,  length,
                      qkv->width,     key_heads,
                      heads,          keys,
                      values};
    self.result = output(call, 0, (int64_t[]){rows, length, heads, values}, 4);
    self.state = updated_state(call, 1, state);
    in_parallel(&attributes->team, run_heads, &self, rows * heads, state->count * (length + 4) / 20);
}
