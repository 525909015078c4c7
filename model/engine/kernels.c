// The layers of a transformer for x86 CPUs with AVX2. kernels.py compiles this at first use.
// Each output is summed in one fixed order, so a row's result does not depend on the rows beside it.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
// A tile of 6 rows by 16 outputs fills the registers.
enum { PANEL = 16, TILE_ROWS = 6, BLOCK_ROWS = 96 };

// With `scale`, the weights are int8: [panels, inputs / 2, 16, 2], and the real weight is centre + spread * weight * scale.
// Without it, they are floats: [panels, inputs, 16]. `bias` and `scale` are padded to whole panels.
typedef struct {
    const char *weights;
    const float *bias, *scale, *spread, *centre;
    int64_t inputs, outputs;
} Matrix;

typedef struct { float scale, shift; } RowScale;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE float lane_sum(__m256 v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    return (half[0] + half[1]) + (half[2] + half[3]);
}

INLINE float lane_max(__m256 v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

INLINE __m256 exp8(__m256 x) {
    x = _mm256_min_ps(_mm256_set1_ps(80), _mm256_max_ps(_mm256_set1_ps(-80), x));
    __m256 twos = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    __m256 tail = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
    __m256 power = (((tail * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return (__m256)_mm256_add_epi32((__m256i)power, _mm256_slli_epi32(_mm256_cvtps_epi32(twos), 23));
}

// 16-bit inputs cost as many multiplications as 8-bit ones, and keep a transformer's few huge activations exact.
static RowScale round_row(const Matrix *m, const float *x, int16_t *rounded) {
    __m256 largest = {0}, total = {0}, shift = {0};
    for (int64_t k = 0; k < m->inputs; k += 8) {
        __m256 value = _mm256_loadu_ps(x + k);
        __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.f), value * _mm256_loadu_ps(m->spread + k));
        largest = _mm256_max_ps(largest, size), total += size, shift += value * _mm256_loadu_ps(m->centre + k);
    }
    // The second bound keeps any sum of products within 32 bits.
    float scale = fmaxf(fmaxf(lane_max(largest) / 32767, lane_sum(total) * (127 / 2e9f)), 1e-30f), inverse = 1 / scale;
    for (int64_t k = 0; k < m->inputs; k += 8) {
        __m256i wide = _mm256_cvtps_epi32(_mm256_loadu_ps(x + k) * _mm256_loadu_ps(m->spread + k) * inverse);
        __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
        _mm_storeu_si128((__m128i *)(rounded + k), narrow);
    }
    return (RowScale){scale, lane_sum(shift)};
}

// One step takes four bytes of each row: one float, or two 16-bit numbers.
INLINE void step(const int rows, const int is_int8, const char *x[TILE_ROWS], int at, const char *weights,
                 __m256 sums[TILE_ROWS][2]) {
    __m256 w[2];
    UNROLLED for (int half = 0; half < 2; half++)
        w[half] = is_int8 ? (__m256)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)weights + half))
                          : _mm256_loadu_ps((const float *)weights + 8 * half);
    UNROLLED for (int row = 0; row < rows; row++) {
        __m256 input = _mm256_broadcast_ss((const float *)x[row] + at);
        UNROLLED for (int half = 0; half < 2; half++) {
            if (is_int8) {
                __m256i product = _mm256_madd_epi16((__m256i)input, (__m256i)w[half]);
                // Written out, since the compiler would otherwise reorder the sums and run out of registers.
                __asm__("vpaddd %1, %0, %0" : "+x"(sums[row][half]) : "x"(product));
            } else {
                sums[row][half] = _mm256_fmadd_ps(input, w[half], sums[row][half]);
            }
        }
    }
}

