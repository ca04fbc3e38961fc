/* What later stages see of a column, and the cells of a columns.Mixed. */

#define LIMIT 12.0
#define FARTHEST_LEVEL 6.0
#define POINT 1e-10

INLINE double clamped(double x, double low, double high) { return x < low ? low : x > high ? high : x; }
INLINE int same(double a, double b) { return (a == b) | ((a != a) & (b != b)); }

/* features.bound, for a block. Nearly always its power series is exact to rounding. */
INLINE void bound(double *restrict bounded, const double *x) {
    int far = 0;
    EACH(r, ROWS) {
        double square = x[r] * x[r] * (1 / (LIMIT * LIMIT)), e = square * square * (square * square);
        bounded[r] = x[r] * (1 - e * (1 / 8. - e * (9 / 128. - e * (51 / 1024.)))), far |= e > 2e-4;
    }
    if (far)
        EACH(r, ROWS)
            if (fabs(x[r]) > 4) {
                double own = clamped(x[r], -100 * LIMIT, 100 * LIMIT),
                       square = own * own * (1 / (LIMIT * LIMIT));
                bounded[r] = own / sqrt(sqrt(sqrt(1 + square * square * (square * square))));
            }
}

/* features.describe, or Angle.describe. `level` is already bounded. */
static void describe(Floats *x, const Column *c, Count law, const double *level, const double *residual) {
    double bounded[ROWS];
    bound(bounded, residual);
    EACH(r, ROWS)
        ((float *)x)[r] = law == CIRCLE ? residual[r] : level[r], ((float *)x)[ROWS + r] = bounded[r];
    Floats sine, cosine;
    EACH(w, c->frequencies) {
        float rate = 1 << w, size = 1 / sqrtf(rate);
        EACH(v, VECTORS) {
            sine_and_cosine(x[v] * rate, &sine, &cosine);
            x[(2 + w) * VECTORS + v] = sine * size, x[(2 + c->frequencies + w) * VECTORS + v] = cosine * size;
        }
    }
    if (law == CIRCLE)
        EACH(v, VECTORS) {
            sine_and_cosine(x[v], &sine, &cosine);
            x[v] = 1.41421356f * cosine, x[VECTORS + v] = 1.41421356f * sine;
        }
}

/* A mixed column's flags. `distances` has its values less their bases. */
static void describe_flags(Floats *x, const Column *c, const double *distances) {
    EACH(f, c->flags) {
        double flagged = c->flagged[f];
        float size = c->flag_sizes[f], *own = (float *)(x + f * VECTORS);
        EACH(r, ROWS) own[r] = same(distances[r], flagged) ? size : 0;
    }
}

enum { FIRST, LAST, CELLS, STEP, EDGE, WIDTH, LOG_SIZE, MEDIAN, BONUSES }; /* the rows of Segments' table */
#define OF_SEGMENT(row) c->segment_table[(row) * c->segments + segment]

typedef struct {
    Count outcome;
    double lower, upper, width, log_size, level;
} Cell;

/* Segments._bonus_between. */
INLINE double bonus_between(const Column *c, Count segment, double low, double high) {
    double total = 0;
    low -= c->grid_origin, high -= c->grid_origin;
    EACH(g, c->grids)
        total += OF_SEGMENT(BONUSES + g) * (ceil(high / c->grid_steps[g]) - ceil(low / c->grid_steps[g]));
    return total;
}

/* Segments._value_at. */
static double value_at(const Column *c, Count segment, double place) {
    double first = OF_SEGMENT(FIRST), step = OF_SEGMENT(STEP), coarsest = c->grid_steps[c->grids - 1];
    double start = (ceil((first - c->grid_origin) / coarsest) - 1) * coarsest + c->grid_origin + step;
    double value = start, room = INFINITY;
    place = place + (first - start) / step + bonus_between(c, segment, start, first);
    for (Count g = c->grids - 1; g >= -1; g--) {
        double grid = g < 0 ? step : c->grid_steps[g];
        double length = grid / step + bonus_between(c, segment, start, start + grid);
        double digit = clamped(floor(place / length), 0, room / grid - 1);
        value += digit * grid, place -= digit * length, room = grid;
    }
    return value;
}

/* Segments.encode. */
INLINE Cell cell_of(const Column *c, double x) {
    FIND(segment, c->segment_table, c->segments, x);
    double first = OF_SEGMENT(FIRST), last = OF_SEGMENT(LAST), cells = OF_SEGMENT(CELLS);
    double inside = clamped(x, first, last), place = (inside - first) / OF_SEGMENT(STEP);
    double size = 1 + bonus_between(c, segment, inside, inside + OF_SEGMENT(STEP));
    double width = cells ? OF_SEGMENT(WIDTH) * size : 0;
    double log_size = OF_SEGMENT(LOG_SIZE) + (size > 1 ? log(size) : 0);
    int possible = x >= first && x <= last && (!cells || place == rint(place));
    double lower = OF_SEGMENT(EDGE) + (place + bonus_between(c, segment, first, inside)) * OF_SEGMENT(WIDTH);
    double level =
        clamped(cells == 1 ? OF_SEGMENT(MEDIAN) : lower + width / 2, -FARTHEST_LEVEL, FARTHEST_LEVEL);
    return (Cell){BODY, lower, lower + width, cells ? width : POINT, possible ? log_size : -INFINITY, level};
}

/* Mixed.locate. */
INLINE Cell encode(const Column *c, double x) {
    int listed = x >= 0 && x < c->categories && x == (Count)x;
    Cell cell = {listed ? FIRST_CATEGORY + (Count)x : x != x ? MISSING : BODY, .width = 1};
    if (cell.outcome == BODY && c->segments) cell = cell_of(c, x);
    if (!(c->shares[cell.outcome] > 0)) cell.log_size = -INFINITY;
    return cell;
}

/* Mixed.values_at. */
INLINE double decode(const Column *c, Count outcome, double z) {
    if (outcome != BODY || !c->segments) return outcome == MISSING ? NAN : outcome - FIRST_CATEGORY;
    FIND(segment, c->segment_table + EDGE * c->segments, c->segments, z);
    double place = (z - OF_SEGMENT(EDGE)) / OF_SEGMENT(WIDTH), first = OF_SEGMENT(FIRST);
    if (c->grids) return clamped(value_at(c, segment, place), first, OF_SEGMENT(LAST));
    return clamped(first + (OF_SEGMENT(CELLS) ? floor(place) : place) * OF_SEGMENT(STEP), first,
                   OF_SEGMENT(LAST));
}

/* Mixed.points. */
static Cell stretched_cell(Cell cell, const double *table) {
    if (cell.outcome != BODY || !(is_outer(cell.lower, table) | is_outer(cell.upper, table))) return cell;
    double ratio, unused, lower = stretched(cell.lower, table, &ratio),
                          upper = stretched(cell.upper, table, &unused);
    if (cell.width >= 1e-6) ratio = (upper - lower) / cell.width;
    return (Cell){BODY, lower, upper, cell.width * ratio, cell.log_size + log(ratio), cell.level};
}
