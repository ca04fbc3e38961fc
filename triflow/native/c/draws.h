/* Draws and quantiles of a Law. A point's `lower` is its place on the line or the circle. */

/* The outcome on which a uniform number falls. It is never one without a share. */
INLINE Floats pick_outcome(const Law *law, Floats left) {
    Floats outcome = {0};
    EACH(j, law->outcomes) {
        outcome = where((left >= 0) & (law->shares[j] > 0), all(j), outcome);
        left -= law->shares[j];
    }
    return outcome;
}

static Floats solve_within(const Law *law, Floats log_odds);

/* The draw with these log-odds, within the outcome and the component that the uniform picks. */
INLINE Point draw_outcome(const Law *law, Floats pick, Floats log_odds) {
    Point p = {.outcome = pick_outcome(law, law->count ? pick : sigmoid(log_odds))};
    if (!law->count) return p;
    if (law->cut) return p.lower = solve_within(law, log_odds), p;
    if (law->outcomes) pick = (pick - law->shares[MISSING]) / most(law->shares[BODY], all(1e-30f));
    Floats left = pick * law->total, centre = law->centres[0], rate = law->rates[0], beyond = left;
    EACH(k, law->count) {
        centre = where(left > 0, law->centres[k], centre), rate = where(left > 0, law->rates[k], rate);
        beyond = left, left -= law->weights[k];
    }
    Floats offset = log_odds / rate;
    if (law->kind == CIRCLE)
        EACH(i, LANES) offset[i] = 2 * atanf(offset[i]);
    p.lower = centre + offset;
    if (law->kind == CIRCLE)
        p.lower = where(beyond > 0, PI * (2 * sigmoid(log_odds) - 1),
                        p.lower - 2 * PI * rounded(p.lower * (0.5f / PI)));
    return p;
}

/* The same, with a heap as the body at its place. */
static Point draw(const Law *law, Floats pick, Floats log_odds) {
    Point p = draw_outcome(law, pick, log_odds);
    if (law->places)
        EACH(i, LANES)
            if (p.outcome[i] > BODY) p.lower[i] = law->places[(Count)p.outcome[i]], p.outcome[i] = BODY;
    return p;
}

/* The same for a law on the line, straight from its outputs. It needs only one component's scale. */
INLINE Floats draw_on_line(const Floats *outputs, Count count, Floats pick, Floats log_odds) {
    Floats logits[MOST_COMPONENTS], weights[MOST_COMPONENTS], unused;
    const Floats *offsets = outputs + (2 + count) * VECTORS, *raw_scales = offsets + count * VECTORS;
    logits[0] = outputs[2 * VECTORS];
    EACH(k, count) logits[k] = outputs[(2 + k) * VECTORS];
    Floats left = pick * weigh(logits, weights, count), offset = offsets[0], raw_scale = raw_scales[0];
    EACH(k, count) {
        offset = where(left > 0, offsets[k * VECTORS], offset),
        raw_scale = where(left > 0, raw_scales[k * VECTORS], raw_scale);
        left -= weights[k];
    }
    return outputs[0] +
           scale_of(outputs[VECTORS], &unused) * (offset + log_odds / rate_of(raw_scale, &unused));
}

/* A bump's CDF, which gains 1 with each whole turn, and its density. */
INLINE Floats winding_cdf(Floats angle, Floats rate, Floats *density) {
    Floats turns = rounded(angle * (0.5f / PI)), t = half_tangent(within(angle - 2 * PI * turns, PI - 2e-4f));
    Floats share = sigmoid(t * rate);
    *density = share * (1 - share) * rate * 0.5f * (1 + t * t);
    return share + turns;
}

