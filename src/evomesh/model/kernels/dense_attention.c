// Attention for rows that share most of their ancestors: products over all of a block's columns, under a mask.
// A block has up to 64 rows, and its columns are the nodes that any of them sees.
// A tensor's name ends in its axes: N nodes, R rows, C columns, B blocks, H heads, K key heads, D width.
// The entry points return whether memory ran out.
#include "attention.h"

enum { MAX_ROWS = 64, TILE_ROWS = 4, TILE_VECTORS = LANES / 4, MAX_WORKING_BYTES = 200000000 };

typedef struct {
    long first_row, rows, columns;
    const int64_t *nodes_C;
    const uint64_t *seen_by_C;  // a bit for each row
} Block;

typedef struct {
    const Tensor *query_HRD, *key_KND, *value_KND;
    const Tensor *starts_B, *nodes_C, *seen_by_C;  // the columns of all blocks, and where each block's begin
    long block_rows;
    float scale;
} Inputs;

INLINE Block block_of(const Inputs *inputs, long index) {
    const int64_t *starts_B = inputs->starts_B->data;
    long first_row = index * inputs->block_rows;
    return (Block){
        .first_row = first_row,
        .rows = smaller(inputs->block_rows, inputs->query_HRD->size[1] - first_row),
        .columns = starts_B[index + 1] - starts_B[index],
        .nodes_C = (const int64_t *)inputs->nodes_C->data + starts_B[index],
        .seen_by_C = (const uint64_t *)inputs->seen_by_C->data + starts_B[index],
    };
}

INLINE long group_size(const Inputs *inputs) { return inputs->query_HRD->size[0] / inputs->key_KND->size[0]; }

INLINE long task_count(const Inputs *inputs) { return (inputs->starts_B->size[0] - 1) * inputs->key_KND->size[0]; }

// A thread's working memory, in fp32. Rows and widths are padded to whole vectors, and columns to whole tiles.
typedef struct {
    long rows, columns, width;
    float *key_CD, *value_CD, *weights_CR, *query_RD, *result_RD, *transposed_DR;
    float *grad_key_CD, *grad_value_CD, *grad_scores_CR, *grad_output_RD;
} Dense;

static long widest_block(const Inputs *inputs) {
    long columns = 0;
    for (long index = 0; index + 1 < inputs->starts_B->size[0]; index++) {
        long count = padded(block_of(inputs, index).columns, TILE_ROWS);
        if (count > columns) columns = count;
    }
    return columns;
}

// In floats.
static long dense_size(const Inputs *inputs, bool backward) {
    long width = padded(inputs->query_HRD->size[2], LANES);
    return (backward ? 2 : 1) * widest_block(inputs) * (2 * width + MAX_ROWS) + 4 * MAX_ROWS * width;
}

// Long contexts get fewer threads, or their memory would grow with the number of cores.
static int thread_count(const Inputs *inputs, bool backward) {
    return smaller(omp_get_max_threads(), 1 + MAX_WORKING_BYTES / (dense_size(inputs, backward) * sizeof(float)));
}

// Returns the memory to free, or NULL if there is none to be had.
static float *allocate_dense(Dense *dense, const Inputs *inputs, bool backward) {
    long columns = widest_block(inputs);
    dense->width = padded(inputs->query_HRD->size[2], LANES);
    long CD = columns * dense->width;
    long CR = columns * MAX_ROWS;
    long RD = MAX_ROWS * dense->width;
    float *memory = allocate(dense_size(inputs, backward));
    if (!memory) return NULL;
    dense->query_RD = memory;
    dense->result_RD = dense->query_RD + RD;
    dense->transposed_DR = dense->result_RD + RD;
    dense->grad_output_RD = dense->transposed_DR + RD;
    dense->key_CD = dense->grad_output_RD + RD;
    dense->value_CD = dense->key_CD + CD;
    dense->weights_CR = dense->value_CD + CD;
    if (backward) {
        dense->grad_key_CD = dense->weights_CR + CR;
        dense->grad_value_CD = dense->grad_key_CD + CD;
        dense->grad_scores_CR = dense->grad_value_CD + CD;
    }
    return memory;
}

typedef struct {
    const float *data;
    long row_stride, depth_stride;
} Left;

// `vectors` must be a constant, so that the sums stay in registers.
INLINE void multiply_tile(int vectors, float *output, Left left, const float *right, long depth, long width, bool add) {
    Floats tile[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int vector = 0; vector < vectors; vector++) {
            tile[row][vector] = add ? ((Floats *)(output + row * width))[vector] : all(0);
        }
    }
    for (long at = 0; at < depth; at++) {
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            float factor = left.data[row * left.row_stride + at * left.depth_stride];
            UNROLLED for (int vector = 0; vector < vectors; vector++) {
                tile[row][vector] += factor * ((const Floats *)(right + at * width))[vector];
            }
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int vector = 0; vector < vectors; vector++) {
            ((Floats *)(output + row * width))[vector] = tile[row][vector];
        }
    }
}

