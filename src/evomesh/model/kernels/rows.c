// Norms, rotations, activations and the softmax, each in one pass over its rows.
// A tensor's name ends in its axes: R rows, H heads, D width, J twice the width.
#include "kernels.h"

// With few numbers, waking other threads takes longer than the work.
#define IS_LARGE(tensor) ((tensor)->size[0] * (tensor)->size[1] * ((tensor)->size[2] ?: 1) > 32768)

INLINE float inverse_rms(const Number *input, long width, float epsilon) {
    Floats squares = all(0);
    for (long at = 0; at < width; at += LANES) {
        Floats values = load(input, at, width);
        squares += values * values;
    }
    return 1 / sqrtf(sum_of(squares) / width + epsilon);
}

void normalize(const Tensor *output_RD, const Tensor *input_RD, const Tensor *weight_D, float epsilon) {
    long width = input_RD->size[1];
#pragma omp parallel for if (IS_LARGE(output_RD))
    for (long row = 0; row < input_RD->size[0]; row++) {
        const Number *input = row_of(input_RD, row);
        float factor = inverse_rms(input, width, epsilon);
        for (long at = 0; at < width; at += LANES) {
            store(row_of(output_RD, row), at, width, load(input, at, width) * factor * load(weight_D->data, at, width));
        }
    }
}

void normalize_backward(const Tensor *grad_input_RD, const Tensor *grad_output_RD, const Tensor *input_RD,
                        const Tensor *weight_D, float epsilon) {
    long width = input_RD->size[1];
#pragma omp parallel for if (IS_LARGE(grad_input_RD))
    for (long row = 0; row < input_RD->size[0]; row++) {
        const Number *input = row_of(input_RD, row);
        const Number *grad_output = row_of(grad_output_RD, row);
        float factor = inverse_rms(input, width, epsilon);
        Floats products = all(0);
        for (long at = 0; at < width; at += LANES) {
            products += load(grad_output, at, width) * load(weight_D->data, at, width) * load(input, at, width);
        }
        float along_input = sum_of(products) * factor * factor / width;
        for (long at = 0; at < width; at += LANES) {
            Floats weighted = load(grad_output, at, width) * load(weight_D->data, at, width);
            store(row_of(grad_input_RD, row), at, width, (weighted - load(input, at, width) * along_input) * factor);
        }
    }
}

// Llama's rotary position encoding. `backward` applies its transpose.
void rotate(const Tensor *output_RHD, const Tensor *input_RHD, const Tensor *cos_RD, const Tensor *sin_RD,
            long backward) {
    long half = input_RHD->size[2] / 2;
#pragma omp parallel for if (IS_LARGE(output_RHD))
    for (long row = 0; row < input_RHD->size[0]; row++) {
        for (long at = 0; at < half; at += LANES) {
            Floats first_cos = load(row_of(cos_RD, row), at, half);
            Floats second_cos = load(row_of(cos_RD, row) + half, at, half);
            Floats first_sin = -load(row_of(sin_RD, row), at, half);
            Floats second_sin = load(row_of(sin_RD, row) + half, at, half);
            for (long head = 0; head < input_RHD->size[1]; head++) {
                const Number *input = head_row_of(input_RHD, row, head);
                Number *output = head_row_of(output_RHD, row, head);
                Floats first = load(input, at, half);
                Floats second = load(input + half, at, half);
                store(output, at, half, first * first_cos + second * (backward ? second_sin : first_sin));
                store(output + half, at, half, second * second_cos + first * (backward ? first_sin : second_sin));
            }
        }
    }
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// silu(gate) * up, where a joint row holds the gate and then up.
void swiglu(const Tensor *output_RD, const Tensor *joint_RJ) {
    long width = output_RD->size[1];
#pragma omp parallel for if (IS_LARGE(output_RD))
    for (long row = 0; row < output_RD->size[0]; row++) {
        const Number *joint = row_of(joint_RJ, row);
        for (long at = 0; at < width; at += LANES) {
            Floats gate = load(joint, at, width);
            store(row_of(output_RD, row), at, width, gate * sigmoid(gate) * load(joint + width, at, width));
        }
    }
}

void swiglu_backward(const Tensor *grad_joint_RJ, const Tensor *grad_output_RD, const Tensor *joint_RJ) {
    long width = grad_output_RD->size[1];
#pragma omp parallel for if (IS_LARGE(grad_joint_RJ))
    for (long row = 0; row < joint_RJ->size[0]; row++) {
        const Number *joint = row_of(joint_RJ, row);
        Number *grad_joint = row_of(grad_joint_RJ, row);
        for (long at = 0; at < width; at += LANES) {
            Floats gate = load(joint, at, width);
            Floats opening = sigmoid(gate);
            Floats grad = load(row_of(grad_output_RD, row), at, width) * opening;
            store(grad_joint, at, width, grad * load(joint + width, at, width) * (1 + gate * (1 - opening)));
            store(grad_joint + width, at, width, grad * gate);
        }
    }
}

// A softmax before its division: exp(logit - largest), and each row's largest logit and total.
// All tensors but the output are in fp32.
void exponentiate(const Tensor *output_RD, const Tensor *largest_R, const Tensor *total_R, const Tensor *logits_RD) {
    long width = logits_RD->size[1];
    long whole = width / LANES * LANES;
#pragma omp parallel for if (IS_LARGE(output_RD))
    for (long row = 0; row < logits_RD->size[0]; row++) {
        const float *logits = (const float *)logits_RD->data + row * logits_RD->stride[0];
        Floats rest = all(-INFINITY);
        for (long at = whole; at < width; at++) rest[at - whole] = logits[at];
        Floats by_lane = rest;
        for (long at = 0; at < whole; at += LANES) by_lane = AVX(max_ps)(by_lane, *(const Floats *)(logits + at));
        float largest = largest_of(by_lane);

        Floats total = all(0);
        for (long at = 0; at < width; at += LANES) {
            Floats values = exponential((at < whole ? *(const Floats *)(logits + at) : rest) - largest);
            store(row_of(output_RD, row), at, width, values);
            total += values;
        }
        ((float *)largest_R->data)[row] = largest;
        ((float *)total_R->data)[row] = sum_of(total);
    }
}