/* Newton's steps in a bracket, as in cdfs.roots, on the lower half of the mirrored law. */
static Floats solve(const Law *law, Floats log_odds) {
    Floats sign = where(log_odds > 0, all(-1), all(1)), target = log_odds * sign, total = law->total;
    Floats centres[MOST_COMPONENTS + 1], seam[MOST_COMPONENTS], y = {0}, low = all(INFINITY), high = -low,
                                                                slope;
    EACH(k, law->count) {
        Floats own = (centres[k] = law->centres[k] * sign) + target / law->rates[k];
        y += law->weights[k] * own, low = least(low, own), high = most(high, own);
    }
    y /= total;
    if (law->kind == CIRCLE) {
        y = PI * (2 * sigmoid(target) - 1), low = all(-PI), high = -low;
        EACH(k, law->learned) seam[k] = winding_cdf(low - centres[k], law->rates[k], &slope);
    }
    Floats stride = high - low, earlier = 2 * stride, tolerance = 9.5e-7f * (1 - target);
    EACH(round, 138) {
        Floats mass = {0}, density = {0};
        if (law->kind == CIRCLE) {
            density = law->weights[law->learned] * (0.5f / PI), mass = density * (y + PI);
            EACH(k, law->learned) {
                mass += law->weights[k] *
                        most(winding_cdf(y - centres[k], law->rates[k], &slope) - seam[k], all(0));
                density += law->weights[k] * slope;
            }
        } else
            EACH(k, law->count) {
                Floats share = sigmoid((y - centres[k]) * law->rates[k]), own = law->weights[k] * share;
                mass += own, density += own * (1 - share) * law->rates[k];
            }
        mass = most(mass, all(1e-36f));
        Floats rest = most(total - mass, all(1e-9f)), error = log_of(mass / rest) - target;
        low = where(error > 0, low, y), high = where(error > 0, y, high);
        Floats step = error * mass * rest / (density * total), newton = y - step;
        Mask trusted = (newton >= low) & (newton <= high) & (2 * size_of(step) <= earlier);
        Floats next = where(trusted, newton, 0.5f * (low + high));
        Mask unsolved = (size_of(error) > tolerance) & (next != y);
        earlier = stride, stride = size_of(next - y), y = where(unsolved, next, y);
        if (!any(unsolved)) break;
    }
    return y * sign;
}

/* Truncated.quantile. */
static Floats solve_within(const Law *law, Floats log_odds) {
    Floats up = sigmoid(log_odds), down = sigmoid(-log_odds), logs[2];
    EACH(side, 2)
        logs[side] = log_of(most(down * law->sides[0][side] + up * law->sides[1][side], all(1e-33f)));
    return least(most(solve(law, logs[0] - logs[1]), law->range.lower), law->range.upper);
}

/* The body's CDF. */
INLINE Floats body_share_below(const Law *law, float z) {
    Floats mass = {0};
    EACH(k, law->count) mass += law->weights[k] * sigmoid((z - law->centres[k]) * law->rates[k]);
    if (!law->cut) return mass / law->total;
    Floats low = law->sides[0][0];
    return least(most((mass - low) / most(law->sides[1][0] - low, all(1e-30f)), all(0)), all(1));
}

/* The generalised inverse. The body's upper side is measured from the top, to keep that tail. */
static Point quantile(const Law *law, Floats log_odds) {
    Point p = {0};
    Floats heap = all(NAN);
    if (law->outcomes) {
        Floats u = sigmoid(log_odds), below = u - law->shares[MISSING], above = sigmoid(-log_odds);
        Floats left = below;
        for (Count j = FIRST_CATEGORY; j < law->outcomes; j++) {
            Floats share = law->shares[j], passed = {0};
            if (law->places) {
                Floats into = left - law->shares[BODY] * body_share_below(law, law->places[j]);
                heap = where((into >= 0) & (into < share), all(law->places[j]), heap);
                passed = only(into >= 0, share), left -= share;
            }
            below -= passed, above -= share - passed;
        }
        p.outcome =
            where((below > 0) & (above > 0) & (law->shares[BODY] > 0), all(BODY), pick_outcome(law, u));
        if (law->places) p.outcome = least(p.outcome, all(BODY));
        log_odds =
            only(p.outcome == BODY, log_of(most(below, all(1e-30f))) - log_of(most(above, all(1e-30f))));
        log_odds = only(heap != heap, log_odds);
    }
    if (law->count) p.lower = law->cut ? solve_within(law, log_odds) : solve(law, log_odds);
    p.lower = where(heap == heap, heap, p.lower);
    return p;
}

/* The last of some ascending numbers that is at most x, or else the first. */
#define FIND(index, ascending, count, x)                              \
    Count index = 0;                                                  \
    for (Count left = (count), half; (half = left / 2); left -= half) \
    index += (ascending)[index + half] <= (x) ? half : 0

/* A draw in the form that real values have: a mixed one is its whole cell. */
static Point as_fake(const Stage *s, Point p) {
    if (s->law != MIXED) return p;
    Floats z = within(p.lower, 999);
    EACH(i, LANES) {
        FIND(segment, s->starts, s->segments, z[i]);
        double start = s->starts[segment], width = p.width[i] = s->widths[segment];
        p.lower[i] = start + floor((z[i] - start) / width) * width;
    }
    p.upper = p.lower + p.width;
    return p;
}
