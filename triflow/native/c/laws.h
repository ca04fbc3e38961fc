/* The laws of columns/laws.py, columns/outcomes.py and cdfs/circular.py, for one vector of rows.
 * Outputs and anchors are in a block, so each is VECTORS after the one before. */

enum { MISSING, BODY, FIRST_CATEGORY };
enum { MOST_COMPONENTS = 64, MOST_OUTCOMES = 128 };
#define FARTHEST 5.0f
#define LEAST_RATE 1.34985881f /* from the widest log scale */
#define BROAD_LOGIT -13.0f
#define BROAD_RATE 1.64872127f

typedef struct {
    Floats lower, upper, width, outcome;
} Point;

/* A mixture on the line or the circle. A mixed law's last component is the broad one, and a
 * circle's is uniform. */
typedef struct {
    Count kind, count, learned, outcomes, cut;
    const float *places; /* of the heaps, if the outcomes after the body are such */
    Floats logits[MOST_COMPONENTS + 1], weights[MOST_COMPONENTS + 1], total; /* not normalised */
    Floats centres[MOST_COMPONENTS + 1], rates[MOST_COMPONENTS + 1];
    Floats log_shares[MOST_OUTCOMES], shares[MOST_OUTCOMES], free;
    Floats spread, scale, learned_total, bends[MOST_COMPONENTS], bend; /* for the gradient */
    Point range;                  /* of a cut law, with what follows from it */
    Floats log_mass, sides[2][2]; /* the mixture's mass there, and below and above each end */
} Law;

/* A gradient in a law's own terms. `log_density` gives one point's, before the components' claims
 * are applied: those are then in `logits`. */
typedef struct {
    Floats logits[MOST_COMPONENTS + 1], centres[MOST_COMPONENTS + 1], log_scales[MOST_COMPONENTS + 1];
    Floats outcomes[MOST_OUTCOMES], total, of_body; /* the last sums the pulls on the body */
    Floats heap, smooth; /* of one point: the heap in its cell, and the body's part in its probability */
} Slopes;

/* cdfs.functions.squash, and its slope. */
INLINE Floats squash(Floats x, float low, float high, Floats *slope) {
    Floats y = sigmoid(x * ((high - low) / (-low * high)) + logf(-low / high)) * (high - low) + low;
    *slope = (1 - y * (1 / low)) * (1 - y * (1 / high));
    return y;
}

/* Shifts logits to a largest of 0, and gives their weights and the sum of those. */
INLINE Floats weigh(Floats *logits, Floats *weights, Count count) {
    Floats top = logits[0], total = {0};
    EACH(k, count) top = most(top, logits[k]);
    EACH(k, count) logits[k] -= top, total += weights[k] = only(logits[k] > -79, exp_of(logits[k]));
    return total;
}

INLINE Floats scale_of(Floats output, Floats *slope) { return exp_of(squash(output, -7, 2.5f, slope)); }
INLINE Floats rate_of(Floats output, Floats *slope) { return exp_of(1.3f - squash(output, -8, 2.3f, slope)); }

static void set_range(Law *law, const Floats *anchors);

static void set_law(Law *law, const Stage *s, const Floats *outputs, const Floats *anchors) {
    Count kind = law->kind = s->law, count = law->learned = kind == DISCRETE ? 0 : s->components;
    law->count = count + (kind == MIXED || kind == CIRCLE), law->outcomes = s->outcomes, law->cut = s->cut;
    law->places = s->outcomes > FIRST_CATEGORY && !isnan(s->places[FIRST_CATEGORY]) ? s->places : NULL;
    if (s->outcomes) {
        const Floats *logits = outputs + (count ? 2 + 3 * count : 0) * VECTORS;
        EACH(j, s->outcomes)
            law->log_shares[j] = logits[j * VECTORS] + (s->log_shares[j] + anchors[(LOGITS + j) * VECTORS]);
        Floats total = weigh(law->log_shares, law->shares, s->outcomes), log_total = log_of(total),
               inverse = 1 / total;
        EACH(j, s->outcomes) law->log_shares[j] -= log_total, law->shares[j] *= inverse;
        law->free = anchors[IS_FREE * VECTORS];
    }
    if (!count) return;
    const Floats *offsets = outputs + (2 + count) * VECTORS, *raw_scales = offsets + count * VECTORS;
    EACH(k, count) law->logits[k] = outputs[(2 + k) * VECTORS];
    law->total = law->learned_total = weigh(law->logits, law->weights, count);
    Floats last = all(BROAD_LOGIT);
    if (kind == CIRCLE) {
        last = squash(outputs[VECTORS], -10, 6, &law->bend) - 3;
        EACH(k, count) {
            law->centres[k] = outputs[0] + offsets[k * VECTORS];
            law->rates[k] = exp_of(2 - squash(raw_scales[k * VECTORS], -7, 2, law->bends + k));
        }
    } else {
        law->spread = kind == MIXED ? anchors[VECTORS] : all(1);
        law->scale = law->spread * scale_of(outputs[VECTORS], &law->bend);
        Floats location = kind == MIXED ? anchors[0] + law->spread * outputs[0] : outputs[0],
               rate = 1 / law->scale;
        EACH(k, count) {
            law->centres[k] = location + law->scale * offsets[k * VECTORS];
            law->rates[k] = rate * rate_of(raw_scales[k * VECTORS], law->bends + k);
        }
        if (kind == LINE) return;
        EACH(k, count) {
            law->centres[k] = within(law->centres[k], FARTHEST);
            law->rates[k] = most(law->rates[k], all(LEAST_RATE));
        }
    }
    law->centres[count] = all(0), law->rates[count] = all(BROAD_RATE);
    law->logits[count] = log_of(law->total) + last;
    law->total += law->weights[count] = law->total * exp_of(last);
    if (law->cut) set_range(law, anchors + RANGE * VECTORS);
}

