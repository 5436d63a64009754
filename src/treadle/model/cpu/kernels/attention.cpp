// Flash attention (arXiv 2307.08691) in which each key is seen by one range of the queries. That describes a forest,
// and samples that share prefixes in a paged cache.
//
// The lanes of a vector are queries: neighbouring tokens, times the heads that share a key. Keys and values are only
// ever read one float at a time, so they are used where they lie, with no gather and no copy.
#include "vectors.h"

// model/attention/cpu_kernel.py fills these structs. A `Key` is one key of `KeyRanges` in model/attention/ranges.py.
struct Strided {
    float* data;
    long token, head;
    float* at(long t, long h) const { return data + t * token + h * head; }
};
struct Source {
    Strided keys, values;
};
struct Key {
    int32_t source, slot, first, until, position;
};
struct Shape {
    Strided query;
    const int32_t* positions;
    const Key* keys;
    long key_count, tokens, heads, group, width, value_width, window;
    Source sources[];
};

namespace {

constexpr int ROWS = REGISTERS / 4, WIDE = 3;  // a tile of sums fills three quarters of the registers
constexpr int BLOCK = 64;                      // keys

// Add left(i, k) * right[k * stride + v] to sums[i][v], for every k below `depth`.
template <int R, int V, class Left>
INLINE void multiply(Vec (&sums)[R][V], Left left, const Vec* right, long stride, long depth) {
    _Pragma("GCC unroll 8") for (long k = 0; k < depth; k++, right += stride) UNROLL for (int i = 0; i < R; i++) {
        Vec factor = splat(left(i, k));
        UNROLL for (int v = 0; v < V; v++) sums[i][v] += factor * right[v];
    }
}

// A block holds the next keys that any query of a tile sees. The last is repeated, so that ROWS may be read at once.
struct Block {
    long count = 0, next = 0, numbers[BLOCK];
    const float *keys[BLOCK + 2 * ROWS], *values[BLOCK + 2 * ROWS];
};

// A tile is V vectors of queries that share one key-value head. A "table" has V vectors for each feature or each key.
template <int V>
struct Tile {
    const Shape& shape;
    const long kv_head, start, lanes;
    Ints tokens[V], positions[V];
    int32_t heads[V * LANES], earliest = INT32_MAX;

    static long count(const Shape& shape) { return parts(shape.tokens * shape.group, V * LANES); }

    Tile(const Shape& shape, long kv_head, long number)
        : shape(shape), kv_head(kv_head), start(number * V * LANES),
          lanes(std::min<long>(V * LANES, shape.tokens * shape.group - start)) {
        for (long lane = 0; lane < V * LANES; lane++) {  // spare lanes repeat the last
            long query = start + std::min(lane, lanes - 1), token = query / shape.group;
            tokens[lane / LANES][lane % LANES] = token;
            positions[lane / LANES][lane % LANES] = shape.positions[token];
            heads[lane] = kv_head * shape.group + query % shape.group;
            earliest = std::min(earliest, shape.positions[token]);
        }
    }

    long token(long lane) const { return tokens[lane / LANES][lane % LANES]; }
    float* row(const Strided& array, long lane) const { return array.at(token(lane), heads[lane]); }

    void read(Vec* table, const Strided& array, long width, float factor) const {
        for (long v = 0; v < V; v++)
            for (long d = 0; d < width; d += LANES) {
                Vec square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) square[i] = load(row(array, v * LANES + i) + d, width - d);
                transpose(square);
                UNROLL for (int i = 0; i < LANES; i++) table[(d + i) * V + v] = square[i] * factor;
            }
    }

