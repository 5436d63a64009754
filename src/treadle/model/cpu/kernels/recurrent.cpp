// The gated delta rule, a token at a time, and the short causal convolution that comes before it.
#include "vectors.h"

namespace {

// Each column of a head's state, [key_width, value_width], evolves alone. A strip of them stays in the L1 cache.
constexpr int STRIP = 2;  // vectors
constexpr long KEPT = 16;  // the backward pass keeps the state of every token in a run of this many

struct Strip {
    Vec v[STRIP];
};

struct Head {
    const float *query, *key, *value, *decay, *beta;
    long key_stride, value_stride, stride, width, left;  // `left` counts the head's columns from this strip on.

    INLINE Strip read(const float* from) const {
        Strip strip;
        UNROLL for (int v = 0; v < STRIP; v++) strip.v[v] = load(from + v * LANES, left - v * LANES);
        return strip;
    }
    INLINE void write(float* to, const Strip& strip) const {
        UNROLL for (int v = 0; v < STRIP; v++) store(to + v * LANES, strip.v[v], left - v * LANES);
    }

    // Return the sum over i of weights[i] * state[i].
    INLINE Strip mix(const Strip* state, const float* weights) const {
        Strip sums[4] = {};
        for (long i = 0; i < width; i += 4)
            UNROLL for (int j = 0; j < 4; j++)
                UNROLL for (int v = 0; v < STRIP; v++) sums[j].v[v] += state[i + j].v[v] * weights[i + j];
        UNROLL for (int v = 0; v < STRIP; v++) sums[0].v[v] += sums[1].v[v] + (sums[2].v[v] + sums[3].v[v]);
        return sums[0];
    }

    // Take token t: after = decay * before + key * beta * (value - key . decay * before). Return key . before.
    INLINE Strip step(long t, const Strip* before, Strip* after) const {
        const float *k = key + t * key_stride, a = decay[t * stride];
        Strip known = mix(before, k), change = read(value + t * value_stride);
        UNROLL for (int v = 0; v < STRIP; v++) change.v[v] = (change.v[v] - a * known.v[v]) * beta[t * stride];
        for (long i = 0; i < width; i++)
            UNROLL for (int v = 0; v < STRIP; v++) after[i].v[v] = before[i].v[v] * a + change.v[v] * k[i];
        return known;
    }
};

// Tensors are contiguous: [rows, length, heads, width], with `key_heads` for queries and keys.
struct Sizes {
    long rows, length, key_heads, heads, width, value_width;

    Head head(const float* const* inputs, long row, long head, long column) const {
        long at = row * length * heads + head, key_at = (row * length * key_heads + head / (heads / key_heads)) * width;
        return {inputs[0] + key_at, inputs[1] + key_at, inputs[2] + at * value_width + column, inputs[3] + at,
                inputs[4] + at,     key_heads * width,  heads * value_width,                   heads,
                width,              value_width - column};
    }
};

Strip* scratch(long size) {
    thread_local std::vector<Strip> memory;
    if (long(memory.size()) < size) memory.resize(size);
    return memory.data();
}

// While this lives, subnormal numbers are zero. A state that decays for long would otherwise be a hundred times slower.
struct FlushToZero {
    const unsigned before = _mm_getcsr();
    FlushToZero() { _mm_setcsr(before | 0x8040); }
    ~FlushToZero() { _mm_setcsr(before); }
};

// Add the total over the lanes of terms(i) to sums[i], for each i below `width`.
template <typename Terms>
INLINE void add_totals(float* sums, long width, Terms terms) {
    for (long i = 0; i < width; i += LANES) {
        Vec square[LANES];
        UNROLL for (int j = 0; j < LANES; j++) square[j] = i + j < width ? terms(i + j) : Vec{};
        const Ints even = lane_numbers() * 2;
        UNROLL for (int count = LANES / 2; count; count /= 2)
            UNROLL for (int j = 0; j < count; j++)
                square[j] = __builtin_shuffle(square[2 * j], square[2 * j + 1], even) +
                            __builtin_shuffle(square[2 * j], square[2 * j + 1], even + 1);
        store(sums + i, load(sums + i, width - i) + square[0], width - i);
    }
}

}  // namespace

// Run the gated delta rule from the state `first` to the state `last`. `first` may be null, for a state of zeros, or
// may be `last` itself. `inputs` are the queries, keys, values, decays and betas.
extern "C" void delta_rule(float* output, float* last, const float* first, const float* const* inputs,
                           const Sizes* sizes, float scale) {
    const auto [rows, length, key_heads, heads, width, value_width] = *sizes;
#pragma omp parallel for
    for (long item = 0; item < rows * heads; item++) {
        FlushToZero flushing;
        Strip* state = scratch(width);
        for (long column = 0; column < value_width; column += STRIP * LANES) {
            const Head head = sizes->head(inputs, item / heads, item % heads, column);
            const long at = item * width * value_width + column;
            for (long i = 0; i < width; i++) state[i] = first ? head.read(first + at + i * value_width) : Strip{};
            for (long t = 0; t < length; t++) {
                head.step(t, state, state);
                Strip out = head.mix(state, head.query + t * head.key_stride);
                UNROLL for (int v = 0; v < STRIP; v++) out.v[v] *= scale;
                head.write(output + (head.value - inputs[2]) + t * head.value_stride, out);
            }
            for (long i = 0; i < width; i++) head.write(last + at + i * value_width, state[i]);
        }
    }
}

