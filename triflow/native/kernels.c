/* A block of rows goes through a whole network, or a whole flow, before the next one starts.
 * In a block, feature i of all rows is the VECTORS vectors from i * VECTORS on. */

#include <math.h>
#include <omp.h>
#include <string.h>

#include "vectors.h"

#include "mixture.h"

typedef struct { /* mirrors _Networks in kernels.py */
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
              k ? before : n->visible[stage] * n->features, after, x, y);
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
        load(x, inputs, n->visible[stage] * n->features, rows, start, 4);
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
              const double *spread, const double *known, const float *known_inputs,
              const float *log_odds, const float *picks, double *values) {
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
                float *residual = (float *)(mode == SCORE ? given : out);
                memset(prediction, 0, sizeof prediction);
                for (long j = 0; j < place; j++)
                    for (int r = 0; r < ROWS; r++)
                        prediction[r] += regression[place * columns + j] * bounded[j * ROWS + r];
                if (mode == SCORE) {
                    load(level, values + s * rows, 1, rows, start, 8);
                    for (int r = 0; r < ROWS; r++)
                        residual[r] = (level[r] - prediction[r]) / spread[place];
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

                double result[ROWS];
                for (int r = 0; r < ROWS; r++)
                    if (mode == SCORE) result[r] = ((float *)out)[r];
                    else result[r] = level[r] = prediction[r] + spread[place] * residual[r];
                store(values + s * rows, result, 1, rows, start, 8);
#pragma omp simd
                for (int r = 0; r < ROWS; r++) bounded[place * ROWS + r] = bound(level[r], l.level);
                describe(bounded + place * ROWS, residual, n->features / 2 - 1, l.level,
                         x + place * n->features * VECTORS);
            }
    }
}