    void write(const Strided& array, const Vec* table, long width, const Vec (&factors)[V]) const {
        for (long v = 0; v < V; v++)
            for (long d = 0; d < width; d += LANES) {
                Vec square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) square[i] = table[(d + i) * V + v] * factors[v];
                transpose(square);
                for (long i = 0; i < std::min<long>(LANES, lanes - v * LANES); i++)
                    store(row(array, v * LANES + i) + d, square[i], width - d);
            }
    }

    bool advance(Block& block) const {
        long count = 0, number = block.next, first = token(0), last = token(lanes - 1);
        for (; number < shape.key_count && count < BLOCK; number++) {
            const Key& key = shape.keys[number];
            if (key.first > last || key.until <= first || earliest - key.position >= shape.window) continue;
            block.numbers[count] = number;
            block.keys[count] = shape.sources[key.source].keys.at(key.slot, kv_head);
            block.values[count++] = shape.sources[key.source].values.at(key.slot, kv_head);
        }
        for (long spare = count; count && spare < count + 2 * ROWS; spare++)
            block.keys[spare] = block.keys[count - 1], block.values[spare] = block.values[count - 1];
        block.count = count, block.next = number;
        return count;
    }

    INLINE Ints sees(const Key& key, int v) const {
        Ints near = positions[v] - key.position < int32_t(shape.window);
        return (tokens[v] >= key.first) & (tokens[v] < key.until) & near;
    }

    // Set out[j] to the dot product of rows[j] and the table, for each key j. Meanwhile, prefetch the next rows and
    // `soon[j]`, a little at a time.
    static void dots(Vec* out, const float* const* rows, long count, const Vec* table, long width,
                     const float* const* soon) {
        for (long j = 0; j < count; j += ROWS) {
            Vec sums[ROWS][V] = {};
            for (long d = 0; d < width; d += ROWS) {
                const float* const* wanted = d / ROWS % 2 ? soon + j : rows + j + ROWS;
                UNROLL for (int i = 0; i < ROWS; i++) __builtin_prefetch(wanted[i] + (d & -2 * ROWS));
                multiply(sums, [&](int i, long k) { return rows[j + i][d + k]; }, table + d * V, V, ROWS);
            }
            UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < V; v++) out[(j + i) * V + v] = sums[i][v];
        }
    }

    // Multiply table[d] by `kept`, and add rows[j][d] * weights[j] for each key j. ROWS must divide `width`.
    static void mix(Vec* table, const Vec (&kept)[V], const float* const* rows, long count, const Vec* weights,
                    long width) {
        for (long d = 0; d < width; d += ROWS, table += ROWS * V) {
            Vec sums[ROWS][V] = {};
            multiply(sums, [&](int i, long j) { return (rows[j] + d)[i]; }, weights, V, count);
            UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < V; v++)
                table[i * V + v] = table[i * V + v] * kept[v] + sums[i][v];
        }
    }

    // Add weights[j][q] * rows[q] to grads[j], for each key j and each query q. A row is `stride` vectors long.
    void spread(const Strided& grads, const Block& block, const Vec* weights, const Vec* rows, long stride,
                long width) const {
        for (long j = 0; j < block.count; j += ROWS)
            for (long d = 0; d < width; d += 2 * LANES) {
                Vec sums[ROWS][2] = {};
                const float* of_keys = (const float*)(weights + j * V);
                multiply(sums, [&](int i, long q) { return of_keys[i * V * LANES + q]; }, rows + d / LANES, stride,
                         lanes);
                UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < 2; v++) {
                    if (j + i >= block.count) continue;
                    float* to = grads.at(block.numbers[j + i], kv_head) + d + v * LANES;
                    long left = width - d - v * LANES;
                    store(to, load(to, left) + sums[i][v], left);
                }
            }
    }
};

// Return this thread's memory for `count` tables, the first of them zeroed, and set `size` to the length of one.
Vec* tables(const Shape& shape, long vectors, long count, long& size) {
    static thread_local std::vector<Vec> buffer;
    size = vectors * parts(std::max(shape.width, shape.value_width), 2 * LANES) * 2 * LANES;
    buffer.resize(std::max<size_t>(buffer.size(), count * size));
    std::fill_n(buffer.begin(), size, Vec{});
    return buffer.data();
}

template <int V>
void forward(const Tile<V>& tile, const Strided& output, const Strided& log_masses, float scale) {
    const Shape& shape = tile.shape;
    long size;
    Vec *sums = tables(shape, V, 2, size), *queries = sums + size;
    Vec scores[BLOCK * V], top[V], mass[V] = {}, kept[V];
    std::fill_n(top, V, splat(-3e38f));
    tile.read(queries, shape.query, shape.width, scale);
    for (Block block; tile.advance(block);) {
        tile.dots(scores, block.keys, block.count, queries, shape.width, block.values);
        for (int v = 0; v < V; v++) {
            Vec highest = top[v], added{};
            for (long j = 0; j < block.count; j++) {
                Vec& score = scores[j * V + v];
                score = tile.sees(shape.keys[block.numbers[j]], v) ? score : splat(-INFINITY);
                highest = larger(highest, score);
            }
            for (long j = 0; j < block.count; j++) added += scores[j * V + v] = decay(scores[j * V + v] - highest);
            kept[v] = decay(top[v] - highest);
            top[v] = highest, mass[v] = mass[v] * kept[v] + added;
        }
        tile.mix(sums, kept, block.values, block.count, scores, shape.value_width);
    }
    for (int v = 0; v < V; v++) kept[v] = 1 / mass[v];
    tile.write(output, sums, shape.value_width, kept);
    for (long lane = 0; log_masses.data && lane < tile.lanes; lane++)
        *tile.row(log_masses, lane) = top[lane / LANES][lane % LANES] + std::log(mass[lane / LANES][lane % LANES]);
}

