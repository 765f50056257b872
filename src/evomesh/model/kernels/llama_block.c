// The two halves of a block of Llama or Qwen around its attention, without gradients.
// A tensor's name ends in its axes: N nodes, R rows, H heads, K key heads, D a head's width, W the model's width.
// Both entry points return whether memory ran out.
#include <stdlib.h>

#include "kernels.h"

#ifdef MULTIPLIES

// Weights, as llama_pass.py lists them. Those that a model lacks have no data.
typedef struct {
    Tensor weight, bias, down, up;  // each matrix is the right factor of its product
} Linear;

typedef struct {
    Tensor attention_norm, query_norm, key_norm, mlp_norm;
    Linear query_key_value, attention_output, gate_up, mlp_output;
} Weights;

// The caller frees its data, which is NULL if there is no memory left. Rows have the even length that products need.
static Tensor new_rows(long rows, long width) {
    long stride = width + width % 2;
    Tensor tensor = {aligned_alloc(64, count_of(rows * stride, 32) * 64), {rows, width}, {stride, 1}};
    for (long row = 0; tensor.data && row < rows; row++) row_of(&tensor, row)[stride - 1] = 0;
    return tensor;
}

// Each of these passes on a lack of memory, and frees its input.

static Tensor apply(const Linear *linear, Tensor input) {
    Tensor low = new_rows(input.size[0], linear->down.size[1]);
    Tensor output = {0};
    if (input.data && low.data) output = new_rows(input.size[0], linear->weight.size[1]);
    if (output.data) {
        multiply(&low, &input, &linear->down, NULL, NULL, NULL, false);
        multiply(&output, &input, &linear->weight, linear->bias.data ? &linear->bias : NULL, &low, &linear->up, false);
    }
    free(low.data);
    free(input.data);
    return output;
}

static Tensor activate(Tensor joint) {
    if (!joint.data) return joint;
    Tensor output = new_rows(joint.size[0], joint.size[1] / 2);
    if (output.data) swiglu(&output, &joint);
    free(joint.data);
    return output;
}

static bool add_to(const Tensor *states_RW, Tensor change_RW) {
    if (!change_RW.data) return false;
    long width = states_RW->size[1];
    for (long row = 0; row < states_RW->size[0]; row++) {
        Number *states = row_of(states_RW, row);
        for (long at = 0; at < width; at += LANES) {
            store(states, at, width, load(states, at, width) + load(row_of(&change_RW, row), at, width));
        }
    }
    free(change_RW.data);
    return true;
}

static Tensor normalized(const Tensor *states_RW, const Tensor *weight_W, float epsilon) {
    Tensor output = new_rows(states_RW->size[0], states_RW->size[1]);
    if (output.data) normalize(&output, states_RW, weight_W, epsilon);
    return output;
}

static Tensor copied(const Tensor *heads_RHD) {
    Tensor output = new_rows(heads_RHD->size[0], heads_RHD->size[1] * heads_RHD->size[2]);
    if (output.data) memcpy(output.data, heads_RHD->data, output.size[0] * output.size[1] * sizeof(Number));
    return output;
}

// Some heads of the joint rows, after their norm if the model has one.
static Tensor heads_of(const Tensor *joint, long first_head, long heads, long width, const Tensor *norm_D,
                       float epsilon) {
    Tensor heads_RHD = {
        row_of(joint, 0) + first_head * width, {joint->size[0], heads, width}, {joint->stride[0], width, 1}};
    for (long row = 0; norm_D && norm_D->data && row < joint->size[0]; row++) {
        Tensor heads_HD = {row_of(&heads_RHD, row), {heads, width}, {width, 1}};
        normalize(&heads_HD, &heads_HD, norm_D, epsilon);
    }
    return heads_RHD;
}

// Computes the queries, and puts the keys and values into the cache from `first_node` on.
int before_attention(const Tensor *query_RHD, const Tensor *key_KND, const Tensor *value_KND, long first_node,
                     const Tensor *states_RW, const Tensor *cos_RD, const Tensor *sin_RD, const Weights *weights,
                     float epsilon) {
    Tensor joint = apply(&weights->query_key_value, normalized(states_RW, &weights->attention_norm, epsilon));
    if (!joint.data) return true;
    long rows = query_RHD->size[0];
    long heads = query_RHD->size[1];
    long width = query_RHD->size[2];
    long key_heads = key_KND->size[0];
    Tensor queries = heads_of(&joint, 0, heads, width, &weights->query_norm, epsilon);
    Tensor keys = heads_of(&joint, heads, key_heads, width, &weights->key_norm, epsilon);
    Tensor values = heads_of(&joint, heads + key_heads, key_heads, width, NULL, epsilon);

    Tensor new_keys_RKD = {
        head_row_of(key_KND, 0, first_node), {rows, key_heads, width}, {key_KND->stride[1], key_KND->stride[0], 1}};
    rotate(query_RHD, &queries, cos_RD, sin_RD, false);
    rotate(&new_keys_RKD, &keys, cos_RD, sin_RD, false);
    for (long head = 0; head < key_heads; head++) {
        for (long row = 0; row < rows; row++) {
            memcpy(head_row_of(value_KND, head, first_node + row), head_row_of(&values, row, head),
                   width * sizeof(Number));
        }
    }
    free(joint.data);
    return false;
}

// Adds the attention's result and the MLP's to the states. `attended_RHD` is contiguous.
int after_attention(const Tensor *states_RW, const Tensor *attended_RHD, const Weights *weights, float epsilon) {
    if (!add_to(states_RW, apply(&weights->attention_output, copied(attended_RHD)))) return true;
    Tensor joint = apply(&weights->gate_up, normalized(states_RW, &weights->mlp_norm, epsilon));
    return !add_to(states_RW, apply(&weights->mlp_output, activate(joint)));
}

#endif
