// LoRA adapters, of which each token of a run may have another. cpu/attaching.py explains how they are
// stored.
#pragma once

#include "product.h"

// Returns a product's addends, or NULL if none of its tokens has an adapter that changes its matrix. The
// inputs are the matrix's number, the tokens' adapters, the table of updates and their factors.
const float *const *adapter_addends(Call *call, const Product *product, const Tensor inputs[4]);
