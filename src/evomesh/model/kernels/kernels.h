// The kernels that others are built from. Each is described where it is defined.
#pragma once

#include "vectors.h"

// With AMX, oneDNN has a faster instruction for products than ours.
#if defined(BF16) && defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define MULTIPLIES
#endif

void multiply(const Tensor *output_RC, const Tensor *left_RI, const Tensor *right_IC, const Tensor *bias_C,
              const Tensor *low_RK, const Tensor *up_KC, long in_fp32);
void normalize(const Tensor *output_RD, const Tensor *input_RD, const Tensor *weight_D, float epsilon);
void rotate(const Tensor *output_RHD, const Tensor *input_RHD, const Tensor *cos_RD, const Tensor *sin_RD,
            long backward);
void swiglu(const Tensor *output_RD, const Tensor *joint_RJ);
