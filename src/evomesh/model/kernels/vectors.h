// What all kernels share. They are built once for tensors in fp32 and once, with -DBF16, for tensors in bf16.
// Either way they compute in fp32, and their results do not depend on the number of threads.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512F__
#define LANES 16
#define AVX(name) _mm512_##name
#else
#define LANES 8
#define AVX(name) _mm256_##name
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

#ifdef BF16
typedef uint16_t Number;
#else
typedef float Number;
#endif

// As library.py describes a tensor. Strides count elements, and axes that the tensor lacks are 0.
typedef struct {
    void *data;
    long size[3];
    long stride[3];
} Tensor;

INLINE Number *row_of(const Tensor *tensor, long row) { return (Number *)tensor->data + row * tensor->stride[0]; }

INLINE Number *head_row_of(const Tensor *tensor, long head, long row) {
    return row_of(tensor, head) + row * tensor->stride[1];
}

INLINE long smaller(long a, long b) { return a < b ? a : b; }

INLINE long count_of(long items, long group) { return (items + group - 1) / group; }

INLINE Floats all(float value) { return AVX(set1_ps)(value); }

INLINE Floats where(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}

INLINE float sum_of(Floats values) {
#if LANES == 16
    return _mm512_reduce_add_ps(values);
#else
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
#endif
}

INLINE float largest_of(Floats values) {
    float largest = values[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

INLINE Floats load_whole(const Number *from) {
#ifndef BF16
    return *(const Floats *)from;
#elif LANES == 16
    return (Floats)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#else
    return (Floats)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
#endif
}

INLINE void store_whole(Number *to, Floats values) {
#ifndef BF16
    *(Floats *)to = values;
#elif defined(__AVX512BF16__)
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(values));
#else
    Bits bits = (Bits)where(values == values, values, all(NAN));  // rounding could turn another NaN into a number
    bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;              // to the nearest, and a tie to the even one
    for (int lane = 0; lane < LANES; lane++) to[lane] = bits[lane];
#endif
}

static __attribute__((noinline, cold, unused)) Floats load_part(const Number *from, long count) {
    Number part[LANES] = {0};
    memcpy(part, from, count * sizeof(Number));
    return load_whole(part);
}

static __attribute__((noinline, cold, unused)) void store_part(Number *to, Floats values, long count) {
    Number part[LANES];
    store_whole(part, values);
    memcpy(to, part, count * sizeof(Number));
}

// The vector at `at` in a row of `width` numbers, with zeros beyond the row's end.
INLINE Floats load(const Number *row, long at, long width) {
    return at + LANES <= width ? load_whole(row + at) : load_part(row + at, width - at);
}

INLINE void store(Number *row, long at, long width, Floats values) {
    if (at + LANES <= width) {
        store_whole(row + at, values);
    } else {
        store_part(row + at, values, width - at);
    }
}

// e to the power of x, within 3e-7. Results below 1e-26 are 0, because subnormal numbers are slow. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Floats bounded = AVX(max_ps)(all(-60), AVX(min_ps)(all(88), x));
    Ints twos = (Ints)AVX(cvtps_epi32)(bounded * (float)M_LOG2E);
    Floats rest = bounded - __builtin_convertvector(twos, Floats) * (float)M_LN2;
    Floats series = all(1.0f / 720);
    const float coefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    UNROLLED for (int term = 0; term < 6; term++) series = series * rest + coefficients[term];
    return where(x < -60, all(0), series * (Floats)((Bits)(twos + 127) << 23));
}
