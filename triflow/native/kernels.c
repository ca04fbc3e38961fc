/* A block of rows goes through a whole network, or a whole flow, before the next one starts.
 * In a block, feature i of all rows is the VECTORS vectors from i * VECTORS on. */

#include <math.h>
#include <omp.h>
#include <string.h>

#include "vectors.h"

#include "mixture.h"
#include "stretch.h"

typedef struct { /* mirrors _Networks in networks.py */
    long depth, widest, features;
    const long *sizes, *visible;
    const float **weights, **biases;
    double bypass;
} Networks;

static void layer(const float *weights, const float *biases, long stride, long inputs, long outputs,
                  const Floats *x, Floats *y) {
    for (long first = 0; first < outputs; first += 4) {
        Floats sums[4][VECTORS];
        long units[4];
        for (int u = 0; u < 4; u++) {
            units[u] = first + u < outputs ? first + u : outputs - 1;
            for (int v = 0; v < VECTORS; v++) sums[u][v] = all(biases[units[u]]);
        }
        for (long i = 0; i < inputs; i++) {
            Floats own[VECTORS];
            for (int v = 0; v < VECTORS; v++) {
                Floats value = x[i * VECTORS + v];
                IN_REGISTER(value);
                own[v] = value;
            }
            for (int u = 0; u < 4; u++)
                for (int v = 0; v < VECTORS; v++) sums[u][v] += weights[units[u] * stride + i] * own[v];
        }
        for (int u = 0; u < 4; u++)
            for (int v = 0; v < VECTORS; v++) y[units[u] * VECTORS + v] = sums[u][v];
    }
}

/* The outputs, which are in `room`: two blocks of the widest layer. */
static Floats *network(const Networks *n, long stage, const Floats *x, Floats *room) {
    Floats *y = room, bypass[VECTORS];
    for (long k = 0; k < n->depth; k++, x = y) {
        long before = n->sizes[k], after = n->sizes[k + 1];
        y = room + k % 2 * n->widest * VECTORS;
        layer(n->weights[k] + stage * after * before, n->biases[k] + stage * after, before,
              k ? before : n->visible[stage], after, x, y);
        if (!k) memcpy(bypass, y, sizeof bypass);
        if (k + 1 == n->depth) break;
#pragma GCC unroll 4
        for (long i = 0; i < after * VECTORS; i++) y[i] /= 1 + two_to(y[i] * -LOG2_E);
    }
    for (int v = 0; v < VECTORS; v++) y[v] += (float)n->bypass * bypass[v];
    return y;
}

/* Between a matrix (features, rows) and the block from row `start`, which may be the short last. */
INLINE void load(void *block, const void *matrix, long features, long rows, long start, long size) {
    for (long i = 0; i < features; i++) {
        char *to = (char *)block + i * ROWS * size;
        const char *from = (const char *)matrix + (i * rows + start) * size;
        if (start + ROWS <= rows) memcpy(to, from, ROWS * size);
        else memcpy(memset(to, 0, ROWS * size), from, (rows - start) * size);
    }
}

INLINE void store(void *matrix, const void *block, long features, long rows, long start, long size) {
    for (long i = 0; i < features; i++) {
        char *to = (char *)matrix + (i * rows + start) * size;
        const char *from = (const char *)block + i * ROWS * size;
        if (start + ROWS <= rows) memcpy(to, from, ROWS * size);
        else memcpy(to, from, (rows - start) * size);
    }
}

/* One network's outputs. */
void run_network(const Networks *n, long threads, float *scratch, long each, long rows, long stage,
                 const float *inputs, float *outputs) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 8)
    for (long start = 0; start < rows; start += ROWS) {
        Floats *room = (Floats *)(scratch + each * omp_get_thread_num());
        Floats *x = room + 2 * n->widest * VECTORS;
        load(x, inputs, n->visible[stage], rows, start, 4);
        store(outputs, network(n, stage, x, room), n->sizes[n->depth], rows, start, 4);
    }
}

INLINE double bound(double x, double limit) {
    x = x > 100 * limit ? 100 * limit : x < -100 * limit ? -100 * limit : x;
    double square = x * x * (1 / (limit * limit)), fourth = square * square;
    return x / sqrt(sqrt(sqrt(1 + fourth * fourth)));
}

