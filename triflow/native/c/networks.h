/* conditioners.StageNetworks, for one stage. It skips the inputs that the stage does not see, and
 * the outputs that its law does not read. */

enum { LINE, MIXED, DISCRETE, CIRCLE, CUT }; /* as columns.laws.Kind */
enum { IS_FREE = 2, RANGE, LOGITS = 6 };
enum { DEEPEST = 16, CIRCLE_COMPONENTS = 12, TILE = LANES == 16 ? 4 : 3 };
#define BYPASS 0.3f

typedef struct {
    Count law, outcomes, components, depth, cut; /* a cut law counts as mixed */
    Count sizes[DEEPEST + 1];                    /* the inputs and units in use */
    Count units[DEEPEST + 1];                    /* where each depth's units start in a block */
    Count weights[DEEPEST], biases[DEEPEST];     /* where they start among the parameters */
    Count parameters, inputs, visible;           /* `inputs` with those unseen, all from `visible` on */
    Count *slots, *features;                     /* of each input in use */
    Count segments;
    const float *log_shares, *places, *starts, *widths;
} Stage;

INLINE Count all_units(const Layers *layers) {
    Count units = 0;
    EACH(k, layers->depth) units += layers->sizes[k + 1];
    return units;
}

/* `lists` has room for two counts for each input. */
static Stage stage_of(const Layers *layers, Count index, Count *lists) {
    Count depth = layers->depth, inputs = layers->sizes[0], law = layers->kinds[2 * index];
    Stage s = {law == CUT ? MIXED : law,
               layers->kinds[2 * index + 1],
               law == CIRCLE ? CIRCLE_COMPONENTS : layers->components,
               depth,
               law == CUT,
               .inputs = inputs,
               .slots = lists,
               .features = lists + inputs,
               .segments = layers->most_segments,
               .log_shares = layers->log_shares + index * layers->most_outcomes,
               .places = layers->places + index * layers->most_outcomes,
               .starts = layers->starts + index * layers->most_segments,
               .widths = layers->widths + index * layers->most_segments};
    EACH(i, inputs)
        if (layers->mask[index * inputs + i]) {
            s.slots[s.sizes[0]] = i, s.visible = i + 1;
            s.features[s.sizes[0]++] = layers->sources ? layers->sources[index * inputs + i] : i;
        }
    EACH(k, depth) s.weights[k] = s.parameters, s.parameters += layers->sizes[k] * layers->sizes[k + 1];
    EACH(k, depth) s.biases[k] = s.parameters, s.parameters += s.sizes[k + 1] = layers->sizes[k + 1];
    Count body = 2 + 3 * s.components, skipped = law == DISCRETE ? body : 0;
    s.sizes[depth] = body + s.outcomes - skipped;
    s.weights[depth - 1] += skipped * s.sizes[depth - 1], s.biases[depth - 1] += skipped;
    EACH(k, depth) s.units[k + 1] = s.units[k] + s.sizes[k + 1];
    return s;
}

typedef struct {
    const float *values;
    Count outputs, inputs, by_output, by_input;
    const Count *slots; /* the columns in use; none for all */
} Matrix;

/* y = m x + biases, for ROWS columns. The rows of x and y are `stride` vectors apart. `rows` lists
 * those of x, if they are not its first. */
INLINE void product(Floats *y, Matrix m, const Floats *x, Count stride, const Count *rows,
                    const float *biases) {
    for (Count first = 0; first < m.outputs; first += TILE) {
        Floats sums[TILE][VECTORS];
        Count units[TILE];
        EACH(u, TILE) {
            units[u] = smaller(first + u, m.outputs - 1);
            EACH(v, VECTORS) sums[u][v] = all(biases ? biases[units[u]] : 0);
        }
        EACH(i, m.inputs) {
            const float *column = m.values + (m.slots ? m.slots[i] : i) * m.by_input;
            const Floats *row = x + (rows ? rows[i] : i) * stride;
            Floats weights[TILE];
            EACH(u, TILE) weights[u] = all(column[units[u] * m.by_output]);
            EACH(v, VECTORS) {
                Floats value = row[v];
                IN_REGISTER(value);
                EACH(u, TILE) sums[u][v] += weights[u] * value;
            }
        }
        EACH(u, TILE)
            EACH(v, VECTORS) y[units[u] * stride + v] = sums[u][v];
    }
}

/* Gaussian dropout for a block. */
typedef struct {
    const float *normals;
    Count stride;
    float strength;
} Jitter;

/* SiLU with dropout, and its slopes. */
INLINE void activate(Floats *restrict y, Floats *restrict slopes, Count units, Jitter jitter,
                     Count first_unit) {
    EACH(u, units) {
        const Floats *normals = (const Floats *)(jitter.normals + (first_unit + u) * jitter.stride);
        EACH(v, VECTORS) {
            Floats own = y[u * VECTORS + v], gate = sigmoid(own),
                   factor = gate * (1 + jitter.strength * normals[v]);
            y[u * VECTORS + v] = own * factor, slopes[u * VECTORS + v] = factor * (1 + own - own * gate);
        }
    }
}