// Multiplies a few rows by one panel. It also prefetches a part of the next panel: `stride` bytes a step from `ahead`.
INLINE void tile(const int rows, const int is_int8, const char *x, int64_t steps, const char *weights,
                 const char *ahead, int64_t stride, __m256 out[TILE_ROWS][2]) {
    const int step_bytes = is_int8 ? 32 : 64;
    __m256 sums[TILE_ROWS][2] = {0};
    const char *inputs[TILE_ROWS], *end = weights + step_bytes * steps;
    UNROLLED for (int row = 0; row < rows; row++) inputs[row] = x + 4 * steps * row;
    for (; weights < end; weights += step_bytes * 8, ahead += stride * 8) {
        _mm_prefetch(ahead, _MM_HINT_T1);
        if (stride > 8) {
            UNROLLED for (int line = 1; line < step_bytes / 8; line++) _mm_prefetch(ahead + 64 * line, _MM_HINT_T1);
        }
        UNROLLED for (int at = 0; at < 8; at++) step(rows, is_int8, inputs, at, weights + step_bytes * at, sums);
        // Hidden from the compiler, which would turn these few pointers into more offsets than it has registers.
        UNROLLED for (int row = 0; row < rows; row++) __asm__("" : "=r"(inputs[row]) : "0"(inputs[row] + 4 * 8));
    }
    UNROLLED for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

INLINE void panel_product(const int is_int8, const Matrix *m, int64_t panel, const char *x, const RowScale *scales,
                          int64_t rows, float *y) {
    int64_t steps = is_int8 ? m->inputs / 2 : m->inputs, step_bytes = is_int8 ? 32 : 64, column = panel * PANEL;
    int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, stride = (step_bytes + tiles - 1) / tiles;
    const char *weights = m->weights + panel * steps * step_bytes, *ahead = weights + steps * step_bytes;
    for (int64_t first = 0, count; tiles; first += count, tiles--, ahead += stride * steps) {
        __m256 sums[TILE_ROWS][2];
        switch (count = (rows - first + tiles - 1) / tiles) {
#define CASE(n) case n: tile(n, is_int8, x + 4 * steps * first, steps, weights, ahead, stride, sums); break;
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        }
        for (int64_t row = 0; row < count; row++) {
            __m256 *sum = sums[row];
            for (int half = 0; half < 2; half++) {
                if (is_int8) {
                    __m256 scale = _mm256_loadu_ps(m->scale + column + 8 * half) * scales[first + row].scale;
                    sum[half] = _mm256_cvtepi32_ps((__m256i)sum[half]) * scale + scales[first + row].shift;
                }
                sum[half] += _mm256_loadu_ps(m->bias + column + 8 * half);
            }
            float *to = y + (first + row) * m->outputs + column;
            if (column + PANEL <= m->outputs) _mm256_storeu_ps(to, sum[0]), _mm256_storeu_ps(to + 8, sum[1]);
            else memcpy(to, sum, sizeof(float) * (m->outputs - column));
        }
    }
}

// x: [rows, inputs]; y: [rows, outputs]. Returns 1 if memory has run out.
int linear(const Matrix *m, const float *x, float *y, int64_t rows, int threads) {
    int64_t panels = (m->outputs + PANEL - 1) / PANEL, blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    int64_t chunk = 1 + panels / (4 * threads);
    RowScale *scales = m->scale ? malloc(rows * (sizeof(RowScale) + 2 * m->inputs) + 1) : NULL;
    if (m->scale && !scales) return 1;
    int16_t *rounded = scales ? (int16_t *)(scales + rows) : NULL;
#pragma omp parallel num_threads(threads) if (rows * m->inputs * m->outputs > 100000)
    {
        if (scales) {
#pragma omp for
            for (int64_t row = 0; row < rows; row++)
                scales[row] = round_row(m, x + row * m->inputs, rounded + row * m->inputs);
        }
#pragma omp for schedule(dynamic, chunk) nowait
        for (int64_t task = 0; task < blocks * panels; task++) {
            int64_t first = task / panels * BLOCK_ROWS, count = least(BLOCK_ROWS, rows - first), panel = task % panels;
            float *to = y + first * m->outputs;
            if (scales) panel_product(1, m, panel, (char *)(rounded + first * m->inputs), scales + first, count, to);
            else panel_product(0, m, panel, (const char *)(x + first * m->inputs), NULL, count, to);
        }
    }
    free(scales);
    return 0;
}

// x, y: [rows, width]. `width` is a multiple of 8.
void layer_norm(const float *weight, const float *bias, int64_t width, float epsilon, const float *x, float *y,
                int64_t rows, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 32)
    for (int64_t row = 0; row < rows; row++) {
        const float *in = x + row * width;
        __m256 total = {0}, squares = {0};
        for (int64_t k = 0; k < width; k += 8) total += _mm256_loadu_ps(in + k);
        float mean = lane_sum(total) / width;
        for (int64_t k = 0; k < width; k += 8)
            squares += (_mm256_loadu_ps(in + k) - mean) * (_mm256_loadu_ps(in + k) - mean);
        float inverse = 1 / sqrtf(lane_sum(squares) / width + epsilon);
        for (int64_t k = 0; k < width; k += 8) {
            __m256 normal = (_mm256_loadu_ps(in + k) - mean) * inverse;
            _mm256_storeu_ps(y + row * width + k, normal * _mm256_loadu_ps(weight + k) + _mm256_loadu_ps(bias + k));
        }
    }
}

// GELU by its tanh formula. `count` is a multiple of 8.
void tanh_gelu(const float *x, float *y, int64_t count, int threads) {
#pragma omp parallel for num_threads(threads) if (count > 16384)
    for (int64_t at = 0; at < count; at += 8) {
        __m256 v = _mm256_loadu_ps(x + at);
        _mm256_storeu_ps(y + at, v / (1 + exp8(-1.59576912f * (v + 0.044715f * v * v * v))));
    }
}

// One head's keys or values: [slots, width] numbers of `size` bytes, which is 4 or 2.
INLINE __m256 cached(const int size, const char *at) {
    return size == 4 ? _mm256_loadu_ps((const float *)at) : _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
}

typedef struct {
    const char *keys, *values;
    const int32_t *slots;
    int64_t length, width;
} Past;

