// Matrix products in bf16, by AVX-512's instruction for pairs of them.
//
// The right factor is read as it lies in memory, so one copy of the weights serves the forward and the backward pass.
// It is cut into blocks. Each is packed into the instruction's layout, and multiplied while the next is prefetched.
// A tensor's name ends in its axes: R rows, C columns, I and K the depths that are summed over.
#include "kernels.h"

#ifdef MULTIPLIES

enum {
    TILE_ROWS = 6,  // a tile's sums fill 24 of the 32 registers
    TILE_VECTORS = 4,
    BLOCK_COLUMNS = TILE_VECTORS * LANES,
    BLOCK_DEPTH = 576,
    MAX_TILES = 128,  // that share a packed block
    FEW_ROWS = 48,
    FEW_COLUMNS = 8,
    MAX_PACKED_DEPTH = 8192,  // which takes 1 MB of the stack
    LINE = 32,        // numbers in a cache line, and in a vector
};

typedef Floats Sums[TILE_VECTORS];     // of one row
typedef __m512i Packed[TILE_VECTORS];  // for each column, its numbers at two successive depths

// A part of one product: some columns, over some of the depth.
typedef struct {
    const Tensor *left_RI, *right_IC;
    long first_depth, depth, first_column, columns;
} Block;

// The cache lines of the next block.
typedef struct {
    const Number *lines[BLOCK_DEPTH * BLOCK_COLUMNS / LINE];
    long done, count;
} Prefetch;

INLINE bool runs_along_depth(const Block *block) { return block->right_IC->stride[0] == 1; }

INLINE const Number *start_of(const Block *block) {
    return head_row_of(block->right_IC, block->first_depth, block->first_column);
}

static void list_lines(Prefetch *prefetch, const Block *block) {
    bool along_depth = runs_along_depth(block);
    long runs = along_depth ? block->columns : block->depth;
    long length = along_depth ? block->depth : block->columns;
    long count = 0;
    for (long run = 0; run < runs; run++) {
        const Number *start = start_of(block) + run * block->right_IC->stride[along_depth];
        for (long at = 0; at < length; at += LINE) prefetch->lines[count++] = start + at;
    }
    prefetch->done = 0;
    prefetch->count = count;
}

INLINE void prefetch_some(Prefetch *prefetch, long lines) {
    long end = smaller(prefetch->done + lines, prefetch->count);
    for (long line = prefetch->done; line < end; line++) __builtin_prefetch(prefetch->lines[line], 0, 2);
    prefetch->done = end;
}

// Up to 32 numbers, and zeros after them.
INLINE __m512i load_numbers(const Number *from, long count) {
    __mmask32 mask = count >= LINE ? ~0u : count > 0 ? (1u << count) - 1 : 0;
    return _mm512_maskz_loadu_epi16(mask, from);
}

