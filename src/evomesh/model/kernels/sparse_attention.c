// Attention for rows that share little, as when different replies decode together: each reads only its own ancestors.
// A tensor's name ends in its axes: N nodes, R rows, H heads, K key heads, D width, P pairs of a row and an ancestor.
#include "attention.h"

enum { AT_ONCE = 4, PREFETCHED = 32 };  // ancestors

// One row, and the heads that share a key head.
typedef struct {
    const int32_t *ancestors;
    long count, heads;
    long length;     // room for one head's weights
    float *weights;  // by head and ancestor
    Floats *states;  // by head: first the query, then the output
} Row;

static void softmax(float *scores, long count) {
    long length = padded(count, LANES);
    for (long at = count; at < length; at++) scores[at] = HIDDEN;
    Floats *vectors = (Floats *)scores;
    Floats largest_by_lane = all(HIDDEN);
    for (long at = 0; at < length / LANES; at++) largest_by_lane = AVX(max_ps)(largest_by_lane, vectors[at]);
    float largest = largest_of(largest_by_lane);
    Floats total = all(0);
    for (long at = 0; at < length / LANES; at++) {
        vectors[at] = exponential(vectors[at] - largest);
        total += vectors[at];
    }
    float factor = 1 / sum_of(total);
    for (long at = 0; at < length / LANES; at++) vectors[at] *= factor;
}

INLINE __m256 as_eight(Floats values) {
#if LANES == 16
    return _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
#else
    return values;
#endif
}

INLINE __m128 four_sums(const Floats values[AT_ONCE]) {
    __m256 first = _mm256_hadd_ps(as_eight(values[0]), as_eight(values[1]));
    __m256 second = _mm256_hadd_ps(as_eight(values[2]), as_eight(values[3]));
    __m256 halves = _mm256_hadd_ps(first, second);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// The next few ancestors' keys or values. Beyond the path's end the last is repeated, and gets a weight of 0.
INLINE void load_ancestors(long width, Floats nodes[][AT_ONCE], const Number *nodes_ND, long stride, Row row,
                           long first) {
    UNROLLED for (int place = 0; place < AT_ONCE; place++) {
        const Number *later = nodes_ND + row.ancestors[smaller(first + place + PREFETCHED, row.count - 1)] * stride;
        UNROLLED for (long at = 0; at < width; at += 64 / sizeof(Number)) __builtin_prefetch(later + at, 0, 2);
        const Number *node = nodes_ND + row.ancestors[smaller(first + place, row.count - 1)] * stride;
        UNROLLED for (long at = 0; at < width; at += LANES) nodes[at / LANES][place] = load(node, at, width);
    }
}

// With a constant `width`, the keys and values stay in registers.
INLINE void attend_to_ancestors(long width, Row row, const Tensor *key_KND, const Tensor *value_KND, long key_head) {
    long vectors = count_of(width, LANES);
    Floats nodes[vectors][AT_ONCE];
    for (long first = 0; first < row.count; first += AT_ONCE) {
        load_ancestors(width, nodes, row_of(key_KND, key_head), key_KND->stride[1], row, first);
        for (long head = 0; head < row.heads; head++) {
            Floats products[AT_ONCE] = {0};
            UNROLLED for (long at = 0; at < vectors; at++) {
                Floats query = row.states[head * vectors + at];
                UNROLLED for (int place = 0; place < AT_ONCE; place++) products[place] += query * nodes[at][place];
            }
            _mm_storeu_ps(row.weights + head * row.length + first, four_sums(products));
        }
    }
    for (long head = 0; head < row.heads; head++) softmax(row.weights + head * row.length, row.count);

    memset(row.states, 0, row.heads * vectors * sizeof(Floats));
    for (long first = 0; first < row.count; first += AT_ONCE) {
        load_ancestors(width, nodes, row_of(value_KND, key_head), value_KND->stride[1], row, first);
        for (long head = 0; head < row.heads; head++) {
            float weights[AT_ONCE];
            UNROLLED for (int place = 0; place < AT_ONCE; place++) {
                weights[place] = row.weights[head * row.length + first + place];
            }
            UNROLLED for (long at = 0; at < vectors; at++) {
                Floats output = row.states[head * vectors + at];
                UNROLLED for (int place = 0; place < AT_ONCE; place++) output += weights[place] * nodes[at][place];
                row.states[head * vectors + at] = output;
            }
        }
    }
}

// `ancestors_P` has all rows' paths, and `starts_R` where each begins. Returns whether memory ran out.
int attend_sparsely(const Tensor *output_RHD, const Tensor *query_HRD, const Tensor *key_KND, const Tensor *value_KND,
                    const Tensor *starts_R, const Tensor *ancestors_P, long longest_path, float scale) {
    long rows = query_HRD->size[1];
    long width = query_HRD->size[2];
    long stride = padded(width, LANES);
    const int64_t *starts = starts_R->data;
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        Row row = {.heads = query_HRD->size[0] / key_KND->size[0], .length = padded(longest_path, LANES)};
        float *states = allocate(row.heads * (stride + row.length));
        failed = !states;
#pragma omp for schedule(static)
        for (long task = 0; task < key_KND->size[0] * rows; task++) {
            if (failed) continue;
            long key_head = task / rows;
            long first_head = key_head * row.heads;
            long index = task % rows;
            row.ancestors = (const int32_t *)ancestors_P->data + starts[index];
            row.count = starts[index + 1] - starts[index];
            row.states = (Floats *)states;
            row.weights = states + row.heads * stride;
            for (long head = 0; head < row.heads; head++) {
                widen(states + head * stride, head_row_of(query_HRD, first_head + head, index), width, scale);
            }
            if (width == 64) {
                attend_to_ancestors(64, row, key_KND, value_KND, key_head);
            } else if (width == 128) {
                attend_to_ancestors(128, row, key_KND, value_KND, key_head);
            } else {
                attend_to_ancestors(width, row, key_KND, value_KND, key_head);
            }
            for (long head = 0; head < row.heads; head++) {
                narrow(head_row_of(output_RHD, index, first_head + head), states + head * stride, width, 1);
            }
        }
        free(states);
    }
    return failed;
}
