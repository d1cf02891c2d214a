// Causal attention with grouped queries. It rotates a run's queries and keys, and adds its keys and values to
// their sequences' pages. A page is [key heads, positions, width]. Without a table of pages, each sequence
// has one page as long as its context. A token may also see some later tokens of its span, as in an image.
#include "softmax.h"

// A share either has all the blocks of keys that its queries see, or collects parts that have one each.
typedef enum { WHOLE, COLLECTOR, PART } Role;

// The queries of one span and key head that are worked on together, and the blocks of keys that they take.
typedef struct {
    const Span *span;
    int64_t head, first, count, first_block, end_block;
    Role role;
    int64_t place;          // The index of its first Gathered.
    int64_t number, parts;  // Which of its collector's parts it is, and how many there are.
    int64_t cost;           // The nanoseconds that all of its queries' blocks take.
} Share;

typedef struct {
    const Attributes *attributes;
    const Tensor *query, *key, *value, *cos, *sin, *table;
    const float *sinks;
    Spans spans;
    Region keys, values;
    int64_t page_tokens, width, group;
    bool is_half;
    float *queries;  // Rotated and scaled, as [key heads, tokens, group, width].
    Share *shares;
    void *gathered;
    float *result;
    const int64_t *lookahead;  // How many later tokens each of the run's tokens sees. It may be NULL.
} Attention;

static Cache cache_of(const Attention *self, const Span *span, int64_t head) {
    const int64_t *table = self->table->data, row_bytes = self->width * (self->is_half ? 2 : 4);
    int64_t head_bytes = self->page_tokens * row_bytes;
    return (Cache){
        self->keys.first + head * head_bytes,
        self->values.first + head * head_bytes,
        table ? table + (span - self->spans.each) * self->table->width : &span->state,
        self->page_tokens,
        self->keys.stride,
        head_bytes,
        row_bytes,
        self->is_half,
    };
}

static float *query_at(const Attention *self, int64_t head, int64_t token) {
    return self->queries + (head * self->spans.tokens + token) * self->group * self->width;
}

static void rotate(const Attention *self, int64_t token, const float *x, float scale, float *to) {
    int64_t half = self->attributes->turned / 2;
    for (int64_t i = 0; i < half; i += LANES) {
        Floats cos = load_some(row_of(self->cos, token) + i, half - i),
               sin = load_some(row_of(self->sin, token) + i, half - i);
        Floats a = load_some(x + i, half - i), b = load_some(x + half + i, half - i);
        store_some(to + i, (a * cos - b * sin) * scale, half - i);
        store_some(to + half + i, (b * cos + a * sin) * scale, half - i);
    }
    for (int64_t i = 2 * half; i < self->width; i += LANES)
        store_some(to + i, load_some(x + i, self->width - i) * scale, self->width - i);
}

static void put_in_cache(const Attention *self, const float *x, uint8_t *to) {
    if (!self->is_half) memcpy(to, x, 4 * self->width);
    else
        for (int64_t i = 0; i < self->width; i += LANES)
            store_halves((uint16_t *)to + i, load_some(x + i, self->width - i), self->width - i);
}

static void take_token(const Attention *self, const Span *span, int64_t token) {
    const Attributes *attributes = self->attributes;
    int64_t width = self->width, group = self->group;
    for (int64_t head = 0; head < attributes->kv_heads; head++) {
        Cache cache = cache_of(self, span, head);
        int64_t offset = offset_in(&cache, span->position + token - span->first);
        float *queries = query_at(self, head, token);
        // The key borrows the place of the queries on its way to the cache.
        rotate(self, token, row_of(self->key, token) + attributes->key_offset + head * width, 1, queries);
        put_in_cache(self, queries, cache.keys + offset);
        put_in_cache(self, row_of(self->value, token) + attributes->value_offset + head * width,
                     cache.values + offset);
        const float *given = row_of(self->query, token) + attributes->query_offset + head * group * width;
        for (int64_t q = 0; q < group; q++)
            rotate(self, token, given + q * width, attributes->scale, queries + q * width);
    }
}

// Another core may have written a token's row.
INLINE void ask_for_row(const Tensor *tensor, int64_t token, int64_t offset, int64_t width) {
    prefetch((const uint8_t *)(row_of(tensor, token) + offset), divide_up(4 * width, CACHE_LINE));
}

static void take_tokens(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    for (const Span *span = self->spans.each; span < self->spans.each + self->spans.count; span++)
        for (int64_t token = larger_of(first, span->first);
             token < smaller_of(end, span->first + span->count); token++) {
            const Attributes *attributes = self->attributes;
            if (token + 1 < end) {
                ask_for_row(self->query, token + 1, attributes->query_offset,
                            attributes->heads * self->width);
                ask_for_row(self->key, token + 1, attributes->key_offset, attributes->kv_heads * self->width);
                ask_for_row(self->value, token + 1, attributes->value_offset,
                            attributes->kv_heads * self->width);
            }
            take_token(self, span, token);
        }
}

