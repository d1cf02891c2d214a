// GELU, exactly and as its tanh approximation.
#pragma once

#include "vector.h"

// Returns max(x, 0) - |x| * tail(|x|) within 2e-7, where tail is the upper tail of the normal distribution.
// The polynomial was fitted to the tail's logarithm between 0 and 6, past which the tail is below 1e-9.
INLINE Floats exact_gelu(Floats x) {
    static const float terms[] = {-5.07598962e-4f, 5.51311457e-3f, -3.68789255e-2f,
                                  -0.318109414f,   -0.797912863f,  -0.693146555f};
    Floats size = at_most((Floats)((Ints)x & INT32_MAX), splat(6)), logarithm = splat(2.01297372e-5f);
    UNROLLED_FOR (int term = 0; term < 6; term++) logarithm = fused(logarithm, size, splat(terms[term]));
    return fused(-size, exponential(logarithm), at_least(x, splat(0)));
}

// Since (1 + tanh(y)) / 2 is sigmoid(2 y), the constants are twice those of the usual formula.
INLINE Floats tanh_gelu(Floats x) {
    return x / (1 + exponential(x * fused(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
}
