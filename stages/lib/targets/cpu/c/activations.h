// The activations of a product, in the form in which its inner loops read them.
#pragma once

#include "product.h"

enum { GROUP_SIZE = 32, MOST_TERMS = 3 };

// Consecutive activations of a token, rounded to bytes that share a scale. Blocks of 16 weights use half of
// it.
typedef struct {
    int32_t words[GROUP_SIZE / 4];
    float scale;
    int32_t start;  // See `dot_begin`.
} ByteGroup;

// The same for a matrix of floats, with zeros past the row's end.
typedef struct {
    float values[GROUP_SIZE];
} FloatGroup;

// A token is the sum of `terms` columns. The first is its rounding to bytes, and each further one is the
// rounding of what those before it left over. So three terms give float32's accuracy through the very same
// loops.
typedef struct {
    Product product;
    int64_t group_size, groups, terms;
    int64_t stride;  // The storage is [groups, stride], of which each row's first tokens * terms are used.
    void *storage;
} Activations;

Activations prepare_activations(Call *call, const Product *product);