static Gathered *gathered_by(const Attention *self, const Share *share, int64_t q) {
    return gathered_at(self->gathered, share->place + q, self->width);
}

static void write_query(const Attention *self, const Share *share, int64_t q) {
    int64_t width = self->width, group = self->group;
    const Gathered *gathered = gathered_by(self, share, q);
    int64_t token = share->span->first + (share->first + q) / group,
            head = share->head * group + (share->first + q) % group;
    float *to = self->result + (token * self->attributes->heads + head) * width;
    for (int64_t i = 0; i < width; i += LANES)
        store_some(to + i, load(gathered->sums + i) / gathered->total, width - i);
}

static const int64_t *lookahead_of(const Attention *self, const Share *share) {
    return self->lookahead ? self->lookahead + share->span->first + share->first / self->group : NULL;
}

// Follows the order of `list_shares`.
static NextKeys next_keys(const Attention *self, const Share *share, int64_t block) {
    if (block + 1 < share->end_block) return (NextKeys){block + 1, 0};
    if (share->head + 1 < self->attributes->kv_heads) return (NextKeys){share->first_block, 1};
    return (NextKeys){block + 1, -share->head};
}

static void gather_shares(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    int64_t width = self->width, group = self->group;
    for (const Share *share = self->shares + first; share < self->shares + end; share++) {
        Queries queries = {
            self->attributes,
            cache_of(self, share->span, share->head),
            width,
            group,
            query_at(self, share->head, share->span->first) + share->first * width,
            share->span->position * group + share->first,
            share->count,
            lookahead_of(self, share),
        };
        const float *sinks = self->sinks && share->role != PART ? self->sinks + share->head * group : NULL;
        for (int64_t q = 0; q < share->count; q++)
            begin_gathering(gathered_by(self, share, q), width,
                            sinks ? sinks + (share->first + q) % group : NULL);
        for (int64_t block = share->first_block; block < share->end_block; block++)
            gather_block(&queries, block, next_keys(self, share, block), gathered_by(self, share, 0));
        for (int64_t q = 0; share->role == WHOLE && q < share->count; q++) write_query(self, share, q);
    }
}

// The parts share out their collector's queries, and merge each query's blocks in order.
static void collect_parts(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    int64_t heads = self->attributes->kv_heads;
    for (const Share *share = self->shares + first; share < self->shares + end; share++) {
        if (share->role != PART) continue;
        const Share *collector = share - (share->number + 1) * heads;
        for (int64_t q = share->number; q < share->count; q += share->parts) {
            for (int64_t part = 1; part <= share->parts; part++)
                merge(gathered_by(self, collector, q), gathered_by(self, collector + part * heads, q),
                      self->width);
            write_query(self, collector, q);
        }
    }
}

// The numbers of shares and of the results that they gather, and an estimate of their work.
typedef struct {
    int64_t shares, gathered, cost, merges;
} Totals;

// Returns a head's queries from `first` on, with all the blocks that they see.
static Share whole_share(const Attention *self, const Span *span, int64_t head, int64_t first) {
    int64_t count = smaller_of(span->count * self->group - first, QUERY_BLOCK),
            last = (first + count - 1) / self->group;
    int64_t lowest = horizon(self->attributes, span->position + first / self->group),
            highest = span->position + last + (self->lookahead ? self->lookahead[span->first + last] : 0);
    return (Share){span,
                   head,
                   first,
                   count,
                   lowest / KEY_BLOCK,
                   highest / KEY_BLOCK + 1,
                   WHOLE,
                   .cost = (highest + 1 - lowest) * self->width * (count + 16) / 40};
}

static void add_share(Share *shares, Totals *totals, Share share) {
    share.place = totals->gathered;
    if (shares) shares[totals->shares] = share;
    totals->shares++, totals->gathered += share.count;
    if (share.role == PART) totals->merges += share.count;
    else totals->cost += share.cost;
}

// A decoded token and its guesses are too few to keep the threads busy, so those share the blocks. The heads
// take turns at each block, since that is their order in memory.
static void add_by_block(Share *shares, Totals *totals, Share share, int64_t heads) {
    if (share.end_block - share.first_block > 1) {
        share.role = COLLECTOR, share.parts = share.end_block - share.first_block;
        share.end_block = share.first_block;
    }
    for (share.head = 0; share.head < heads; share.head++) add_share(shares, totals, share);
    for (share.role = PART; share.number < share.parts; share.number++) {
        share.first_block = share.end_block++;
        for (share.head = 0; share.head < heads; share.head++) add_share(shares, totals, share);
    }
}