// output = left @ right, or with `add` output += left @ right.
static void multiply(float *output, Left left, const float *right, long rows, long depth, long width, bool add) {
    for (long row = 0; row < rows; row += TILE_ROWS) {
        Left rows_of_left = {left.data + row * left.row_stride, left.row_stride, left.depth_stride};
        float *rows_of_output = output + row * width;
        long at = 0;
        for (; at + TILE_VECTORS * LANES <= width; at += TILE_VECTORS * LANES) {
            multiply_tile(TILE_VECTORS, rows_of_output + at, rows_of_left, right + at, depth, width, add);
        }
        for (; at + 2 * LANES <= width; at += 2 * LANES) {
            multiply_tile(2, rows_of_output + at, rows_of_left, right + at, depth, width, add);
        }
        if (at < width) multiply_tile(1, rows_of_output + at, rows_of_left, right + at, depth, width, add);
    }
}

static void gather_columns(Dense *dense, const Inputs *inputs, const Block *block, long key_head) {
    long width = inputs->key_KND->size[2];
    dense->rows = padded(block->rows, LANES);
    dense->columns = padded(block->columns, TILE_ROWS);
    for (long column = 0; column < dense->columns; column++) {
        long node = block->nodes_C[smaller(column, block->columns - 1)];  // no row sees the padding
        widen(dense->key_CD + column * dense->width, head_row_of(inputs->key_KND, key_head, node), width, 1);
        widen(dense->value_CD + column * dense->width, head_row_of(inputs->value_KND, key_head, node), width, 1);
    }
}

// Copy a head's rows to `rows_RD`, and multiply each column by each of them.
static void multiply_by_rows(Dense *dense, float *products_CR, const float *columns_CD, float *rows_RD,
                             const Tensor *heads_HRD, long head, const Block *block, float scale) {
    long width = dense->width;
    long rows = dense->rows;
    for (long row = 0; row < block->rows; row++) {
        widen(rows_RD + row * width, head_row_of(heads_HRD, head, block->first_row + row), heads_HRD->size[2], scale);
    }
    memset(rows_RD + block->rows * width, 0, (rows - block->rows) * width * sizeof(float));
    for (long at = 0; at < width; at++) {
        for (long row = 0; row < rows; row += LANES) {
            Floats gathered;
            UNROLLED for (int lane = 0; lane < LANES; lane++) gathered[lane] = rows_RD[(row + lane) * width + at];
            *(Floats *)(dense->transposed_DR + at * rows + row) = gathered;
        }
    }
    multiply(products_CR, (Left){columns_CD, width, 1}, dense->transposed_DR, dense->columns, width, rows, false);
}

static void compute_weights(Dense *dense, const Inputs *inputs, const Block *block, long head) {
    float *weights_CR = dense->weights_CR;
    multiply_by_rows(dense, weights_CR, dense->key_CD, dense->query_RD, inputs->query_HRD, head, block, inputs->scale);
    long columns = dense->columns;
    long stride = dense->rows / LANES;
    Bits own_bit;
    for (int lane = 0; lane < LANES; lane++) own_bit[lane] = 1u << lane;
    for (long row = 0; row < dense->rows; row += LANES) {
        Floats *scores = (Floats *)(weights_CR + row);
        Floats largest = all(HIDDEN);
        for (long column = 0; column < columns; column++) {
            uint32_t seen_by = column < block->columns ? block->seen_by_C[column] >> row : 0;
            scores[column * stride] = where((own_bit & seen_by) != 0, scores[column * stride], all(HIDDEN));
            largest = AVX(max_ps)(largest, scores[column * stride]);
        }
        Floats total = all(0);
        for (long column = 0; column < columns; column++) {
            scores[column * stride] = exponential(scores[column * stride] - largest);
            total += scores[column * stride];
        }
        Floats factor = 1 / total;
        for (long column = 0; column < columns; column++) scores[column * stride] *= factor;
    }
}

// For each row, the sum of all columns under its weights.
static void store_weighted_sums(const Tensor *output_RHD, long head, Dense *dense, const Block *block,
                                const float *weights_CR, const float *columns_CD, float scale) {
    Left weights_RC = {weights_CR, 1, dense->rows};
    multiply(dense->result_RD, weights_RC, columns_CD, block->rows, block->columns, dense->width, false);
    for (long row = 0; row < block->rows; row++) {
        Number *output = head_row_of(output_RHD, block->first_row + row, head);
        narrow(output, dense->result_RD + row * dense->width, output_RHD->size[2], scale);
    }
}