INLINE Floats half_tangent(Floats angle) {
    Floats sine, cosine;
    sine_and_cosine(0.5f * angle, &sine, &cosine);
    return within(sine / cosine, 1e4f);
}

/* The mixture's mean density over the cell, times its total weight. A component's term is a bounded
 * factor times an exponential. With `highest`, the largest exponent is taken out, and put there. */
INLINE Floats sum_of_terms(const Law *law, Point p, Slopes *slopes, Count kind, Floats *highest) {
    Floats exponents[MOST_COMPONENTS + 1], factors[MOST_COMPONENTS + 1], sum = {0};
    EACH(k, law->count) {
        Floats rate = law->rates[k], by_centre = {0}, by_scale = {0}, exponent = {0}, power = all(1), factor;
        if (kind == MIXED) { /* sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)) */
            Floats a = (p.lower - law->centres[k]) * rate, b = (p.upper - law->centres[k]) * rate,
                   x = p.width * rate;
            Floats of_a = exp_of(-size_of(a)), of_b = exp_of(-size_of(b)), fall = exp_of(-x),
                   both = 1 / ((1 + of_a) * (1 + of_b));
            Floats series = 1 - x * (1 / 2.f - x * (1 / 6.f - x * (1 / 24.f - x * (1 / 120.f))));
            Floats mean = where(x < 0.25f, series, (1 - fall) / x);
            exponent = least(b, all(0)) - most(a, all(0)),
            power = where(a > 0, of_a, where(b < 0, of_b, power));
            factor = both * mean * rate;
            if (slopes) {
                Floats below = both * (1 + of_b) * where(a > 0, all(1), of_a),
                       above = both * (1 + of_a) * where(b > 0, of_b, all(1));
                by_centre = rate * (below - above),
                by_scale = a * below - b * above - only(x < 60, fall / mean);
            }
        } else if (kind == CIRCLE && k == law->learned)
            factor = all(0.5f / PI);
        else {
            Floats t = kind == CIRCLE ? half_tangent(p.lower - law->centres[k]) : p.lower - law->centres[k];
            exponent = -size_of(t * rate), power = exp_of(exponent);
            Floats tail = 1 / (1 + power), lean = 2 * tail - 1;
            if (kind == CIRCLE) rate *= 0.5f * (1 + t * t);
            factor = tail * tail * rate;
            by_centre = where(t > 0, lean, -lean) * rate - (kind == CIRCLE ? t : all(0)),
            by_scale = -lean * exponent - 1;
        }
        if (slopes) slopes->centres[k] = by_centre, slopes->log_scales[k] = by_scale;
        if (highest)
            *highest = most(*highest, exponents[k] = law->logits[k] + exponent), factors[k] = factor;
        else if (slopes)
            sum += slopes->logits[k] = law->weights[k] * factor * power;
        else
            sum += law->weights[k] * factor * power;
    }
    if (highest)
        EACH(k, law->count) {
            Floats term = factors[k] * exp_of(exponents[k] - *highest);
            sum += term;
            if (slopes) slopes->logits[k] = term;
        }
    return sum;
}

INLINE Floats mixture_log_density(const Law *law, Point p, Slopes *slopes, Count kind) {
    Floats sum = sum_of_terms(law, p, slopes, kind, NULL), highest = {0};
    if (any(sum < 1e-16f)) highest = all(-INFINITY), sum = sum_of_terms(law, p, slopes, kind, &highest);
    if (slopes) slopes->total = sum;
    return log_of(sum / law->total) + highest;
}

static void set_range(Law *law, const Floats *anchors) {
    law->range = (Point){anchors[0], anchors[VECTORS], anchors[2 * VECTORS], all(BODY)};
    law->log_mass = mixture_log_density(law, law->range, NULL, MIXED) + log_of(law->range.width);
    EACH(end, 2) {
        Floats below = {0}, above = {0};
        EACH(k, law->count) {
            Floats t = (anchors[end * VECTORS] - law->centres[k]) * law->rates[k];
            below += law->weights[k] * sigmoid(t), above += law->weights[k] * sigmoid(-t);
        }
        law->sides[end][0] = below, law->sides[end][1] = above;
    }
}

