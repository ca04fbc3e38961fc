/* The methods of cdfs.Mixture. `weights` starts as the logits, and the centres and raw scales follow
 * it. All three are overwritten. */

typedef struct { /* mirrors Limits in library.py */
    double level, scale_low, scale_high, component_low, component_high, component_base;
} Limits;

#define EACH_COMPONENT for (long k = 0; k < count * VECTORS; k += VECTORS)

INLINE Floats squash(Floats x, float low, float high) {
    return sigmoid(x * ((high - low) / (-low * high)) + logf(-low / high)) * (high - low) + low;
}

INLINE Floats log_scale(Floats raw, const Limits l) {
    return squash(raw, l.component_low, l.component_high) + (float)l.component_base;
}

/* Turns logits into weights of at most 1, and gives their sum. */
INLINE Floats weigh(Floats *weights, long count, Floats *top) {
    Floats total = {0};
    *top = weights[0];
    EACH_COMPONENT *top = most(*top, weights[k]);
    EACH_COMPONENT total += weights[k] = exp_of(weights[k] - *top);
    return total;
}

INLINE Floats log_density(Floats *weights, long count, Floats y, const Limits l) {
    Floats *terms = weights + count * VECTORS, *tails = terms + count * VECTORS, top, highest;
    EACH_COMPONENT tails[k] = log_scale(tails[k], l);
    EACH_COMPONENT {
        Floats distance = size_of(y - terms[k]) * exp_of(-tails[k]);
        terms[k] = weights[k] - tails[k] - distance, tails[k] = distance;
    }
    Floats total = weigh(weights, count, &top), sum = {0};
    weigh(terms, count, &highest);
    EACH_COMPONENT {
        Floats root = 1 + exp_of(-tails[k]);
        sum += terms[k] / (root * root);
    }
    return log_of(sum / total) + (highest - top);
}

/* The draw with these log-odds within the component that the uniform u picks. */
INLINE Floats pick(Floats *weights, long count, Floats log_odds, Floats u, const Limits l) {
    Floats *centres = weights + count * VECTORS, *scales = centres + count * VECTORS, top;
    Floats left = u * weigh(weights, count, &top), centre = centres[0], scale = scales[0];
    EACH_COMPONENT {
        centre = where(left > 0, centres[k], centre), scale = where(left > 0, scales[k], scale);
        left -= weights[k];
    }
    return centre + exp_of(log_scale(scale, l)) * log_odds;
}

/* Newton's steps in a bracket, as in cdfs.roots, on the lower half of the mirrored law. */
INLINE Floats solve(Floats *weights, long count, Floats log_odds, const Limits l) {
    Floats *centres = weights + count * VECTORS, *rates = centres + count * VECTORS, top;
    Floats sign = where(log_odds > 0, all(-1), all(1)), target = log_odds * sign;
    Floats total = weigh(weights, count, &top), y = {0}, low = all(INFINITY), high = -low;
    EACH_COMPONENT rates[k] = log_scale(rates[k], l);
    EACH_COMPONENT {
        Floats scale = exp_of(rates[k]), own = (centres[k] *= sign) + scale * target;
        rates[k] = 1 / scale, y += weights[k] * own, low = least(low, own), high = most(high, own);
    }
    y /= total;
    Floats stride = high - low, earlier = 2 * stride, tolerance = 9.5e-7f * (1 - target);
    for (int round = 0; round < 138; round++) {
        Floats mass = {0}, density = {0};
#pragma GCC unroll 4
        EACH_COMPONENT {
            Floats share = sigmoid((y - centres[k]) * rates[k]), own = weights[k] * share;
            mass += own, density += own * (1 - share) * rates[k];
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
