// Vectors of floats in GCC's own notation, which compiles for AVX2 and AVX-512 alike.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __AVX512F__
constexpr int LANES = 16, REGISTERS = 32;
#else
constexpr int LANES = 8, REGISTERS = 16;
#endif
constexpr long WORTH_THREADS = 1 << 15;  // With fewer elements than this, starting threads costs more than it saves.

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE long parts(long total, long size) { return (total + size - 1) / size; }
INLINE Vec splat(float value) { return value - Vec{}; }

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
    Ints numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// `load` and `store` touch only the first `count` lanes' memory, and other lanes read as zero.
// `count` may be any number.
#ifdef __AVX512F__
INLINE __mmask16 first_lanes(long count) { return (1 << std::max(count, 0L)) - 1; }
INLINE Vec load(const float* from, long count = LANES) {
    return count >= LANES ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store(float* to, Vec vector, long count = LANES) {
    count >= LANES ? _mm512_storeu_ps(to, vector) : _mm512_mask_storeu_ps(to, first_lanes(count), vector);
}
INLINE Vec repeat_four(const float* from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }
#else
INLINE __m256i first_lanes(long count) { return (__m256i)(lane_numbers() < (int)count); }
INLINE Vec load(const float* from, long count = LANES) {
    return count >= LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store(float* to, Vec vector, long count = LANES) {
    count >= LANES ? _mm256_storeu_ps(to, vector) : _mm256_maskstore_ps(to, first_lanes(count), vector);
}
INLINE Vec repeat_four(const float* from) { return _mm256_broadcast_ps((const __m128*)from); }
#endif

// Return a vector in which each lane is the sum of its aligned run of `RUN` lanes.
template <int RUN>
INLINE Vec sum_runs(Vec vector) {
    UNROLL for (int step = 1; step < RUN; step *= 2) vector += __builtin_shuffle(vector, lane_numbers() ^ step);
    return vector;
}

INLINE float total(Vec vector) { return sum_runs<LANES>(vector)[0]; }

// Return exp(x) for x <= 0, to about one unit in the last place. NaN stays NaN. A result below 1e-26 becomes zero,
// since what is computed from such weights would be subnormal, and a hundred times slower.
INLINE Vec decay(Vec x) {
    constexpr float ROUND = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the lowest bits
    Vec shifted = x * 1.44269504f + ROUND, whole = shifted - ROUND;
    Vec rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // x - whole * ln 2, with ln 2 in two parts
    Vec series = splat(1.0f / 5040);
    UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = series * rest + term;
    return x < -60 ? Vec{} : series * (Vec)(((Ints)shifted + 127) << 23);
}

INLINE Vec sigmoid(Vec x) {
    Vec small = decay(x > 0 ? -x : x);
    return (x > 0 ? splat(1) : small) / (1 + small);
}

// Transpose a square of floats in place, by perfect shuffles.
INLINE void transpose(Vec (&rows)[LANES]) {
    const Ints low = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], low);
            next[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], low + LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}
