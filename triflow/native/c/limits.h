/* What Limits leave of a mixed column's values, for one row: columns.protocol.Restriction. */

#define NEVER -1e4f

/* Segments.snap. */
INLINE double first_from(const Column *c, double low) {
    FIND(segment, c->segment_table, c->segments, low);
    double first = OF_SEGMENT(FIRST), step = OF_SEGMENT(STEP);
    if (low > OF_SEGMENT(LAST)) return ++segment < c->segments ? OF_SEGMENT(FIRST) : INFINITY;
    return low <= first ? first : OF_SEGMENT(CELLS) ? first + ceil((low - first) / step) * step : low;
}

INLINE double last_up_to(const Column *c, double high) {
    FIND(segment, c->segment_table, c->segments, high);
    double first = OF_SEGMENT(FIRST), last = OF_SEGMENT(LAST), step = OF_SEGMENT(STEP);
    if (high < first) return -INFINITY;
    return high >= last ? last : OF_SEGMENT(CELLS) ? first + floor((high - first) / step) * step : high;
}

typedef struct {
    double low, high, base;
    Cell range;
    int free;
    int8_t outcomes[MOST_OUTCOMES];
} Choice;

static void set_choice(Choice *choice, const Column *c, const Stage *s, const Pass *p, Count row,
                       const double *stretch) {
    const Limits *limits = p->limits;
    double low = limits->low[row], high = limits->high[row], value = limits->value[row],
           base = limits->base[row];
    int8_t *allowed = choice->outcomes;
    EACH(j, s->outcomes) allowed[j] = c->shares[j] > 0 && !limits->barred[j * p->rows + row];
    int pinned = value == value, listed = 0, count = 0;
    if (pinned) low = high = value;
    EACH(code, c->categories) {
        int inside = code >= low && code <= high;
        allowed[FIRST_CATEGORY + code] &= inside, listed |= inside;
    }
    double first = low - base, last = high - base;
    if (s->cut && !pinned) {
        first = first_from(c, first), last = last_up_to(c, last);
        low = base + first > low ? base + first : low, high = base + last < high ? base + last : high;
    }
    EACH(j, s->outcomes - FIRST_CATEGORY - c->categories)
        allowed[FIRST_CATEGORY + j] &=
            c->heaps[j] >= first && c->heaps[j] <= last && low < high && allowed[BODY];
    allowed[BODY] &= low <= high && !(pinned && listed);
    if (!allowed[BODY]) low = first = -INFINITY, high = last = INFINITY;
    EACH(j, s->outcomes) count += allowed[j];
    if (!count)
        EACH(j, s->outcomes) count += allowed[j] = c->shares[j] > 0;
    choice->low = low, choice->high = high, choice->base = base;
    choice->free = count > 1 || (allowed[BODY] && low < high);
    choice->range = (Cell){BODY, 0, 1, 1};
    if (!s->cut) return;
    double lower = cell_of(c, first).lower, upper = cell_of(c, last).upper;
    choice->range =
        stretched_cell((Cell){BODY, lower, upper, upper - lower > POINT ? upper - lower : POINT}, stretch);
}

/* A cell of this value, under a restriction. */
INLINE Cell chosen_cell(Cell cell, double value, const Choice *choice, double slack) {
    int body = cell.outcome == BODY, single = body && choice->low == choice->high;
    int inside = single ? fabs(value - choice->low) <= slack : value >= choice->low && value <= choice->high;
    if (single) cell = choice->range, cell.log_size = log(cell.width);
    if (!choice->free) cell.log_size = 0;
    if (!choice->outcomes[cell.outcome] || (body && !inside)) cell.log_size = -INFINITY;
    return cell;
}