// Add the gradients of the delta rule's inputs to `grads`, which must be zero at first. Those of queries and keys have
// all `heads`. `state_grad` holds the last state's gradient on entry, and the first state's on return.
extern "C" void delta_rule_backward(float* const* grads, float* state_grad, const float* upstream, const float* first,
                                    const float* const* inputs, const Sizes* sizes, float scale) {
    const auto [rows, length, key_heads, heads, width, value_width] = *sizes;
    const long runs = parts(length, KEPT);
#pragma omp parallel for
    for (long item = 0; item < rows * heads; item++) {
        FlushToZero flushing;
        Strip *grad = scratch((runs + KEPT + 2) * width), *states = grad + width, *starts = states + (KEPT + 1) * width;
        for (long column = 0; column < value_width; column += STRIP * LANES) {
            const Head head = sizes->head(inputs, item / heads, item % heads, column);
            const long at = item * width * value_width + column;
            for (long i = 0; i < width; i++) {
                states[i] = first ? head.read(first + at + i * value_width) : Strip{};
                grad[i] = head.read(state_grad + at + i * value_width);
            }
            for (long t = 0; t <= (runs - 1) * KEPT; t++) {
                if (t % KEPT == 0) std::copy_n(states, width, starts + t / KEPT * width);
                head.step(t, states, states);
            }
            for (long start = (runs - 1) * KEPT; start >= 0; start -= KEPT) {
                const long count = std::min(KEPT, length - start);
                Strip known[KEPT];
                std::copy_n(starts + start / KEPT * width, width, states);
                for (long j = 0; j < count; j++)
                    known[j] = head.step(start + j, states + j * width, states + (j + 1) * width);
                for (long j = count - 1; j >= 0; j--) {
                    const long t = start + j, place = head.beta - inputs[4] + t * heads;
                    const float *q = head.query + t * head.key_stride, *k = head.key + t * head.key_stride;
                    const float a = head.decay[t * heads], beta = head.beta[t * heads];
                    const Strip *before = states + j * width, *after = before + width;
                    const Strip value = head.read(head.value + t * head.value_stride);
                    Strip up = head.read(upstream + place * value_width + column), change, value_grad;
                    UNROLL for (int v = 0; v < STRIP; v++) up.v[v] *= scale;
                    add_totals(grads[0] + place * width, width, [&](long i) {
                        Vec sum{};
                        UNROLL for (int v = 0; v < STRIP; v++) {
                            sum += after[i].v[v] * up.v[v];
                            grad[i].v[v] += up.v[v] * q[i];
                        }
                        return sum;
                    });
                    const Strip change_grad = head.mix(grad, k);
                    Vec beta_grad{}, decay_grads[STRIP] = {};
                    UNROLL for (int v = 0; v < STRIP; v++) {
                        Vec error = value.v[v] - a * known[j].v[v];
                        change.v[v] = error * beta, value_grad.v[v] = change_grad.v[v] * beta;
                        beta_grad += change_grad.v[v] * error;
                    }
                    add_totals(grads[1] + place * width, width, [&](long i) {
                        Vec sum{};
                        UNROLL for (int v = 0; v < STRIP; v++) {
                            sum += grad[i].v[v] * change.v[v] - before[i].v[v] * (value_grad.v[v] * a);
                            Vec decayed_grad = grad[i].v[v] - value_grad.v[v] * k[i];
                            decay_grads[v] += decayed_grad * before[i].v[v];
                            grad[i].v[v] = decayed_grad * a;
                        }
                        return sum;
                    });
                    head.write(grads[2] + place * value_width + column, value_grad);
                    UNROLL for (int v = 0; v < STRIP; v++) grads[3][place] += total(decay_grads[v]);
                    grads[4][place] += total(beta_grad);
                }
            }
            for (long i = 0; i < width; i++) head.write(state_grad + at + i * value_width, grad[i]);
        }
    }
}

// Set out[row, t] to the sum over j of x[row, t + j] * weight[j], where x has `length + taps - 1` tokens of `width`.
extern "C" void convolve(float* out, const float* x, const float* weight, long rows, long length, long taps,
                         long width) {
#pragma omp parallel for if (rows * length * width >= WORTH_THREADS)
    for (long item = 0; item < rows * length; item++) {
        const float* from = x + (item + item / length * (taps - 1)) * width;
        for (long i = 0; i < width; i += LANES) {
            Vec sum{};
            for (long j = 0; j < taps; j++)
                sum += load(from + j * width + i, width - i) * load(weight + j * width + i, width - i);
            store(out + item * width + i, sum, width - i);
        }
    }
}
