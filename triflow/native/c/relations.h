/* columns/relations.py, for one row. Its earlier values are ROWS apart. */

#define NEVER -1e4f

INLINE double evaluate(const Form *f, const double *earlier) {
    double total = f->constant;
    EACH(i, f->terms) {
        double x = earlier[f->stages[i] * ROWS];
        if (!f->skip_missing || x == x) total += f->factors[i] * x;
    }
    total /= f->divisor;
    return f->step ? rint(total / f->step) * f->step : total;
}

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
    double low, high, first, last, base;
    Cell range;
    int free, may_be_present;
    int8_t outcomes[MOST_OUTCOMES];
} Choice;

/* Mixed.choice, with the rest of Margins.terms. */
static void set_choice(Choice *choice, const Column *c, const Stage *s, const double *earlier,
                       const double *stretch) {
    const Relations *own = c->relations;
    double low = -INFINITY, high = INFINITY, value = NAN, base = own->base ? evaluate(own->base, earlier) : 0;
    if (!isfinite(base)) base = 0;
    int8_t *allowed = choice->outcomes;
    EACH(j, s->outcomes) allowed[j] = c->shares[j] > 0;
    EACH(i, own->lows + own->highs) {
        double end = evaluate(own->bounds + i, earlier);
        if (isfinite(end) && i < own->lows && end > low) low = end;
        if (isfinite(end) && i >= own->lows && end < high) high = end;
    }
    EACH(i, own->keys) {
        const Cases *cases = own->cases + i;
        double key = evaluate(cases->key, earlier);
        if (isinf(key)) continue;
        FIND(place, cases->starts, cases->count, key);
        const double *row = cases->table + (key != key ? cases->count : place) * cases->width;
        low = row[0] > low ? row[0] : low, high = row[1] < high ? row[1] : high, base += row[2];
        if (row[0] == row[1]) value = row[0];
        EACH(j, smaller(cases->width - 3, s->outcomes)) allowed[j] &= !row[3 + j];
    }
    double found = own->formula ? evaluate(own->formula, earlier) : NAN;
    if (isfinite(found)) value = found;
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
    choice->low = low, choice->high = high, choice->first = first, choice->last = last, choice->base = base;
    choice->free = count > 1 || (allowed[BODY] && low < high),
    choice->may_be_present = count > allowed[MISSING];
    choice->range = (Cell){BODY, 0, 1, 1};
    if (!s->cut) return;
    double lower = cell_of(c, first).lower, upper = cell_of(c, last).upper;
    choice->range =
        stretched_cell((Cell){BODY, lower, upper, upper - lower > POINT ? upper - lower : POINT}, stretch);
}

/* A cell of this value, as in the end of Margins.cells. */
INLINE Cell chosen_cell(Cell cell, double value, const Choice *choice, double slack) {
    int body = cell.outcome == BODY, single = body && choice->low == choice->high;
    int inside = single ? fabs(value - choice->low) <= slack : value >= choice->low && value <= choice->high;
    if (single) cell = choice->range, cell.log_size = log(cell.width);
    if (!choice->free) cell.log_size = 0;
    if (!choice->outcomes[cell.outcome] || (body && !inside)) cell.log_size = -INFINITY;
    return cell;
}