/* Fills a block's `units`, and returns its outputs. x has the inputs in use, or all features if
 * `features` picks from them. With `slopes`, the hidden units' slopes are kept for `backward`. */
static Floats *forward(const Stage *s, const float *parameters, const Floats *x, const Count *features,
                       Floats *units, Floats *slopes, Jitter jitter) {
    Matrix first = {parameters, s->sizes[1], s->sizes[0], s->inputs, 1, NULL};
    Count listed =
        s->visible > s->sizes[0] || (features && s->visible && features[s->visible - 1] >= s->visible);
    if (!listed)
        product(units, first, x, VECTORS, NULL, parameters + s->biases[0]);
    else
        first.slots = s->slots, product(units, first, x, VECTORS, features, parameters + s->biases[0]);
    Floats bypass[VECTORS], *y = units;
    EACH(v, VECTORS) bypass[v] = BYPASS * units[v];
    for (Count k = 1; k < s->depth; k++) {
        Count first_unit = s->units[k - 1];
        if (slopes)
            activate(y, slopes + first_unit * VECTORS, s->sizes[k], jitter, first_unit);
        else
#pragma GCC unroll 4
            EACH(i, s->sizes[k] * VECTORS) y[i] /= 1 + two_to(y[i] * -LOG2_E);
        Matrix m = {parameters + s->weights[k], s->sizes[k + 1], s->sizes[k], s->sizes[k], 1, NULL};
        product(units + s->units[k] * VECTORS, m, y, VECTORS, NULL, parameters + s->biases[k]);
        y = units + s->units[k] * VECTORS;
    }
    if (s->law != DISCRETE)
        EACH(v, VECTORS) y[v] += bypass[v];
    return y;
}

/* `slopes` has the gradient in a block's outputs, and gets that in every unit's sum. */
static void backward(const Stage *s, const float *parameters, Floats *slopes, Floats *spare) {
    for (Count k = s->depth - 1; k > 0; k--) {
        Matrix transposed = {parameters + s->weights[k], s->sizes[k], s->sizes[k + 1], 1, s->sizes[k], NULL};
        product(spare, transposed, slopes + s->units[k] * VECTORS, VECTORS, NULL, NULL);
        EACH(i, s->sizes[k] * VECTORS) slopes[s->units[k - 1] * VECTORS + i] *= spare[i];
    }
    if (s->law != DISCRETE)
        EACH(v, VECTORS) slopes[v] += BYPASS * slopes[s->units[s->depth - 1] * VECTORS + v];
}

/* Adds the gradient in the parameters, from some blocks' inputs in use, units and slopes. */
static void add_gradient(const Stage *s, float *gradient, const Floats *inputs, const Floats *units,
                         const Floats *slopes, Count blocks) {
    Count block = s->units[s->depth] * VECTORS;
    EACH(k, s->depth) {
        const Floats *x = k ? units + s->units[k - 1] * VECTORS : inputs,
                     *pulls = slopes + s->units[k] * VECTORS;
        Count before = s->sizes[k], after = s->sizes[k + 1];
        Count x_block = k ? block : before * VECTORS, stride = k ? before : s->inputs;
        for (Count i = 0; i < before; i += 4)
            for (Count u = 0; u < after; u += TILE) {
                Floats sums[TILE][4] = {{{0}}};
                const Floats *left[TILE], *right[4];
                EACH(a, TILE) left[a] = pulls + smaller(u + a, after - 1) * VECTORS;
                EACH(b, 4) right[b] = x + smaller(i + b, before - 1) * VECTORS;
                EACH(at, blocks)
                    EACH(v, VECTORS) {
                        Floats own[TILE];
                        EACH(a, TILE) own[a] = left[a][at * block + v];
                        EACH(b, 4) {
                            Floats value = right[b][at * x_block + v];
                            IN_REGISTER(value);
                            EACH(a, TILE) sums[a][b] += own[a] * value;
                        }
                    }
                Four totals[TILE];
                EACH(a, TILE) totals[a] = totals_of(sums[a]);
                EACH(a, TILE)
                    if (u + a < after) {
                        float *row = gradient + s->weights[k] + (u + a) * stride;
                        if (i + 4 <= before && (k || s->visible == before))
                            *(Four *)(row + i) += totals[a];
                        else
                            EACH(b, smaller(4, before - i)) row[k ? i + b : s->slots[i + b]] += totals[a][b];
                    }
            }
        EACH(u, after) {
            Floats sum = {0};
            EACH(at, blocks)
                EACH(v, VECTORS) sum += pulls[at * block + u * VECTORS + v];
            gradient[s->biases[k] + u] += total_of(sum);
        }
    }
}
