// The parts of a training step that torch does slowly on a CPU. Tensors are fp32, or bf16 if `bf16` is set.
// All arithmetic is in fp32, and no result depends on the number of threads.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16, TILE_ROWS = 8 };
#else
enum { LANES = 8, TILE_ROWS = 4 };
#endif
// Attention takes this many queries at once. The width of a head must be a multiple of it.
enum { BLOCK = 32, CHUNK = 1024 };
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef union { float value; uint32_t bits; } word;

static inline void load(float *restrict to, const void *tensor, int64_t at, int64_t count, int bf16) {
    if (!bf16) { memcpy(to, (const float *)tensor + at, 4 * count); return; }
    const uint16_t *from = (const uint16_t *)tensor + at;
    for (int64_t i = 0; i < count; i++) to[i] = (word){.bits = (uint32_t)from[i] << 16}.value;
}

static inline void store(void *tensor, int64_t at, const float *restrict from, int64_t count, int bf16) {
    if (!bf16) { memcpy((float *)tensor + at, from, 4 * count); return; }
    uint16_t *to = (uint16_t *)tensor + at;
    for (int64_t i = 0; i < count; i++) {  // Rounds to even, and keeps a NaN.
        uint32_t bits = (word){.value = from[i]}.bits;
        to[i] = from[i] != from[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

// exp(x) for x <= 0, in a form that the compiler vectorizes. Clamping at -50 avoids subnormal numbers, which are slow.
static inline float exp_of_negative(float x) {
    x = x < -50.f ? -50.f : x;
    word shifted = {.value = x * 1.44269504f + 12582912.f};
    float twos = shifted.value - 12582912.f, r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return series * (word){.bits = (shifted.bits + 127) << 23}.value;
}

// The softmax of the first `kept` values, and zeros up to `count`. Returns the log of the sum of their exponentials.
static inline float softmax(float *restrict values, int kept, int count) {
    float largest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < count; i++) {
        float value = i < kept ? values[i] : -INFINITY;
        largest = value > largest ? value : largest;
    }
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++) {
        float power = exp_of_negative(values[i] - largest);
        sum += values[i] = i < kept ? power : 0;
    }
    float inverse = 1 / sum;
    for (int i = 0; i < count; i++) values[i] *= inverse;
    return largest + logf(sum);
}

// Writes each row's loss to `nats`, and replaces its logits by their gradient. Returns 0 if memory ran out.
int cross_entropy(void *logits, const int64_t *targets, float *nats, int64_t rows, int vocab, int bf16, int threads) {
    int succeeded = 1;
#pragma omp parallel for num_threads(threads) reduction(& : succeeded)
    for (int64_t row = 0; row < rows; row++) {
        float *values = malloc(4 * vocab);
        if (!values) { succeeded = 0; continue; }
        load(values, logits, row * vocab, vocab, bf16);
        float target_logit = values[targets[row]];
        nats[row] = softmax(values, vocab, vocab) - target_logit;
        values[targets[row]] -= 1;
        store(logits, row * vocab, values, vocab, bf16);
        free(values);
    }
    return succeeded;
}

// The exact GELU, or with `grad_output` its gradient. The normal distribution is by Abramowitz and Stegun's 26.2.17.
void gelu(const void *input, const void *grad_output, void *result, int64_t count, int bf16, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t at = 0; at < count; at += CHUNK) {
        float x[CHUNK], slope[CHUNK], factor[CHUNK];
        int64_t size = count - at < CHUNK ? count - at : CHUNK;
        load(x, input, at, size, bf16);
        for (int64_t i = 0; i < size; i++) {
            float density = 0.39894228f * exp_of_negative(-0.5f * x[i] * x[i]), t = 1 / (1 + 0.2316419f * fabsf(x[i]));
            float tail = density * t *
                         (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
            float below = x[i] > 0 ? 1 - tail : tail;
            slope[i] = below + x[i] * density;
            x[i] *= below;
        }
        if (grad_output) {
            load(factor, grad_output, at, size, bf16);
            for (int64_t i = 0; i < size; i++) x[i] = slope[i] * factor[i];
        }
        store(result, at, x, size, bf16);
    }
}

// c[rows, columns] = a[rows, inner] @ b[inner, columns], or += with `accumulate`.
// `a` has two strides, so it may be transposed.
static inline void multiply(float *c, int c_row, const float *a, int a_row, int a_inner, const float *b, int b_row,
                            int rows, int columns, int inner, int accumulate) {
    for (int row = 0; row < rows; row += TILE_ROWS)
        for (int column = 0; column < columns; column += 2 * LANES) {
            vector sums[TILE_ROWS][2];
            for (int r = 0; r < TILE_ROWS; r++)
                for (int v = 0; v < 2; v++)
                    sums[r][v] = accumulate ? ((vector *)(c + (row + r) * c_row + column))[v] : (vector){0};
            for (int i = 0; i < inner; i++) {
                const vector *right = (const vector *)(b + i * b_row + column);
                for (int r = 0; r < TILE_ROWS; r++)
                    for (int v = 0; v < 2; v++) sums[r][v] += a[(row + r) * a_row + i * a_inner] * right[v];
            }
            for (int r = 0; r < TILE_ROWS; r++)
                for (int v = 0; v < 2; v++) ((vector *)(c + (row + r) * c_row + column))[v] = sums[r][v];
        }
}

static inline void interleave_halves(float *restrict to, const float *restrict from) {
    for (int i = 0; i < 128; i++) to[2 * i] = from[i], to[2 * i + 1] = from[128 + i];
}

// Interleaving four times transposes a square of 16 by 16, in a form that the compiler vectorizes.
static inline void transpose(float *restrict to, int to_row, const float *restrict from, int rows, int width) {
    for (int row = 0; row < rows; row += 16)
        for (int column = 0; column < width; column += 16) {
            float square[256], other[256];
            for (int i = 0; i < 16; i++) memcpy(square + 16 * i, from + (row + i) * width + column, 64);
            for (int i = 0; i < 2; i++) interleave_halves(other, square), interleave_halves(square, other);
            for (int i = 0; i < 16; i++) memcpy(to + (column + i) * to_row + row, square + 16 * i, 64);
        }
}

enum { QUERY, KEY, VALUE, OUTPUT, GRAD_QUERY, GRAD_KEY, GRAD_VALUE, TENSORS };

// One head of one example, whose tokens start at `at` and are `stride` apart.
static int attend_one(void *const *tensors, int64_t at, int stride, int length, int width, float scale, int bf16) {
    // Rows of scores get a pitch that is not a power of two, or they would all compete for the same cache lines.
    int padded = (length + BLOCK - 1) / BLOCK * BLOCK, pitch = padded + 16, is_backward = tensors[GRAD_QUERY] != NULL;
    size_t size = (size_t)padded * width;
    float *memory = aligned_alloc(64, 4 * (TENSORS * size + 2 * (size_t)pitch * (width + BLOCK))), *local[TENSORS];
    if (!memory) return 0;
    float *keys_t = memory + TENSORS * size, *values_t = keys_t + pitch * width;
    float *weights = values_t + pitch * width, *grad_scores = weights + pitch * BLOCK;
    int first_output = is_backward ? GRAD_QUERY : OUTPUT, end = is_backward ? TENSORS : GRAD_QUERY;
    for (int t = 0; t < end; t++) {
        int loaded = t < first_output ? length : 0;
        local[t] = memory + t * size;
        for (int i = 0; i < loaded; i++) load(local[t] + i * width, tensors[t], at + (int64_t)i * stride, width, bf16);
        memset(local[t] + loaded * width, 0, 4 * (size - loaded * width));
    }
    for (size_t i = 0; i < size; i++) local[QUERY][i] *= scale;
    transpose(keys_t, pitch, local[KEY], padded, width);
    if (is_backward) transpose(values_t, pitch, local[VALUE], padded, width);

    for (int first = 0; first < length; first += BLOCK) {
        int rows = length - first < BLOCK ? (length - first + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS : BLOCK;
        int visible = first + rows, columns = first + BLOCK;
        float *queries = local[QUERY] + first * width, *output = local[OUTPUT] + first * width;
        multiply(weights, pitch, queries, width, 1, keys_t, pitch, rows, columns, width, 0);
        for (int row = 0; row < rows; row++) softmax(weights + row * pitch, first + row + 1, columns);
        if (!is_backward) {
            multiply(output, width, weights, pitch, 1, local[VALUE], width, rows, width, visible, 0);
            continue;
        }
        multiply(grad_scores, pitch, output, width, 1, values_t, pitch, rows, columns, width, 0);
        for (int row = 0; row < rows; row++) {
            float *weight = weights + row * pitch, *grad = grad_scores + row * pitch, mean = 0;
#pragma omp simd reduction(+ : mean)
            for (int i = 0; i < columns; i++) mean += weight[i] * grad[i];
            for (int i = 0; i < columns; i++) grad[i] = weight[i] * (grad[i] - mean);
        }
        multiply(local[GRAD_QUERY] + first * width, width, grad_scores, pitch, 1, local[KEY], width,
                 rows, width, visible, 0);
        multiply(local[GRAD_KEY], width, grad_scores, 1, pitch, queries, width, visible, width, rows, 1);
        multiply(local[GRAD_VALUE], width, weights, 1, pitch, output, width, visible, width, rows, 1);
    }
    if (is_backward)
        for (size_t i = 0; i < size; i++) local[GRAD_QUERY][i] *= scale;
    for (int t = first_output; t < end; t++)
        for (int i = 0; i < length; i++) store(tensors[t], at + (int64_t)i * stride, local[t] + i * width, width, bf16);
    free(memory);
    return 1;
}

// Causal attention within each example. The tensors are [tokens, heads, width], in the order of the enum above.
// Forward pass: the three GRAD_ tensors are NULL, and OUTPUT is written.
// Backward pass: OUTPUT holds the gradient of the output, and the three GRAD_ tensors are written.
int attend(void *const *tensors, const int32_t *bounds, int examples, int heads, int width, float scale, int bf16,
           int threads) {
    // An example's heads are adjacent in memory. With enough examples for all threads, one thread takes all its heads.
    int succeeded = 1, tasks_per_chunk = examples >= 16 * threads ? heads : 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic, tasks_per_chunk) reduction(& : succeeded)
    for (int task = 0; task < examples * heads; task++) {
        int start = bounds[task / heads], length = bounds[task / heads + 1] - start;
        int64_t at = ((int64_t)start * heads + task % heads) * width;
        if (length) succeeded &= attend_one(tensors, at, heads * width, length, width, scale, bf16);
    }
    return succeeded;
}
