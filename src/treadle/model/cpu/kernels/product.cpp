// A matrix product in cache-sized blocks. A thread keeps a block of the right factor in its L2 cache, and multiplies it
// by one strip of the left factor after another.
//
// The order of each sum depends on the inner size alone, so neither the thread count nor other rows change a result.
#include <numeric>

#include "vectors.h"

namespace product_parts {

// A tile of the result stays in registers. It is STRIP rows by PANEL columns.
constexpr long STRIP = REGISTERS == 32 ? 12 : 6, PANEL = 2 * LANES;
constexpr long BLOCK_ROWS = 48, BLOCK_COLUMNS = 576, BLOCK_DEPTH = 192;

// `across` is the stride between a left factor's rows, or a right factor's columns. One of the two strides is 1.
struct Factor {
    const float* data;
    long across, along;

    Factor from(long line, long k) const { return {data + line * across + k * along, across, along}; }
};

// Copy `lines` by `depth` into groups of WIDTH lines. In a group, the lines' values for one k lie together.
template <long WIDTH>
void pack(float* to, Factor factor, long lines, long depth) {
    if (factor.across == 1) {
        for (long k = 0; k < depth; k++) {
            const float* from = factor.from(0, k).data;
            for (long line = 0; line < lines; line += 16) __builtin_prefetch(from + 8 * factor.along + line);
            for (long group = 0; group < lines; group += WIDTH)
                UNROLL for (long i = 0; i < WIDTH; i += LANES)
                    store(to + group * depth + k * WIDTH + i, load(from + group + i, lines - group - i), WIDTH - i);
        }
        return;
    }
    constexpr long AT_ONCE = std::min<long>(WIDTH, LANES);
    for (long group = 0; group < lines; group += WIDTH)
        for (long i = 0; i < WIDTH; i += LANES)
            for (long k = 0; k < depth; k += LANES) {
                Vec square[LANES] = {};
                UNROLL for (long j = 0; j < AT_ONCE; j++) {
                    const float* from = factor.from(std::min(group + i + j, lines - 1), k).data;
                    __builtin_prefetch(from + AT_ONCE * factor.across, 0, 2);
                    square[j] = load(from, depth - k);
                }
                transpose(square);
                UNROLL for (long j = 0; j < LANES; j++)
                    if (k + j < depth) store(to + group * depth + (k + j) * WIDTH + i, square[j], WIDTH - i);
            }
}

void tile(float* out, long stride, long rows, long columns, const float* strip, const Vec* panel, long depth,
          bool add) {
    for (long row = 0; row < std::min(rows, STRIP); row++)
        UNROLL for (long column : {0L, PANEL / 2, PANEL - 1}) __builtin_prefetch(out + row * stride + column, 1, 2);
    Vec sums[STRIP][2] = {};
#pragma GCC unroll 4
    for (long k = 0; k < depth; k++, strip += STRIP, panel += 2)
        UNROLL for (long row = 0; row < STRIP; row++)
            UNROLL for (long v = 0; v < 2; v++) sums[row][v] += strip[row] * panel[v];
    UNROLL for (long row = 0; row < STRIP; row++)
        UNROLL for (long v = 0; v < 2; v++) {
            float* place = out + row * stride + v * LANES;
            long count = columns - v * LANES;
            if (row < rows) store(place, add ? load(place, count) + sums[row][v] : sums[row][v], count);
        }
}

// Compute one block of the result, which has at most BLOCK_COLUMNS columns.
void block(float* out, long stride, Factor left, Factor right, long rows, long columns, long inner, bool add) {
    static thread_local std::vector<Vec> buffer((BLOCK_COLUMNS + BLOCK_ROWS) * BLOCK_DEPTH / LANES);
    float *panels = (float*)buffer.data(), *strips = panels + BLOCK_COLUMNS * BLOCK_DEPTH;
    for (long k = 0, step = parts(inner, parts(inner, BLOCK_DEPTH)); k < inner; k += step) {
        long depth = std::min(step, inner - k);
        pack<PANEL>(panels, right.from(0, k), columns, depth);
        for (long top = 0; top < rows; top += BLOCK_ROWS) {
            long height = std::min(BLOCK_ROWS, rows - top);
            pack<STRIP>(strips, left.from(top, k), height, depth);
            for (long row = 0; row < height; row += STRIP)
                for (long column = 0; column < columns; column += PANEL)
                    tile(out + (top + row) * stride + column, stride, height - row, columns - column,
                         strips + row * depth, (const Vec*)(panels + column * depth), depth, add || k);
        }
    }
}

}  // namespace product_parts

// Write left[rows, inner] @ right[inner, columns] into `out`, or with `add`, add it to `out`. No size may be zero.
extern "C" void product(float* out, const float* left, long left_row, long left_inner, const float* right,
                        long right_inner, long right_column, long rows, long columns, long inner, long add) {
    using namespace product_parts;
    const Factor a{left, left_row, left_inner}, b{right, right_column, right_inner};
#pragma omp parallel if (rows * columns * inner >= 32 * WORTH_THREADS)
    {
        // If there are few blocks of columns, they are also cut by rows, so that the threads get equal shares.
        const long threads = omp_get_num_threads(), wide = parts(columns, BLOCK_COLUMNS);
        const long high = wide < 8 * threads ? threads / std::gcd(wide, threads) : 1;
        const long panels = parts(columns, PANEL), strips = parts(rows, STRIP);
#pragma omp for schedule(dynamic) nowait
        for (long share = 0; share < wide * high; share++) {
            long i = share % high, top = strips * i / high * STRIP, bottom = strips * (i + 1) / high * STRIP;
            long j = share / high, first = panels * j / wide * PANEL, last = panels * (j + 1) / wide * PANEL;
            if (top < bottom)
                block(out + top * columns + first, columns, a.from(top, 0), b.from(first, 0),
                      std::min(bottom, rows) - top, std::min(last, columns) - first, inner, add);
        }
    }
}