INLINE Floats any_log_density(const Law *law, Point p, Slopes *slopes) {
    if (law->kind == LINE) return mixture_log_density(law, p, slopes, LINE);
    if (law->kind == CIRCLE) return mixture_log_density(law, p, slopes, CIRCLE);
    Floats total =
        law->kind == MIXED ? only(p.outcome == BODY, mixture_log_density(law, p, slopes, MIXED)) : all(0);
    if (law->cut) total -= only(p.outcome == BODY, law->log_mass);
    EACH(j, law->outcomes) total += only(p.outcome == (float)j, law->log_shares[j]);
    if (slopes) slopes->heap = all(-1), slopes->smooth = all(1);
    if (law->places) {
        Floats heap = all(-1), log_share = {0};
        for (Count j = FIRST_CATEGORY; j < law->outcomes; j++) {
            Mask inside = (p.lower <= law->places[j]) & (p.upper >= law->places[j]);
            heap = where(inside, all(j), heap), log_share += only(inside, law->log_shares[j]);
        }
        Mask heaped = (heap > 0) & (p.outcome == BODY);
        Floats lead = log_share - log_of(p.width) - total, smooth = sigmoid(-lead);
        total += only(heaped, most(lead, all(0)) + log_of(1 + exp_of(-size_of(lead))));
        if (slopes) slopes->heap = heap, slopes->smooth = where(heaped, smooth, all(1));
    }
    return total * law->free;
}

static Floats log_density(const Law *law, Point p) { return any_log_density(law, p, NULL); }

static __attribute__((nonnull)) Floats log_density_with_slopes(const Law *law, Point p, Slopes *slopes) {
    return any_log_density(law, p, slopes);
}

INLINE void clear_slopes(Slopes *sums, const Law *law) {
    EACH(k, law->count) sums->logits[k] = sums->centres[k] = sums->log_scales[k] = all(0);
    EACH(j, law->outcomes) sums->outcomes[j] = all(0);
    sums->of_body = all(0);
}

INLINE void add_mixture_slopes(Slopes *sums, const Law *law, const Slopes *own, Floats pull) {
    if (law->count) pull /= own->total;
    EACH(k, law->count) {
        Floats claim = pull * own->logits[k];
        sums->logits[k] += claim;
        sums->centres[k] += claim * own->centres[k], sums->log_scales[k] += claim * own->log_scales[k];
    }
}

/* Adds `pull` times the gradient of a point's log density, but for the mass of a cut law's range. */
static void add_slopes(Slopes *sums, const Law *law, Point p, const Slopes *own, Floats pull) {
    if (law->outcomes) {
        pull *= law->free;
        EACH(j, law->outcomes)
            sums->outcomes[j] += pull * (only(p.outcome == (float)j, own->smooth) +
                                         only(own->heap == (float)j, 1 - own->smooth) - law->shares[j]);
        pull = only(p.outcome == BODY, pull * own->smooth), sums->of_body += pull;
    }
    add_mixture_slopes(sums, law, own, pull);
}

/* Adds that part, for all points at once. */
static void add_range_slopes(Slopes *sums, const Law *law, Slopes *spare) {
    mixture_log_density(law, law->range, spare, MIXED);
    add_mixture_slopes(sums, law, spare, -sums->of_body);
}

/* The chain rule through `set_law`. */
static void pull_outputs(Floats *pulls, const Law *law, const Floats *outputs, const Slopes *sums) {
    Count count = law->learned;
    EACH(j, law->outcomes) pulls[((count ? 2 + 3 * count : 0) + j) * VECTORS] = sums->outcomes[j];
    if (!count) return;
    Floats claims = {0}, by_location = {0}, by_scale = {0}, scale = law->kind == CIRCLE ? all(1) : law->scale;
    EACH(k, count) claims += sums->logits[k];
    Floats mean_claim = claims / law->learned_total;
    EACH(k, count) {
        Floats centre = sums->centres[k], log_scale = sums->log_scales[k];
        if (law->kind == MIXED) {
            centre = only(size_of(law->centres[k]) < FARTHEST, centre);
            log_scale = only(law->rates[k] > LEAST_RATE, log_scale);
        }
        by_location += centre, by_scale += centre * scale * outputs[(2 + count + k) * VECTORS] + log_scale;
        pulls[(2 + k) * VECTORS] = sums->logits[k] - law->weights[k] * mean_claim;
        pulls[(2 + count + k) * VECTORS] = centre * scale;
        pulls[(2 + 2 * count + k) * VECTORS] = log_scale * law->bends[k];
    }
    if (law->kind == CIRCLE) /* there the second output is the uniform law's logit */
        by_scale = sums->logits[count] - law->weights[count] / law->total * (claims + sums->logits[count]);
    pulls[0] = law->kind == MIXED ? by_location * law->spread : by_location;
    pulls[VECTORS] = by_scale * law->bend;
}