/* As features.describe. */
INLINE void describe(const double *bounded, const float *residual, long waves, double limit, Floats *x) {
    float *plain = (float *)x;
#pragma omp simd
    for (int r = 0; r < ROWS; r++) plain[r] = bounded[r], plain[ROWS + r] = bound(residual[r], limit);
    for (long w = 0; w < waves; w++)
        for (int v = 0; v < VECTORS; v++) {
            Floats sine, cosine;
            sine_and_cosine(x[v] * (float)(1 << w), &sine, &cosine);
            x[(2 + w) * VECTORS + v] = sine * (1 / sqrtf(1 << w));
            x[(2 + waves + w) * VECTORS + v] = cosine * (1 / sqrtf(1 << w));
        }
}

/* Each network serves a group of blocks in turn, so that its weights are fetched once for all. */
#define GROUP (8 * ROWS)
#define EACH_BLOCK for (long b = 0, start = group; b < 8 && start < rows; b++, start += ROWS)

enum Mode { SCORE, INVERT, DRAW };

/* One pass through a dense flow of mixtures. `regression` is square, with the context first.
 * SCORE replaces the levels in `values` by their residuals' log densities. INVERT writes the levels
 * that have `log_odds`. So does DRAW, within the components that the uniform `picks` choose. */
void run_flow(const Networks *n, long threads, float *scratch, long each, long rows, long mode,
              long context, long stages, const Limits *limits, const double *regression,
              const double *spread, const double *stretches, const double *known,
              const float *known_inputs, const float *log_odds, const float *picks, double *values) {
    long columns = context + stages, count = n->sizes[n->depth] / 3;
    long width = columns * n->features * VECTORS;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long group = 0; group < rows; group += GROUP) {
        Floats *room = (Floats *)(scratch + each * omp_get_thread_num());
        const Limits l = *limits;
        Floats *constant = room + 2 * n->widest * VECTORS, *inputs = constant + n->widest * VECTORS;
        Floats given[VECTORS], u[VECTORS], out[VECTORS];
        double *earlier = (double *)(inputs + 8 * width), prediction[ROWS], level[ROWS];
        EACH_BLOCK {
            load(earlier + b * columns * ROWS, known, context, rows, start, 8);
            load(inputs + b * width, known_inputs, context * n->features, rows, start, 4);
        }
        for (long s = 0, place = context; s < stages; s++, place++)
            EACH_BLOCK {
                /* A network that sees nothing gives every block the same outputs. */
                Floats *x = inputs + b * width;
                long size = n->sizes[n->depth] * sizeof out;
                Floats *outputs = place || !b ? network(n, s, x, room) : memcpy(room, constant, size);
                if (!place && !b) memcpy(constant, outputs, size);
                double *bounded = earlier + b * columns * ROWS;
                const double *table = stretches + s * STRETCH_SIZE;
                double result[ROWS] = {0};
                float residual[ROWS];
                int outer = 0;
                memset(prediction, 0, sizeof prediction);
                for (long j = 0; j < place; j++)
                    for (int r = 0; r < ROWS; r++)
                        prediction[r] += regression[place * columns + j] * bounded[j * ROWS + r];
                if (mode == SCORE) {
                    load(level, values + s * rows, 1, rows, start, 8);
                    for (int r = 0; r < ROWS; r++) {
                        residual[r] = (level[r] - prediction[r]) / spread[place];
                        outer |= is_outer(level[r], table);
                    }
                    memcpy(given, residual, sizeof given);
                    for (int r = 0; outer && r < ROWS; r++)
                        if (is_outer(level[r], table))
                            ((float *)given)[r] = (stretched(level[r], table, result + r) - prediction[r]) / spread[place];
                } else
                    load(given, log_odds + s * rows, 1, rows, start, 4);
                if (mode == DRAW) load(u, picks + s * rows, 1, rows, start, 4);

                for (int v = 0; v < VECTORS; v++) {
                    Floats location = outputs[v], *mixture = outputs + 2 * VECTORS + v;
                    Floats stretch = squash(outputs[VECTORS + v], l.scale_low, l.scale_high);
                    if (mode == SCORE) {
                        Floats y = (given[v] - location) * exp_of(-stretch);
                        out[v] = log_density(mixture, count, y, l) - stretch;
                    } else {
                        Floats y = mode == DRAW ? pick(mixture, count, given[v], u[v], l)
                                                : solve(mixture, count, given[v], l);
                        out[v] = location + exp_of(stretch) * y;
                    }
                }

                if (mode == SCORE)
                    for (int r = 0; r < ROWS; r++) result[r] += ((float *)out)[r];
                else {
                    memcpy(residual, out, sizeof out);
                    for (int r = 0; r < ROWS; r++) {
                        level[r] = prediction[r] + spread[place] * residual[r];
                        outer |= is_outer(level[r], table);
                    }
                    for (int r = 0; outer && r < ROWS; r++)
                        if (is_outer(level[r], table)) {
                            level[r] = unstretched(level[r], table);
                            residual[r] = (level[r] - prediction[r]) / spread[place];
                        }
                    memcpy(result, level, sizeof level);
                }
                store(values + s * rows, result, 1, rows, start, 8);
#pragma omp simd
                for (int r = 0; r < ROWS; r++) bounded[place * ROWS + r] = bound(level[r], l.level);
                describe(bounded + place * ROWS, residual, n->features / 2 - 1, l.level,
                         x + place * n->features * VECTORS);
            }
    }
}