// Zipping the two halves four times transposes 16 by 16 pairs.
INLINE void transpose(__m512i vectors[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    UNROLLED for (int round = 0; round < 4; round++) {
        __m512i zipped[LANES];
        UNROLLED for (int at = 0; at < 8; at++) {
            zipped[2 * at] = _mm512_permutex2var_epi32(vectors[at], low, vectors[at + 8]);
            zipped[2 * at + 1] = _mm512_permutex2var_epi32(vectors[at], high, vectors[at + 8]);
        }
        UNROLLED for (int at = 0; at < LANES; at++) vectors[at] = zipped[at];
    }
}

static void pack_columns(Packed *packed, const Block *block, Prefetch *prefetch, long lines_per_square) {
    long stride = block->right_IC->stride[1];
    for (long column = 0; column < block->columns; column += LANES) {
        const Number *start = start_of(block) + column * stride;
        long columns = block->columns - column;
        for (long depth = 0; depth < block->depth; depth += LINE) {
            __m512i square[LANES];
            long count = block->depth - depth;
            if (columns >= LANES && count >= LINE) {
                UNROLLED for (int at = 0; at < LANES; at++) {
                    square[at] = _mm512_loadu_si512(start + at * stride + depth);
                }
            } else {
                UNROLLED for (int at = 0; at < LANES; at++) {
                    square[at] = load_numbers(start + at * stride + depth, at < columns ? count : 0);
                }
            }
            transpose(square);
            UNROLLED for (int at = 0; at < LANES; at++) packed[depth / 2 + at][column / LANES] = square[at];
            if (lines_per_square) prefetch_some(prefetch, lines_per_square);
        }
    }
}

static void pack_rows(Packed *packed, const Block *block) {
    // Each pair of 16-bit indices takes one number from the first row, and one from the second.
    const Bits zip = (Bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LINE << 16);
    const Number *start = start_of(block);
    long stride = block->right_IC->stride[0];
    long columns = block->columns;
    long depths = block->depth;
    for (long depth = 0; depth < depths; depth += 2) {
        UNROLLED for (int half = 0; half < 2; half++) {
            const Number *row = start + depth * stride + half * LINE;
            long count = columns - half * LINE;
            __m512i first = load_numbers(row, count);
            __m512i second = load_numbers(row + stride, depth + 1 < depths ? count : 0);
            packed[depth / 2][2 * half] = _mm512_permutex2var_epi16(first, (__m512i)zip, second);
            packed[depth / 2][2 * half + 1] = _mm512_permutex2var_epi16(first, (__m512i)(zip + 0x100010), second);
        }
    }
}

INLINE __m512bh repeated_pair(const Number *from) {
    int32_t pair;
    memcpy(&pair, from, sizeof pair);
    return (__m512bh)_mm512_set1_epi32(pair);
}

// `rows` and `vectors` must be constants, so that the sums stay in registers.
INLINE void add_tile(int rows, int vectors, Sums *sums, const Number *left, long stride, const Packed *packed,
                     long pairs, Prefetch *prefetch) {
    __m512 tile[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int vector = 0; vector < vectors; vector++) tile[row][vector] = sums[row][vector];
    }
    const Number **lines = prefetch->lines + prefetch->done;
    long line_count = smaller(pairs, prefetch->count - prefetch->done);
    prefetch->done += line_count;
    for (long pair = 0; pair < pairs; pair++) {
        if (pair < line_count) __builtin_prefetch(lines[pair], 0, 2);
        UNROLLED for (int row = 0; row < rows; row++) {
            __m512bh repeated = repeated_pair(left + row * stride + 2 * pair);
            UNROLLED for (int vector = 0; vector < vectors; vector++) {
                tile[row][vector] = _mm512_dpbf16_ps(tile[row][vector], repeated, (__m512bh)packed[pair][vector]);
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int vector = 0; vector < vectors; vector++) sums[row][vector] = tile[row][vector];
    }
}

static void add_rows(Sums *sums, const Block *block, const Packed *packed, long first_row, long rows,
                     Prefetch *prefetch) {
    const Number *left = row_of(block->left_RI, first_row) + block->first_depth;
    long stride = block->left_RI->stride[0];
    long pairs = count_of(block->depth, 2);
#define TILE(ROWS, VECTORS) \
    case 10 * ROWS + VECTORS: \
        add_tile(ROWS, VECTORS, sums, left, stride, packed, pairs, prefetch); \
        break;
#define TILES(ROWS) TILE(ROWS, 1) TILE(ROWS, 2) TILE(ROWS, 3) TILE(ROWS, 4)
    switch (10 * rows + count_of(block->columns, LANES)) { TILES(1) TILES(2) TILES(3) TILES(4) TILES(5) TILES(6) }
}

typedef struct {
    const Tensor *output_RC, *left_RI, *right_IC, *bias_C, *low_RK, *up_KC;
    bool in_fp32;
} Product;

static Block block_of(const Product *product, long first_column, long first_depth) {
    long depth = smaller(BLOCK_DEPTH, product->right_IC->size[0] - first_depth);
    long columns = smaller(BLOCK_COLUMNS, product->right_IC->size[1] - first_column);
    return (Block){product->left_RI, product->right_IC, first_depth, depth, first_column, columns};
}

static void store_rows(const Product *product, const Block *block, Sums *sums, long first_row, long rows) {
    const Tensor *output_RC = product->output_RC;
    long columns = block->columns;
    for (long row = 0; row < rows; row++) {
        long offset = (first_row + row) * output_RC->stride[0] + block->first_column;
        if (product->in_fp32) {
            memcpy((float *)output_RC->data + offset, sums[row], columns * sizeof(float));
            continue;
        }
        for (long at = 0; at < columns; at += LANES) {
            store((Number *)output_RC->data + offset, at, columns, sums[row][at / LANES]);
        }
    }
}

// Add one block's part to the sums of some rows. The last block also stores them.
static void add_block(const Product *product, const Block *block, Sums *sums, long first_row, long rows,
                      Prefetch *prefetch, bool is_last) {
    Packed packed[BLOCK_DEPTH / 2];
    if (runs_along_depth(block)) {
        // Each tile prefetches a quarter of the next block, and the packing what they leave.
        pack_columns(packed, block, prefetch, LANES - smaller(LANES, 4 * count_of(rows, TILE_ROWS)));
    } else {
        pack_rows(packed, block);
    }
    for (long row = 0; row < rows; row += TILE_ROWS) {
        long count = smaller(TILE_ROWS, rows - row);
        add_rows(sums + row, block, packed, first_row + row, count, prefetch);
        if (is_last) store_rows(product, block, sums + row, first_row + row, count);
    }
}

// Begin the sums of a block's columns with the bias and the adapter's part.
static void begin_sums(const Product *product, const Block *block, Sums *sums, long first_row, long rows) {
    Sums bias = {0};
    for (long at = 0; product->bias_C && at < block->columns; at += LANES) {
        bias[at / LANES] = load((const Number *)product->bias_C->data + block->first_column, at, block->columns);
    }
    for (long row = 0; row < rows; row++) {
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) sums[row][vector] = bias[vector];
    }
    Prefetch nothing;
    nothing.done = nothing.count = 0;
    for (long depth = 0; product->up_KC && depth < product->up_KC->size[0]; depth += BLOCK_DEPTH) {
        long count = smaller(BLOCK_DEPTH, product->up_KC->size[0] - depth);
        Block adapter = {product->low_RK, product->up_KC, depth, count, block->first_column, block->columns};
        add_block(product, &adapter, sums, first_row, rows, &nothing, false);
    }
}