template <int V>
void forward_all(const Shape& shape, float* output, float* log_masses, float scale) {
    const long tiles = Tile<V>::count(shape), kv_heads = shape.heads / shape.group;
#pragma omp parallel for schedule(dynamic)
    for (long item = 0; item < kv_heads * tiles; item++)
        forward(Tile<V>(shape, item / tiles, item % tiles),
                {output, shape.heads * shape.value_width, shape.value_width},
                {log_masses, shape.heads, 1}, scale);
}

struct Backward {
    Strided query_grad, key_grads, value_grads, upstream, output, log_masses;
};

void backward(const Tile<WIDE>& tile, const Backward& arrays, float scale) {
    constexpr int V = WIDE;
    const Shape& shape = tile.shape;
    long size;
    Vec *query_grads = tables(shape, V, 6, size), *queries = query_grads + size, *upstream = queries + size;
    Vec *outputs = upstream + size, *query_rows = outputs + size, *upstream_rows = query_rows + size;
    Vec weights[BLOCK * V], slopes[BLOCK * V], log_mass[V], mean[V] = {}, ones[V], scales[V];
    std::fill_n(ones, V, splat(1)), std::fill_n(scales, V, splat(scale));
    tile.read(queries, shape.query, shape.width, scale);
    tile.read(upstream, arrays.upstream, shape.value_width, 1);
    tile.read(outputs, arrays.output, shape.value_width, 1);
    for (long d = 0; d < shape.value_width; d++)
        UNROLL for (int v = 0; v < V; v++) mean[v] += upstream[d * V + v] * outputs[d * V + v];
    const long stride = size / (V * LANES);
    for (long lane = 0; lane < V * LANES; lane++) {
        log_mass[lane / LANES][lane % LANES] = *tile.row(arrays.log_masses, lane);
        for (long i = 0, d = 0; i < stride; i++, d += LANES) {
            query_rows[lane * stride + i] = load(tile.row(shape.query, lane) + d, shape.width - d) * scale;
            upstream_rows[lane * stride + i] = load(tile.row(arrays.upstream, lane) + d, shape.value_width - d);
        }
    }
    for (Block block; tile.advance(block);) {
        tile.dots(weights, block.keys, block.count, queries, shape.width, block.values);
        tile.dots(slopes, block.values, block.count, upstream, shape.value_width, block.keys);
        for (long j = 0; j < block.count; j++) {
            for (const Strided* grads : {&arrays.key_grads, &arrays.value_grads})
                for (long d = 0; d < shape.width; d += 16)
                    __builtin_prefetch(grads->at(block.numbers[j], tile.kv_head) + d, 1, 2);
            UNROLL for (int v = 0; v < V; v++) {
                Vec &weight = weights[j * V + v], &slope = slopes[j * V + v];
                weight = decay(tile.sees(shape.keys[block.numbers[j]], v) ? weight - log_mass[v] : splat(-INFINITY));
                slope = weight * (slope - mean[v]);
            }
        }
        tile.mix(query_grads, ones, block.keys, block.count, slopes, shape.width);
        tile.spread(arrays.key_grads, block, slopes, query_rows, stride, shape.width);
        tile.spread(arrays.value_grads, block, weights, upstream_rows, stride, shape.value_width);
    }
    tile.write(arrays.query_grad, query_grads, shape.width, scales);
}

}  // namespace

// Write attention's `output`, [tokens, heads, value_width]. Unless `log_masses` is null, it gets the log-sum-exp of
// each query's scores, [tokens, heads]. `narrow` tiles are faster where neighbouring tokens see different keys, as they
// do in decoding.
extern "C" void attend(float* output, float* log_masses, const Shape* shape, float scale, long narrow) {
    (narrow ? forward_all<1> : forward_all<WIDE>)(*shape, output, log_masses, scale);
}

// Write attention's gradients. `grads` is [shares, keys, kv_heads, width + value_width], and must be zero at first.
// The tiles are dealt into shares. Each share adds to its own part, so the order of the sums never depends on timing.
extern "C" void attend_backward(float* query_grad, float* grads, float* upstream, float* output, float* log_masses,
                                const Shape* shape, float scale, long shares) {
    const long heads = shape->heads, kv_heads = heads / shape->group, width = shape->width, value = shape->value_width;
#pragma omp parallel for schedule(dynamic)
    for (long item = 0; item < kv_heads * shares; item++) {
        const long share = item % shares, both = width + value;
        float* own = grads + share * shape->key_count * kv_heads * both;
        const Backward arrays{{query_grad, heads * width, width},     {own, kv_heads * both, both},
                              {own + width, kv_heads * both, both},   {upstream, heads * value, value},
                              {output, heads * value, value},         {log_masses, heads, 1}};
        for (long number = share; number < Tile<WIDE>::count(*shape); number += shares)
            backward(Tile<WIDE>(*shape, item / shares, number), arrays, scale);
    }
}