int attend_densely(const Tensor *output_RHD, const Tensor *query_HRD, const Tensor *key_KND, const Tensor *value_KND,
                   const Tensor *starts_B, const Tensor *nodes_C, const Tensor *seen_by_C, long block_rows,
                   float scale) {
    Inputs inputs = {query_HRD, key_KND, value_KND, starts_B, nodes_C, seen_by_C, block_rows, scale};
    long group = group_size(&inputs);
    int failed = 0;
#pragma omp parallel num_threads(thread_count(&inputs, false)) reduction(| : failed)
    {
        Dense dense;
        float *memory = allocate_dense(&dense, &inputs, false);
        failed = !memory;
#pragma omp for schedule(dynamic)
        for (long task = 0; task < task_count(&inputs); task++) {
            if (failed) continue;
            Block block = block_of(&inputs, task / key_KND->size[0]);
            long key_head = task % key_KND->size[0];
            gather_columns(&dense, &inputs, &block, key_head);
            for (long head = key_head * group; head < (key_head + 1) * group; head++) {
                compute_weights(&dense, &inputs, &block, head);
                store_weighted_sums(output_RHD, head, &dense, &block, dense.weights_CR, dense.value_CD, 1);
            }
        }
        free(memory);
    }
    return failed;
}

// From the gradient of the weights to that of the scores, in place.
static void softmax_backward(Dense *dense) {
    long columns = dense->columns;
    long stride = dense->rows / LANES;
    for (long row = 0; row < dense->rows; row += LANES) {
        const Floats *weights = (const Floats *)(dense->weights_CR + row);
        Floats *grads = (Floats *)(dense->grad_scores_CR + row);
        Floats mean = all(0);
        for (long column = 0; column < columns; column++) mean += weights[column * stride] * grads[column * stride];
        for (long column = 0; column < columns; column++) {
            grads[column * stride] = weights[column * stride] * (grads[column * stride] - mean);
        }
    }
}

static void add_to_nodes(const Tensor *grad_KND, long key_head, const Block *block, const float *grad_CD, long stride) {
    long width = grad_KND->size[2];
    for (long column = 0; column < block->columns; column++) {
        float *node = (float *)grad_KND->data + key_head * grad_KND->stride[0];
        node += block->nodes_C[column] * grad_KND->stride[1];
#pragma omp simd
        for (long at = 0; at < width; at++) node[at] += grad_CD[column * stride + at];
    }
}

// The weights are computed again: kept, they would grow with a sequence's square.
// The gradients of keys and values are added to tensors in fp32, because a shared node gets a part from many blocks.
int attend_backward(const Tensor *grad_query_RHD, const Tensor *grad_key_KND, const Tensor *grad_value_KND,
                    const Tensor *grad_output_HRD, const Tensor *query_HRD, const Tensor *key_KND,
                    const Tensor *value_KND, const Tensor *starts_B, const Tensor *nodes_C, const Tensor *seen_by_C,
                    long block_rows, float scale) {
    Inputs inputs = {query_HRD, key_KND, value_KND, starts_B, nodes_C, seen_by_C, block_rows, scale};
    long group = group_size(&inputs);
    int failed = 0;
#pragma omp parallel num_threads(thread_count(&inputs, true)) reduction(| : failed)
    {
        Dense dense;
        float *memory = allocate_dense(&dense, &inputs, true);
        failed = !memory;
#pragma omp for schedule(static, 1) ordered
        for (long task = 0; task < task_count(&inputs); task++) {
            if (failed) continue;
            Block block = block_of(&inputs, task / key_KND->size[0]);
            long key_head = task % key_KND->size[0];
            gather_columns(&dense, &inputs, &block, key_head);
            for (long head = key_head * group; head < (key_head + 1) * group; head++) {
                compute_weights(&dense, &inputs, &block, head);
                multiply_by_rows(&dense, dense.grad_scores_CR, dense.value_CD, dense.grad_output_RD, grad_output_HRD,
                                 head, &block, 1);
                softmax_backward(&dense);
                store_weighted_sums(grad_query_RHD, head, &dense, &block, dense.grad_scores_CR, dense.key_CD, scale);

                bool add = head > key_head * group;
                Left weights = {dense.weights_CR, dense.rows, 1};
                Left grad_scores = {dense.grad_scores_CR, dense.rows, 1};
                multiply(dense.grad_key_CD, grad_scores, dense.query_RD, dense.columns, block.rows, dense.width, add);
                multiply(dense.grad_value_CD, weights, dense.grad_output_RD, dense.columns, block.rows, dense.width,
                         add);
            }
#pragma omp ordered  // so that the sums round alike in every run
            {
                add_to_nodes(grad_key_KND, key_head, &block, dense.grad_key_CD, dense.width);
                add_to_nodes(grad_value_KND, key_head, &block, dense.grad_value_CD, dense.width);
            }
        }
        free(memory);
    }
    return failed;
}