// Counts the shares, and lists them if `shares` is not NULL.
static Totals list_shares(const Attention *self, Share *shares) {
    Totals totals = {0};
    for (const Span *span = self->spans.each; span < self->spans.each + self->spans.count; span++) {
        int64_t heads = self->attributes->kv_heads, queries = span->count * self->group;
        if (span->count <= 1 + MOST_TENTATIVE) {
            for (int64_t first = 0; first < queries; first += QUERY_BLOCK)
                add_by_block(shares, &totals, whole_share(self, span, 0, first), heads);
            continue;
        }
        for (int64_t head = 0; head < heads; head++)
            for (int64_t first = 0; first < queries; first += QUERY_BLOCK)
                add_share(shares, &totals, whole_share(self, span, head, first));
    }
    return totals;
}

static void attend(Call *call, Attention *self) {
    Totals totals = list_shares(self, NULL);
    list_shares(self, self->shares = scratch(call, totals.shares * sizeof(Share)));
    self->gathered = scratch(call, totals.gathered * gathered_bytes(self->width));
    in_parallel(&self->attributes->team, gather_shares, self, totals.shares, totals.cost);
    in_parallel(&self->attributes->team, collect_parts, self, totals.shares,
                totals.merges * (20 + self->width / 8));
}

// Checks every page that the run will write or read.
static void check_pages(Call *call, const Attention *self) {
    int64_t length = self->page_tokens, listed = self->table->data ? self->table->width : 1;
    for (const Span *span = self->spans.each; span < self->spans.each + self->spans.count; span++) {
        const int64_t *pages = cache_of(self, span, 0).pages, end = span->position + span->count;
        require(call, end <= listed * length, "A token's position lies outside the context.");
        for (int64_t page = horizon(self->attributes, span->position) / length; page * length < end; page++)
            require(call, pages[page] >= 0 && pages[page] < self->keys.entries,
                    "A page lies outside its pool.");
    }
}

// Checks that no token sees past its span, or further than a later token does.
static void check_lookahead(Call *call, const Attention *self) {
    for (const Span *span = self->spans.each; span < self->spans.each + self->spans.count; span++)
        for (int64_t token = span->first + span->count - 1, most = 0; token >= span->first; token--) {
            require(call, self->lookahead[token] >= 0 && self->lookahead[token] <= most,
                    "A token looks ahead past its span, or past what the next token sees.");
            most = self->lookahead[token] + 1;
        }
}

void attention(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *sinks = &inputs[3], *table = &inputs[7], *keys = &inputs[8], *values = &inputs[10];
    Attention self = {attributes, &inputs[0],  &inputs[1],
                      &inputs[2], &inputs[4],  &inputs[5],
                      table,      sinks->data, spans_of(call, &inputs[6], inputs)};
    const char *misfit = "The attention's inputs do not fit each other.";
    int64_t heads = attributes->heads, kv_heads = attributes->kv_heads, half = attributes->turned / 2,
            width = attributes->key_width, tokens = self.spans.tokens;
    require(call, kv_heads > 0 && heads >= kv_heads && heads % kv_heads == 0 && width > 0 && width % 8 == 0,
            misfit);
    require(call, table->data ? table->count == self.spans.count * table->width : keys->rank == 4, misfit);
    require(call, holds(self.query, tokens, attributes->query_offset, heads * width), misfit);
    require(call, holds(self.key, tokens, attributes->key_offset, kv_heads * width), misfit);
    require(call, holds(self.value, tokens, attributes->value_offset, kv_heads * width), misfit);
    require(call,
            !half || (half > 0 && 2 * half <= width && holds(self.cos, tokens, 0, half) &&
                      holds(self.sin, tokens, 0, half)),
            misfit);
    require(call, !sinks->data || sinks->count == heads, misfit);
    self.page_tokens = table->data ? PAGE_TOKENS : keys->shape[2];
    self.width = width, self.group = heads / kv_heads, self.is_half = keys->type == FLOAT16;
    self.keys = region_of(call, keys, kv_heads * self.page_tokens * width);
    self.values = region_of(call, values, kv_heads * self.page_tokens * width);
    require(call,
            keys->count && values->count == keys->count && values->type == keys->type &&
                self.values.stride == self.keys.stride,
            misfit);
    check_pages(call, &self);
    if ((self.lookahead = inputs[12].data)) {
        require(call, inputs[12].count == tokens, misfit);
        check_lookahead(call, &self);
    }
    self.result = output_like(call, self.query, heads * width);
    clear_padding(&self.spans, self.result, heads * width);
    self.queries = scratch(call, tokens * heads * width * sizeof(float));
    in_parallel(&attributes->team, take_tokens, &self, tokens, tokens * heads * width / 3);
    attend(call, &self);
}
