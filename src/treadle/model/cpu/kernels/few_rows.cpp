// A linear layer on a few rows, which runs at the speed of memory: the weights are read once, where they lie.
//
// A vector holds four neighbouring inputs of LANES / 4 rows, and meets the same four weights, repeated. So one load of
// weights feeds several multiplications, and a row's result does not depend on the other rows.
#include <cpuid.h>

#include "vectors.h"

namespace {

constexpr int ROWS_A_VECTOR = LANES / 4, STREAMS = 4, MOST_VECTORS = REGISTERS == 32 ? 4 : 3;

struct Layer {
    const float *weight, *bias;
    long outputs, inputs;
};

// Most CPUs read memory fastest in several streams. AMD's from Zen 5 on are a quarter faster with one, which is fetched
// far ahead and kept out of the outer caches. The results are the same.
bool prefers_one_stream() {
    unsigned version, unused;
    __cpuid(1, version, unused, unused, unused);
    return __builtin_cpu_is("amd") && (version >> 8 & 15) + (version >> 20 & 255) >= 26;
}

// Compute the output features `first`, `first + gap` and so on, for up to VECTORS * ROWS_A_VECTOR rows.
template <int VECTORS, bool ONE_STREAM>
void tile(const Layer& layer, long first, long gap, const Vec* packed, long stride, float* out, long rows) {
    Vec sums[STREAMS][VECTORS] = {};
    const float* weights[STREAMS];
    UNROLL for (int i = 0; i < STREAMS; i++)
        weights[i] = layer.weight + std::min(first + i * gap, layer.outputs - 1) * layer.inputs;
    for (long k = 0; k < layer.inputs; k += 4, packed += stride) {
        if (ONE_STREAM) __builtin_prefetch(weights[0] + k * STREAMS + 4096, 0, 0);
        else __builtin_prefetch(weights[0] + k / 4 % STREAMS * gap * layer.inputs + k + 128);
        Vec inputs[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            inputs[v] = packed[v];
            asm("" : "+v"(inputs[v]));  // Keep it in a register, or GCC loads it again for each stream.
        }
        UNROLL for (int i = 0; i < STREAMS; i++) {
            Vec four = repeat_four(weights[i] + k);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] += four * inputs[v];
        }
    }
    UNROLL for (int i = 0; i < STREAMS; i++) {
        long feature = first + i * gap;
        if (feature >= layer.outputs) break;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            Vec result = sum_runs<4>(sums[i][v]) + (layer.bias ? layer.bias[feature] : 0);
            UNROLL for (int r = 0; r < ROWS_A_VECTOR; r++)
                if (long row = v * ROWS_A_VECTOR + r; row < rows) out[row * layer.outputs + feature] = result[4 * r];
        }
    }
}

template <bool ONE_STREAM>
constexpr decltype(&tile<1, true>) TILES[] = {tile<1, ONE_STREAM>, tile<2, ONE_STREAM>, tile<3, ONE_STREAM>,
                                              tile<MOST_VECTORS, ONE_STREAM>};

}  // namespace

// Set out[rows, outputs] to x[rows, inputs] @ weight[outputs, inputs].T + bias. `inputs` must be a multiple of 4.
extern "C" void few_rows(float* out, const float* x, const float* weight, const float* bias, long rows, long outputs,
                         long inputs) {
    const Layer layer{weight, bias, outputs, inputs};
    const long vectors = parts(rows, ROWS_A_VECTOR), tiles = parts(outputs, STREAMS);
    static const bool one_stream = prefers_one_stream();
#pragma omp parallel if (outputs * inputs >= WORTH_THREADS)
    {
        static thread_local std::vector<Vec> buffer;
        buffer.resize(std::max<size_t>(buffer.size(), vectors * inputs / 4));
        Vec* packed = buffer.data();
        for (long k = 0; k < inputs; k += 4)
            for (long row = 0; row < vectors * ROWS_A_VECTOR; row++)
                std::memcpy((float*)packed + k * vectors * ROWS_A_VECTOR + 4 * row,
                            x + std::min(row, rows - 1) * inputs + k, 4 * sizeof(float));
#pragma omp for schedule(static) nowait
        for (long n = 0; n < tiles; n++)
            for (long v = 0; v < vectors; v += MOST_VECTORS) {
                long row = v * ROWS_A_VECTOR, count = std::min<long>(vectors - v, MOST_VECTORS);
                float* to = out + row * outputs;
                if (one_stream) TILES<true>[count - 1](layer, n * STREAMS, 1, packed + v, vectors, to, rows - row);
                else TILES<false>[count - 1](layer, n, tiles, packed + v, vectors, to, rows - row);
            }
    }
}
