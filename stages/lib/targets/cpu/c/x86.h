// What AVX2 and AVX-512 have in common. It is included by their headers, once they have named their types.

typedef __m128i Quad;

#define ON_ANY_PROCESSOR __attribute__((target("no-avx")))
// The weights then leave the state, the keys and the interpreter in the last-level cache. Intel's cores would
// also keep such lines out of the second level, and their first is too small for a panel.
#define GAINS_BY_READING_ONCE __builtin_cpu_is("amd")

INLINE FloatQuad fused_quad(FloatQuad a, FloatQuad b, FloatQuad c) { return _mm_fmadd_ps(a, b, c); }

INLINE void relax(void) { _mm_pause(); }

// It also brings the row's following line nearer.
INLINE void prefetch_with_row(const uint8_t **row, const uint8_t *distant, const bool is_read_once) {
    if (is_read_once) __asm__ volatile("prefetchnta %a1\n\tprefetchnta 64(%0)" : "+r"(*row) : "p"(distant));
    else __asm__ volatile("prefetcht1 %a1\n\tprefetcht0 64(%0)" : "+r"(*row) : "p"(distant));
}

INLINE Ints weights_in(Ints words, int bits, bool odd) {
    return bits == 4 ? (odd ? words >> 4 : words) & 0x0F0F0F0F : words;
}
