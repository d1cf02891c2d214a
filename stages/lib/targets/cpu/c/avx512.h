// The vector operations that are particular to AVX-512 with VNNI. vector.h says what each one does.
#include <immintrin.h>

enum { LANES = 16, QUADS = 4, FEW_COLUMNS = 20, TOKEN_TILE = 6, STRIP_VECTORS = 4 };
typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));

#define VECTOR_REGISTER "v"
#define PROCESSOR_HAS_INSTRUCTIONS                                                 \
    (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") && \
     __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))

#include "x86.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats at_most(Floats x, Floats bound) { return _mm512_min_ps(bound, x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm512_max_ps(bound, x); }
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float maximum_of(Floats x) { return _mm512_reduce_max_ps(x); }

INLINE __mmask16 first_lanes(int64_t count) {
    return count >= LANES ? 0xFFFF : count > 0 ? (1u << count) - 1 : 0;
}
INLINE Floats load_some(const float *from, int64_t count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store_some(float *to, Floats x, int64_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), x);
}

INLINE Floats load_halves(const uint16_t *from, int64_t count) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}

INLINE void store_halves(uint16_t *to, Floats x, int64_t count) {
    _mm256_mask_storeu_epi16(to, first_lanes(count), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats widen_low_halves(Ints x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x)); }

INLINE Ints load_bytes(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

INLINE void store_bytes(int8_t *to, Ints x) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE Floats every_other(const Floats x[2], const bool odd) {
    Ints evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(x[0], (__m512i)(evens + (int)odd), x[1]);
}

INLINE Ints join_quads(const Quad quads[QUADS]) {
    __m256i low = _mm256_set_m128i(quads[1], quads[0]), high = _mm256_set_m128i(quads[3], quads[2]);
    return (Ints)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE Ints sum_quads(const Ints rows[4]) {
    __m512i pairs[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        __m512i a = (__m512i)rows[2 * i], b = (__m512i)rows[2 * i + 1];
        pairs[i] = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    }
    return (Ints)_mm512_unpacklo_epi64(pairs[0], pairs[1]) + (Ints)_mm512_unpackhi_epi64(pairs[0], pairs[1]);
}

INLINE __m512i sum_neighbours(__m512i a, __m512i b) {
    return _mm512_madd_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(1));
}

INLINE Ints sum_nibble_dots(const Ints rows[4]) {
    const __m512i *row = (const __m512i *)rows;
    return (Ints)sum_neighbours(sum_neighbours(row[0], row[1]), sum_neighbours(row[2], row[3]));
}

INLINE void transpose_quads(Ints rows[QUADS]) {
    __m512i pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i += 2) {
        pairs[i] = _mm512_shuffle_i32x4((__m512i)rows[i], (__m512i)rows[i + 1], 0x88);
        pairs[i + 1] = _mm512_shuffle_i32x4((__m512i)rows[i], (__m512i)rows[i + 1], 0xDD);
    }
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        rows[i] = (Ints)_mm512_shuffle_i32x4(pairs[i], pairs[i + 2], 0x88);
        rows[i + 2] = (Ints)_mm512_shuffle_i32x4(pairs[i], pairs[i + 2], 0xDD);
    }
}

INLINE void transpose_within_quads(Ints rows[4]) {
    __m512i pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i += 2) {
        pairs[i] = _mm512_unpacklo_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
        pairs[i + 1] = _mm512_unpackhi_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
    }
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        rows[2 * i] = (Ints)_mm512_unpacklo_epi64(pairs[i], pairs[i + 2]);
        rows[2 * i + 1] = (Ints)_mm512_unpackhi_epi64(pairs[i], pairs[i + 2]);
    }
}

INLINE Ints dot_begin(int32_t start, int bits) { return (Ints)_mm512_set1_epi32(start); }

INLINE Ints dot_step(Ints sum, Ints weights, Ints activations, int bits) {
    // With the intrinsic, GCC copies every sum to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
    return sum;
}

INLINE Ints dot_word(Ints sum, Ints weights, const int32_t *words, int word, bool is_reused, int bits) {
    if (is_reused) return dot_step(sum, weights, words[word] + (Ints){0}, bits);
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(words[word]));
    return sum;
}

INLINE Ints dot_join(Ints a, Ints b, int bits) { return a + b; }

INLINE Ints dot_end(Ints sum, int32_t start, int bits) { return sum; }
