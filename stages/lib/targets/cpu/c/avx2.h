// The vector operations that are particular to AVX2. vector.h says what each one does.
#include <immintrin.h>

enum { LANES = 8, QUADS = 2, FEW_COLUMNS = 8, TOKEN_TILE = 4, STRIP_VECTORS = 2 };
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));

#define VECTOR_REGISTER "x"
// Every processor with these two also has F16C.
#define PROCESSOR_HAS_INSTRUCTIONS (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))

#include "x86.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats at_most(Floats x, Floats bound) { return _mm256_min_ps(bound, x); }
INLINE Floats at_least(Floats x, Floats bound) { return _mm256_max_ps(bound, x); }
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

// Each step of a reduction combines every lane with another.
INLINE Floats swap_halves(Floats x) { return _mm256_permute2f128_ps(x, x, 1); }
INLINE Floats swap_pairs(Floats x) { return _mm256_permute_ps(x, 0x4E); }
INLINE Floats swap_neighbours(Floats x) { return _mm256_permute_ps(x, 0xB1); }

INLINE float sum_of(Floats x) {
    x += swap_halves(x);
    x += swap_pairs(x);
    return (x + swap_neighbours(x))[0];
}

INLINE float maximum_of(Floats x) {
    x = at_least(x, swap_halves(x));
    x = at_least(x, swap_pairs(x));
    return at_least(x, swap_neighbours(x))[0];
}

INLINE __m256i first_lanes(int64_t count) {
    return (__m256i)((Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count);
}

INLINE Floats load_some(const float *from, int64_t count) {
    return count >= LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (count >= LANES) _mm256_storeu_ps(to, x);
    else _mm256_maskstore_ps(to, first_lanes(count), x);
}

INLINE Floats load_halves(const uint16_t *from, int64_t count) {
    return count > 0 ? (Floats)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)) : (Floats){0};
}

INLINE void store_halves(uint16_t *to, Floats x, int64_t count) {
    if (count > 0) _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats widen_low_halves(Ints x) {
    __m256i low = (__m256i)(x & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE Ints load_bytes(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE void store_bytes(int8_t *to, Ints x) {
    __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(words, words));
}

INLINE Floats every_other(const Floats x[2], const bool odd) {
    __m256 pairs = odd ? _mm256_shuffle_ps(x[0], x[1], 0xDD) : _mm256_shuffle_ps(x[0], x[1], 0x88);
    return (Floats)_mm256_permute4x64_pd((__m256d)pairs, 0xD8);
}

INLINE Ints join_quads(const Quad quads[QUADS]) { return (Ints)_mm256_set_m128i(quads[1], quads[0]); }

INLINE Ints sum_quads(const Ints rows[4]) {
    __m256i pairs[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        __m256i a = (__m256i)rows[2 * i], b = (__m256i)rows[2 * i + 1];
        pairs[i] = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    return (Ints)_mm256_unpacklo_epi64(pairs[0], pairs[1]) + (Ints)_mm256_unpackhi_epi64(pairs[0], pairs[1]);
}

INLINE void transpose_quads(Ints rows[QUADS]) {
    __m256i a = (__m256i)rows[0], b = (__m256i)rows[1];
    rows[0] = (Ints)_mm256_permute2x128_si256(a, b, 0x20);
    rows[1] = (Ints)_mm256_permute2x128_si256(a, b, 0x31);
}

INLINE void transpose_within_quads(Ints rows[4]) {
    __m256i pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i += 2) {
        pairs[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    }
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        rows[2 * i] = (Ints)_mm256_unpacklo_epi64(pairs[i], pairs[i + 2]);
        rows[2 * i + 1] = (Ints)_mm256_unpackhi_epi64(pairs[i], pairs[i + 2]);
    }
}

// AVX2 multiplies bytes into 16-bit sums. Those hold a whole group's products with 4-bit weights. With 8-bit
// weights they hold one step's, once each weight is centred and its sign is moved to the activation.

INLINE Ints widen_pairs(__m256i sums) { return (Ints)_mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }

INLINE Ints dot_begin(int32_t start, int bits) { return (Ints){0}; }

INLINE Ints dot_step(Ints sum, Ints weights, Ints activations, int bits) {
    __m256i w = (__m256i)weights, x = (__m256i)activations;
    if (bits == 4) {
        sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(w, x));
    } else {
        w ^= _mm256_set1_epi8(-128);
        sum += widen_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
    }
    __asm__("" : "+x"(sum));  // Otherwise the compiler puts off the additions, and runs out of registers.
    return sum;
}

INLINE Ints dot_word(Ints sum, Ints weights, const int32_t *words, int word, bool is_reused, int bits) {
    return dot_step(sum, weights, words[word] + (Ints){0}, bits);
}

INLINE Ints dot_join(Ints a, Ints b, int bits) {
    return bits == 4 ? (Ints)_mm256_add_epi16((__m256i)a, (__m256i)b) : a + b;
}

INLINE Ints dot_end(Ints sum, int32_t start, int bits) {
    return bits == 4 ? widen_pairs((__m256i)sum) + start : sum;
}

// Four of the 16-bit sums still fit in one. So they are widened last, which spares the one multiplier that
// older processors have.
INLINE Ints sum_nibble_dots(const Ints rows[4]) {
    __m256i pairs[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        __m256i a = (__m256i)rows[2 * i], b = (__m256i)rows[2 * i + 1];
        pairs[i] = _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    return widen_pairs(_mm256_add_epi16(_mm256_unpacklo_epi64(pairs[0], pairs[1]),
                                        _mm256_unpackhi_epi64(pairs[0], pairs[1])));
}
