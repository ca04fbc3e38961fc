/* adversarial.learners.Learner.step, for one stage. */

INLINE float sum_of_squares(const float *x, Count count) {
    Floats sum = {0};
    for (Count i = 0; i < count; i += LANES) {
        Floats own = fetch(x + i, count - i);
        sum += own * own;
    }
    return total_of(sum);
}

INLINE Count whole_blocks(Count columns) { return (columns + ROWS - 1) / ROWS * ROWS; }

/* c = a b, where the rows of b and c have `width` numbers. */
static void multiply(float *c, Matrix a, const float *b, Count width) {
    a.slots = NULL;
    for (Count at = 0; at < width; at += ROWS)
        product((Floats *)(c + at), a, (const Floats *)(b + at), width / LANES, NULL, NULL);
}

/* `room` holds four square matrices of the longer side, in whole blocks. */
static void orthogonalise(float *steps, Count after, Count before, float stride, float *room) {
    Count tall = after >= before, rows = tall ? after : before, columns = tall ? before : after;
    Count width = whole_blocks(columns), size = rows * width;
    float *x = room, *change = x + size, *gram = change + size, *squared = gram + size;
    float length = sqrtf(sum_of_squares(steps, after * before)) + 1e-12f, factor = 1 / length;
    memset(x, 0, size * sizeof *x);
    EACH(r, rows)
        EACH(c, columns) x[r * width + c] = (tall ? steps[r * before + c] : steps[c * before + r]) * factor;
    EACH(round, 3) {
        multiply(gram, (Matrix){x, columns, rows, 1, width}, x, width);
        multiply(squared, (Matrix){gram, columns, columns, width, 1}, gram, width);
        EACH(i, columns * width) gram[i] = 2.0315f * squared[i] - 4.775f * gram[i];
        multiply(change, (Matrix){x, rows, columns, width, 1}, gram, width);
        EACH(i, size) x[i] = 3.4445f * x[i] + change[i];
    }
    factor = stride * length / (sqrtf(sum_of_squares(x, size)) + 1e-20f);
    EACH(a, after)
        EACH(b, before) steps[a * before + b] = (tall ? x[a * width + b] : x[b * width + a]) * factor;
}

static void feature_lengths(float *restrict lengths, const Stage *s, const float *parameters) {
    EACH(i, s->visible) lengths[i] = 0;
    EACH(u, s->sizes[1])
        EACH(i, s->visible) lengths[i] += parameters[u * s->inputs + i] * parameters[u * s->inputs + i];
    EACH(i, s->visible) lengths[i] = sqrtf(lengths[i]);
}

/* The visible part of each first unit's weights, and then all other parameters. */
#define EACH_RUN(s)                                                                            \
    for (Count unit = 0, start = 0, count;                                                     \
         count = unit < s->sizes[1] ? s->visible : s->parameters - start, unit <= s->sizes[1]; \
         unit++, start += s->inputs)

/* Uses up the gradient, and leaves it zero. `guide` has another learner's parameters, or none. */
static void update(const Stage *s, const Player *p, const Recipe *recipe, Count row, Count step,
                   float *restrict gradient, const float *guide, float *restrict lengths, float *room) {
    Count first = row * s->parameters, steps = p->steps_taken + step + 1;
    float *restrict values = p->values + first, *restrict average = p->average + first;
    float *restrict mean = p->mean + first, *restrict square = p->square + first;
    const float *restrict precisions = p->precisions;

    float norm = 0;
    EACH_RUN(s) norm += sum_of_squares(gradient + start, count);
    if (!isfinite(norm)) memset(gradient, 0, s->parameters * sizeof *gradient);
    float clip = fminf(recipe->largest_gradient / sqrtf(norm), 1), prior = p->rows ? 1 / p->rows : 0;
    if (p->rows) {
        feature_lengths(lengths, s, values);
        EACH(i, s->visible)
            lengths[i] =
                sqrtf(prior) * p->lassos[row * s->inputs + i] / (lengths[i] + (float)recipe->lasso_smoothing);
    }
    float first_rate = 1 - recipe->first_beta, second_rate = 1 - recipe->second_beta;
    EACH_RUN(s) {
        Count lasso = p->rows && unit < s->sizes[1];
        for (Count i = start; i < start + count; i++) {
            float own =
                gradient[i] * clip + values[i] * (prior * precisions[i] + (lasso ? lengths[i - start] : 0));
            mean[i] += first_rate * (own - mean[i]), square[i] += second_rate * (own * own - square[i]);
            gradient[i] = mean[i] / sqrtf(square[i] + 1e-16f);
        }
    }
    for (Count k = 1; p->stride && k < s->depth; k++)
        orthogonalise(gradient + s->weights[k], s->sizes[k + 1], s->sizes[k], p->stride, room);
    if (guide) {
        feature_lengths(lengths, s, guide);
        EACH(i, s->visible) lengths[i] /= lengths[i] + (float)recipe->half_pace_length;
        EACH(u, s->sizes[1])
            EACH(i, s->visible) gradient[u * s->inputs + i] *= lengths[i];
    }
    float correction = sqrt(1 - pow(recipe->second_beta, steps)) / (1 - pow(recipe->first_beta, steps));
    float rate = p->rates[step * p->stages + row] * p->pace * correction;
    float averaging = fmax(8.0 / (steps + 8), recipe->slowest_averaging);
    EACH_RUN(s)
        for (Count i = start; i < start + count; i++) {
            values[i] -= rate * gradient[i], gradient[i] = 0;
            average[i] += averaging * (values[i] - average[i]);
        }
}
