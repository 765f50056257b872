// What both kinds of attention share. They work on copies in fp32, whose rows are padded to whole vectors.
#pragma once

#include <stdlib.h>

#include "vectors.h"

// The score of a node that is not seen. It is finite, so that a row of padding, which sees nothing, gives no NaN.
static const float HIDDEN = -1e30f;

INLINE long padded(long count, long multiple) { return count_of(count, multiple) * multiple; }

// NULL if there is no memory left.
INLINE float *allocate(long count) { return aligned_alloc(64, padded(count * sizeof(float), 64)); }

INLINE void widen(float *to, const Number *from, long width, float scale) {
    for (long at = 0; at < width; at += LANES) *(Floats *)(to + at) = load(from, at, width) * scale;
}

INLINE void narrow(Number *to, const float *from, long width, float scale) {
    for (long at = 0; at < width; at += LANES) store(to, at, width, *(const Floats *)(from + at) * scale);
}