/* Mixture.log_density of y (values, stages, rows), for parameters with these strides. With `pulls`,
 * the gradient in the result, `out` gets the gradient in y and `slopes` that in the parameters. */
void run_mixture(long threads, long values, long stages, long rows, long count, const Limits *limits,
                 const float *parameters, long by_parameter, long by_stage, const float *y,
                 const float *pulls, float *out, float *slopes) {
#pragma omp parallel for num_threads(threads) collapse(2)
    for (long s = 0; s < stages; s++)
        for (long start = 0; start < rows; start += LANES) {
            const Limits l = *limits;
            const long used = rows - start;
            Floats p[3 * count], sums[3 * count], rates[count], bends[count], terms[count];
            Floats offsets[count], z[count], tails[count], top = all(-INFINITY), total = {0};
            Floats *shares = p, *centres = p + count;
            for (long i = 0; i < 3 * count; i++)
                p[i] = fetch(parameters + i * by_parameter + s * by_stage + start, used), sums[i] = all(0);
            for (long k = 0; k < count; k++) top = most(top, p[k]);
            for (long k = 0; k < count; k++) {
                Floats squashed = squash(p[2 * count + k], l.component_low, l.component_high);
                bends[k] = (1 - squashed / (float)l.component_low) * (1 - squashed / (float)l.component_high);
                offsets[k] = p[k] - top - (squashed + (float)l.component_base);
                rates[k] = exp_of(-(squashed + (float)l.component_base));
                total += shares[k] = exp_of(p[k] - top);
            }
            for (long at = s * rows + start; at < values * stages * rows; at += stages * rows) {
                Floats own = fetch(y + at, used), highest = all(-INFINITY), sum = {0}, by_y = {0};
                for (long k = 0; k < count; k++) {
                    z[k] = (own - centres[k]) * rates[k];
                    highest = most(highest, terms[k] = offsets[k] - size_of(z[k]));
                }
                for (long k = 0; k < count; k++) {
                    tails[k] = sigmoid(size_of(z[k]));
                    sum += terms[k] = exp_of(terms[k] - highest) * tails[k] * tails[k];
                }
                if (!pulls) {
                    put(out + at, log_of(sum / total) + highest, used);
                    continue;
                }
                Floats pull = fetch(pulls + at, used), by_sum = pull / sum, by_total = pull / total;
                for (long k = 0; k < count; k++) {
                    /* A share too small to matter would make subnormal numbers, which are slow. */
                    Floats claim = where(terms[k] > 1e-15f, terms[k], all(0)) * by_sum;
                    Floats fall = claim * (2 * tails[k] - 1), push = where(z[k] > 0, fall, -fall) * rates[k];
                    sums[k] += claim - most(shares[k], all(1e-15f)) * by_total;
                    sums[count + k] += push, by_y -= push;
                    sums[2 * count + k] += (fall * size_of(z[k]) - claim) * bends[k];
                }
                put(out + at, by_y, used);
            }
            for (long i = 0; pulls && i < 3 * count; i++)
                put(slopes + (s * 3 * count + i) * rows + start, sums[i], used);
        }
}