static void multiply_columns(const Product *product, long first_column, long first_row, long rows) {
    Sums sums[MAX_TILES * TILE_ROWS] __attribute__((aligned(64)));
    Prefetch prefetch;
    Block block = block_of(product, first_column, 0);
    begin_sums(product, &block, sums, first_row, rows);
    for (bool is_last = false; !is_last;) {
        long next_depth = block.first_depth + block.depth;
        is_last = next_depth == product->right_IC->size[0];
        Block next = is_last ? block_of(product, first_column + BLOCK_COLUMNS, 0)
                             : block_of(product, first_column, next_depth);
        list_lines(&prefetch, &next);
        add_block(product, &block, sums, first_row, rows, &prefetch, is_last);
        block = next;
    }
}

// For half a vector of columns: `sums` has a vector for every 16 rows, and in it a column's sums at [column].
INLINE void multiply_transposed_tile(int vectors, __m512i (*sums)[LANES], long place, const Number *right, long stride,
                                     const Packed *packed_left, long pairs) {
    __m512 tile[FEW_COLUMNS][FEW_ROWS / LANES] = {0};
    const Number *later = right + 2 * FEW_COLUMNS * stride;
    for (long pair = 0; pair < pairs; pair++) {
        __builtin_prefetch(later + 2 * FEW_COLUMNS * pair, 0, 2);
        UNROLLED for (int column = 0; column < FEW_COLUMNS; column++) {
            __m512bh repeated = repeated_pair(right + column * stride + 2 * pair);
            UNROLLED for (int vector = 0; vector < vectors; vector++) {
                __m512bh rows = (__m512bh)packed_left[pair][vector];
                tile[column][vector] = _mm512_dpbf16_ps(tile[column][vector], repeated, rows);
            }
        }
    }
    UNROLLED for (int column = 0; column < FEW_COLUMNS; column++) {
        UNROLLED for (int vector = 0; vector < vectors; vector++) {
            sums[vector][place + column] = (__m512i)tile[column][vector];
        }
    }
}