// Writes the softmax's numerators, padded to a multiple of 8, and returns their sum. It also prefetches the values.
INLINE float weigh(const int size, Past past, const float *query, float scaling, float *weights) {
    __m256 best = _mm256_set1_ps(-INFINITY), total = {0};
    for (int64_t at = 0; at < past.length; at += 8) {
        const char *key[8];
        __m256 dots[8] = {0};
        UNROLLED for (int j = 0; j < 8; j++) {
            key[j] = past.keys + size * past.width * past.slots[least(at + j, past.length - 1)];
            for (int64_t line = 0; line < size * past.width; line += 64)
                _mm_prefetch(key[j] + (past.values - past.keys) + line, _MM_HINT_T0);
        }
        for (int64_t d = 0; d < past.width; d += 8) {
            __m256 asked = _mm256_loadu_ps(query + d);
            UNROLLED for (int j = 0; j < 8; j++) dots[j] += asked * cached(size, key[j] + size * d);
        }
        __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(dots[0], dots[1]), _mm256_hadd_ps(dots[2], dots[3]));
        __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(dots[4], dots[5]), _mm256_hadd_ps(dots[6], dots[7]));
        __m256 scores = (_mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31)) * scaling;
        _mm256_storeu_ps(weights + at, scores);
        best = _mm256_max_ps(best, scores);
    }
    float highest = lane_max(best);
    for (int64_t at = 0; at < past.length; at += 8) {
        __m256 is_real = _mm256_cmp_ps((__m256){0, 1, 2, 3, 4, 5, 6, 7}, _mm256_set1_ps(past.length - at), _CMP_LT_OQ);
        __m256 weight = _mm256_and_ps(is_real, exp8(_mm256_loadu_ps(weights + at) - highest));
        _mm256_storeu_ps(weights + at, weight);
        total += weight;
    }
    return lane_sum(total);
}

// The weighted sum of the values, for the 8 * `vectors` outputs that start at `d`.
INLINE void mix(const int size, const int vectors, Past past, int64_t d, const float *weights, float total,
                float *out) {
    __m256 sums[8] = {0};
    for (int64_t at = 0; at < past.length; at++) {
        const char *value = past.values + size * (past.width * past.slots[at] + d);
        UNROLLED for (int j = 0; j < vectors; j++) sums[j] += weights[at] * cached(size, value + size * 8 * j);
    }
    UNROLLED for (int j = 0; j < vectors; j++) _mm256_storeu_ps(out + d + 8 * j, sums[j] * (1 / total));
}

INLINE void attend_once(const int size, Past past, const float *query, float scaling, float *weights, float *out) {
    float total = weigh(size, past, query, scaling, weights);
    int64_t d = 0;
    for (; d + 64 <= past.width; d += 64) mix(size, 8, past, d, weights, total, out);
    for (; d + 32 <= past.width; d += 32) mix(size, 4, past, d, weights, total, out);
    for (; d + 16 <= past.width; d += 16) mix(size, 2, past, d, weights, total, out);
    for (; d < past.width; d += 8) mix(size, 1, past, d, weights, total, out);
}

// Token t attends to the slots table[starts[t] : ends[t]]. Its key and value are first written to the last of them.
// states: the queries, keys and values, each [heads, tokens, width] with a pair of `strides`.
// cache: [2, key_heads, slots, width]. out: [tokens, heads, width]. `width` is a multiple of 8.
int attend(const float *const states[3], const int64_t strides[6], char *cache, float *out, const int32_t *table,
           const int32_t *starts, const int32_t *ends, int64_t tokens, int64_t longest, int64_t heads,
           int64_t key_heads, int64_t slots, int64_t width, int64_t window, int64_t size, float scaling, int threads) {
    int64_t head_bytes = size * slots * width;
    int has_failed = 0;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(3)
        for (int64_t kind = 1; kind < 3; kind++)
            for (int64_t head = 0; head < key_heads; head++)
                for (int64_t t = 0; t < tokens; t++) {
                    const float *from = states[kind] + head * strides[2 * kind] + t * strides[2 * kind + 1];
                    char *to = cache + ((kind - 1) * key_heads + head) * head_bytes + size * width * table[ends[t] - 1];
                    if (size == 4) memcpy(to, from, size * width);
                    else for (int64_t d = 0; d < width; d += 8)
                        _mm_storeu_si128((__m128i *)(to + 2 * d), _mm256_cvtps_ph(_mm256_loadu_ps(from + d), 0));
                }
        float *weights = malloc(sizeof(float) * (longest + 8));
        if (!weights) has_failed = 1;
#pragma omp for collapse(2) schedule(dynamic, 1 + tokens / 2) nowait
        for (int64_t head = 0; head < heads; head++)
            for (int64_t t = 0; t < tokens; t++) {
                int64_t length = least(ends[t] - starts[t], window);
                const char *keys = cache + head / (heads / key_heads) * head_bytes;
                Past past = {keys, keys + key_heads * head_bytes, table + ends[t] - length, length, width};
                const float *query = states[0] + head * strides[0] + t * strides[1];
                float *to = out + (t * heads + head) * width;
                if (weights && size == 4) attend_once(4, past, query, scaling, weights, to);
                if (weights && size == 2) attend_once(2, past, query, scaling, weights, to);
            }
        free(weights);
    }
    return has_failed;
}