static bool has_few_rows(const Product *product) {
    const Tensor *right_IC = product->right_IC;
    bool suits_layout = right_IC->stride[0] == 1 && right_IC->size[0] % 2 == 0 && right_IC->size[1] % LANES == 0;
    return suits_layout && product->output_RC->size[0] <= FEW_ROWS && right_IC->size[0] <= MAX_PACKED_DEPTH;
}

// In decoding, packing the weights would take a third of the time. So the factors swap roles, and the rows are packed.
static void multiply_few_rows(const Product *product) {
    const Tensor *left_RI = product->left_RI;
    long rows = left_RI->size[0];
    long depth = product->right_IC->size[0];
    long stride = product->right_IC->stride[1];
    Tensor left_IR = {left_RI->data, {depth, rows}, {1, left_RI->stride[0]}};
    Packed packed_left[count_of(depth, LINE) * LANES + 1];
    pack_columns(packed_left, &(Block){.right_IC = &left_IR, .depth = depth, .columns = rows}, NULL, 0);

#pragma omp for schedule(static) nowait
    for (long column = 0; column < product->right_IC->size[1]; column += BLOCK_COLUMNS / 2) {
        Block block = block_of(product, column, 0);
        block.columns = smaller(block.columns, BLOCK_COLUMNS / 2);
        Sums sums[FEW_ROWS];
        begin_sums(product, &block, sums, 0, rows);
        for (long at = 0; at < block.columns; at += LANES) {
            __m512i squares[FEW_ROWS / LANES][LANES];
            for (long place = 0; place < LANES; place += FEW_COLUMNS) {
                const Number *right = start_of(&block) + (at + place) * stride;
                if (rows <= LANES) {
                    multiply_transposed_tile(1, squares, place, right, stride, packed_left, depth / 2);
                } else if (rows <= 2 * LANES) {
                    multiply_transposed_tile(2, squares, place, right, stride, packed_left, depth / 2);
                } else {
                    multiply_transposed_tile(3, squares, place, right, stride, packed_left, depth / 2);
                }
            }
            for (long row = 0; row < rows; row++) {
                if (row % LANES == 0) transpose(squares[row / LANES]);
                sums[row][at / LANES] += (Floats)squares[row / LANES][row % LANES];
            }
        }
        store_rows(product, &block, sums, 0, rows);
    }
}

static void multiply_many_rows(const Product *product) {
    long rows = product->output_RC->size[0];
    long tiles_per_column = count_of(rows, TILE_ROWS);
    long tiles = tiles_per_column * count_of(product->output_RC->size[1], BLOCK_COLUMNS);
    long tile = tiles * omp_get_thread_num() / omp_get_num_threads();
    long end = tiles * (omp_get_thread_num() + 1) / omp_get_num_threads();
    while (tile < end) {
        long place = tile % tiles_per_column;
        long count = smaller(smaller(end - tile, tiles_per_column - place), MAX_TILES);
        long first_row = place * TILE_ROWS;
        long first_column = tile / tiles_per_column * BLOCK_COLUMNS;
        multiply_columns(product, first_column, first_row, smaller(count * TILE_ROWS, rows - first_row));
        tile += count;
    }
}

// output = left @ right + bias + low @ up. The last three may be NULL.
// The left factors' rows are contiguous, and padded to an even length. One axis of each right factor is contiguous.
void multiply(const Tensor *output_RC, const Tensor *left_RI, const Tensor *right_IC, const Tensor *bias_C,
              const Tensor *low_RK, const Tensor *up_KC, long in_fp32) {
    Product product = {output_RC, left_RI, right_IC, bias_C, low_RK, up_KC, in_fp32};
    long work = count_of(output_RC->size[0], LANES) * right_IC->size[0] * right_IC->size[1];
#pragma omp parallel if (work > 65536)
    if (has_few_rows(&product)) {
        multiply_few_rows(&product);
    } else {
        multiply_many_rows(&product);
    }
}

#endif
