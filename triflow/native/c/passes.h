/* flow/stepping.py: rows go through a flow's stages in turn. A job is a run of rows. */

enum { FREE, FIXED, PRESENT, SCORED }; /* what is known of a cell; the last is free, and scored */
#define IS_SCORED(state) ((state) == FIXED || (state) == SCORED)

/* One stage, for one block of rows. */
typedef struct {
    const Pass *pass;
    const Stage *stage;
    const Column *column;
    Count index, start, used; /* the stage, the block's first row, and its real rows */
    Count at;                 /* the block's start in a matrix by stage */
    int draws, scores;     /* whether any cell is drawn, and whether any is scored */
    int8_t states[ROWS];
    double spread, prediction[ROWS], level[ROWS], distance[ROWS], score[ROWS];
    const double *stretch;
    const Floats *outputs;
    Law *law;
} Cells;

INLINE Point choose(const Cells *c, Count v) {
    const Pass *p = c->pass;
    Count at = c->at + v * LANES, used = c->used - v * LANES;
    Floats log_odds = fetch(p->log_odds + at, used);
    return p->inverted[c->index] ? quantile(c->law, log_odds)
                                 : draw(c->law, fetch(p->picks + at, used), log_odds);
}

/* `values` has the levels of the fixed cells, and gets the others'. */
static void complete_smooth(Cells *c, double *values) {
    Floats given[VECTORS], drawn[VECTORS], scores[VECTORS];
    int outer = 0, scores_draws = c->states[0] == SCORED; /* all cells are, or none */
    if (c->scores && !scores_draws) {
        EACH(r, ROWS)
            ((float *)given)[r] = (values[r] - c->prediction[r]) / c->spread,
                    outer |= is_outer(values[r], c->stretch);
        if (outer)
            EACH(r, ROWS)
                if (is_outer(values[r], c->stretch)) {
                    double slope;
                    ((float *)given)[r] =
                        (stretched(values[r], c->stretch, &slope) - c->prediction[r]) / c->spread;
                    c->score[r] = log(slope);
                }
    }
    const Pass *p = c->pass;
    if (c->stage->law == LINE && !c->scores && !p->inverted[c->index])
        EACH(v, VECTORS) {
            Count at = c->at + v * LANES, used = c->used - v * LANES;
            drawn[v] = draw_on_line(c->outputs + v, c->stage->components, fetch(p->picks + at, used),
                                    fetch(p->log_odds + at, used));
        }
    else
        EACH(v, VECTORS) {
            if (c->stage->sizes[0] || !v) set_law(c->law, c->stage, c->outputs + v, NULL);
            if (c->draws) drawn[v] = choose(c, v).lower;
            if (scores_draws) given[v] = drawn[v];
            if (c->scores) scores[v] = log_density(c->law, (Point){given[v]});
        }
    if (c->scores) {
        double log_spread = log(c->spread);
        EACH(r, ROWS)
            c->score[r] = IS_SCORED(c->states[r]) ? c->score[r] + ((float *)scores)[r] - log_spread : 0;
    }
    if (c->draws) {
        outer = 0;
        EACH(r, ROWS)
            c->level[r] = c->prediction[r] + c->spread * ((float *)drawn)[r],
            outer |= is_outer(c->level[r], c->stretch);
        if (outer)
            EACH(r, ROWS) c->level[r] = unstretched(c->level[r], c->stretch);
        if (outer && scores_draws)
            EACH(r, ROWS)
                if (is_outer(c->level[r], c->stretch)) {
                    double slope;
                    stretched(c->level[r], c->stretch, &slope), c->score[r] += log(slope);
                }
        if (c->scores)
            EACH(r, ROWS) values[r] = c->states[r] == FIXED ? values[r] : c->level[r];
        else
            memcpy(values, c->level, sizeof c->level);
    }
    memcpy(c->level, values, sizeof c->level);
}

/* Outcomes.given_present. Returns the log-probability of being present, or 0. */
static Floats given_present(Law *law, const int8_t *states) {
    Floats present, rest = {0};
    EACH(i, LANES) present[i] = states[i] == PRESENT;
    if (!any(present > 0)) return rest;
    Floats top = law->log_shares[BODY];
    for (Count j = BODY; j < law->outcomes; j++) top = most(top, law->log_shares[j]);
    present = only(top > NEVER / 2, present);
    Floats logits[MOST_OUTCOMES], shares[MOST_OUTCOMES];
    EACH(j, law->outcomes) logits[j] = law->log_shares[j];
    Floats total = weigh(logits + BODY, shares + BODY, law->outcomes - BODY);
    shares[MISSING] = rest;
    EACH(j, law->outcomes) law->shares[j] = where(present > 0, shares[j] / total, law->shares[j]);
    return only(present > 0, top + log_of(total));
}

/* complete_smooth, for a mixed column. x has the features so far. */
static void complete_mixed(Cells *c, double *values, const Floats *x, Floats *anchors) {
    const Column *own = c->column;
    const Pass *p = c->pass;
    Count outcomes = c->stage->outcomes;
    const Limits *limits = c->index == p->start ? p->limits : NULL;
    /* Mixed.anchors. The effects' first row moves the body, and the others are the logits'. */
    const float *effects = p->effects + own->first_effect * p->effect_size;
    float constants[1 + MOST_OUTCOMES], *plain = (float *)anchors;
    EACH(j, 1 + outcomes) constants[j] = effects[j * p->effect_size];
    product(anchors + (LOGITS - 1) * VECTORS,
            (Matrix){effects + 1, 1 + outcomes, own->causes, p->effect_size, 1}, x, VECTORS,
            own->cause_features, constants);
    EACH(r, ROWS) {
        plain[r] = c->prediction[r] + c->spread * plain[(LOGITS - 1) * ROWS + r];
        plain[ROWS + r] = c->spread, plain[IS_FREE * ROWS + r] = 1;
    }
    EACH(v, VECTORS) {
        Choice choices[LANES];
        EACH(i, limits ? LANES : 0) {
            Count r = v * LANES + i;
            Choice *choice = choices + i;
            set_choice(choice, own, c->stage, p, c->start + smaller(r, c->used - 1), c->stretch);
            float terms[] = {choice->free, choice->range.lower, choice->range.upper, choice->range.width};
            EACH(j, 4) plain[(IS_FREE + j) * ROWS + r] = terms[j];
            EACH(j, outcomes) plain[(LOGITS + j) * ROWS + r] += choice->outcomes[j] ? 0 : NEVER;
        }
        set_law(c->law, c->stage, c->outputs + v, anchors + v);
        Floats log_chance = c->scores ? given_present(c->law, c->states + v * LANES) : all(0);
        Point drawn = c->draws ? choose(c, v) : (Point){0}, given = {0};
        EACH(i, LANES) {
            Count r = v * LANES + i;
            const Choice *choice = limits ? choices + i : NULL;
            if (c->states[r] != FIXED) {
                int on_line = drawn.outcome[i] == BODY;
                double z = on_line && is_outer(drawn.lower[i], c->stretch)
                               ? unstretched(drawn.lower[i], c->stretch)
                               : drawn.lower[i];
                values[r] = decode(own, drawn.outcome[i], z);
                if (choice && on_line) {
                    values[r] = clamped(values[r] + choice->base, choice->low, choice->high);
                    on_line = choice->low < choice->high;
                }
                if (p->lines && r < c->used) p->lines[c->at + r] = on_line ? z : NAN;
            }
            c->distance[r] = choice ? values[r] - choice->base : values[r];
            Cell cell = encode(own, c->distance[r]);
            c->level[r] = cell.level;
            if (!c->scores) continue;
            cell = stretched_cell(cell, c->stretch);
            if (choice) cell = chosen_cell(cell, values[r], choice, limits->slack);
            given.lower[i] = cell.lower, given.upper[i] = cell.upper, given.width[i] = cell.width,
            given.outcome[i] = cell.outcome;
            c->score[r] = IS_SCORED(c->states[r]) ? cell.log_size : log_chance[i];
        }
        Floats density = c->scores ? log_density(c->law, given) : all(0);
        if (c->scores)
            EACH(i, LANES)
                if (IS_SCORED(c->states[v * LANES + i])) c->score[v * LANES + i] += density[i];
    }
}

/* A block from a matrix, and back. The last block may be short. */
INLINE void load(double *block, const double *from, Count used) {
    if (used == ROWS)
        memcpy(block, from, ROWS * sizeof *block);
    else
        EACH(r, ROWS) block[r] = from[smaller(r, used - 1)];
}

INLINE void store(double *to, const double *block, Count used) {
    if (used == ROWS)
        memcpy(to, block, ROWS * sizeof *block);
    else
        memcpy(to, block, used * sizeof *block);
}

/* Coordinates.predict, for a block. */
INLINE void predict(double *prediction, const Pass *p, Count place, const double *bounded) {
    typedef double Doubles __attribute__((vector_size(4 * LANES), aligned(8)));
    Doubles sums[2 * VECTORS] = {{0}};
    EACH(j, p->columns[place].parents) {
        const Doubles *parent =
            (const Doubles *)(bounded + (p->sources ? p->sources[place * p->slots + j] : j) * ROWS);
        EACH(v, 2 * VECTORS) sums[v] += p->regression[place * p->slots + j] * parent[v];
    }
    EACH(v, 2 * VECTORS) ((Doubles *)prediction)[v] = sums[v];
}

KERNEL(Pass) {
    const Layers *layers = task->layers;
    Count places = task->context + task->stages, rows = task->rows,
          blocks = smaller(BLOCKS, (rows + ROWS - 1) / ROWS);
    Count *lists = take(&room, 2 * layers->sizes[0] * sizeof(Count));
    Floats *features = take_units(&room, blocks * task->features),
           *units = take_units(&room, all_units(layers));
    Floats *anchors = take_units(&room, LOGITS + layers->most_outcomes);
    double *all_bounded = take(&room, blocks * places * ROWS * sizeof(double));
    Cells c = {task, .law = take(&room, sizeof(Law))};
    if (!room.start) return room.used;

    for (Count group = job * task->rows_a_job; group < smaller((job + 1) * task->rows_a_job, rows);
         group += GROUP)
        for (Count place = task->start ? task->context + task->start : 0; place < task->context + task->stop;
             place++) {
            const Column *column = c.column = task->columns + place;
            c.index = place - task->context, c.spread = task->spread[place];
            Stage s = c.index < 0 ? (Stage){LINE} : stage_of(layers, c.index, lists);
            for (Count b = 0, start = group; b < BLOCKS && start < rows; b++, start += ROWS) {
                Floats *x = task->lasting_features ? (Floats *)(task->lasting_features + start * task->features)
                                                : features + b * task->features * VECTORS;
                double *bounded = task->lasting_bounded ? task->lasting_bounded + start * places
                                                     : all_bounded + b * places * ROWS;
                double *prediction = c.prediction, residual[ROWS], values[ROWS];
                predict(prediction, task, place, bounded);
                c.start = start, c.used = smaller(rows - start, ROWS);
                EACH(f, c.index == task->start ? task->extra_count : 0)
                    EACH(v, VECTORS)
                        x[(column->first_feature - task->extra_count + f) * VECTORS + v] =
                            fetch(task->extras + f * rows + start + v * LANES, c.used - v * LANES);
                if (c.index < 0)
                    load(c.level, task->context_levels + place * rows + start, c.used);
                else {
                    Count cell = task->order[c.index] * rows + start;
                    c.stage = &s, c.at = c.index * rows + start,
                    c.stretch = task->stretches + c.index * STRETCH_SIZE;
                    c.draws = task->log_odds != NULL, c.scores = !c.draws;
                    memset(c.states, c.draws ? FREE : FIXED, ROWS);
                    if (task->states) {
                        memcpy(c.states, task->states + cell, c.used);
                        c.draws = c.used < ROWS;
                        EACH(r, ROWS) c.draws |= c.states[r] != FIXED, c.scores |= c.states[r] != FREE;
                    }
                    if (c.scores) load(values, task->values + cell, c.used);
                    memset(c.score, 0, sizeof c.score);
                    /* A network that sees nothing gives every block the same outputs. */
                    if (s.sizes[0] || !b)
                        c.outputs = forward(&s, task->parameters + c.index * s.parameters, x, s.features,
                                            units, NULL, (Jitter){0});
                    if (s.outcomes)
                        complete_mixed(&c, values, x, anchors);
                    else
                        complete_smooth(&c, values);
                    if (c.draws) store(task->values + cell, values, c.used);
                    if (task->lines && !s.outcomes) store(task->lines + c.at, values, c.used);
                    if (task->scores) store(task->scores + cell, c.score, c.used);
                }
                if (place + 1 == places) continue;
                double *own = bounded + place * ROWS, rate = 1 / c.spread;
                EACH(r, ROWS) residual[r] = (c.level[r] - prediction[r]) * rate;
                if (s.outcomes) {
                    memcpy(own, c.level, sizeof c.level);
                    EACH(r, ROWS) residual[r] *= values[r] == values[r];
                } else
                    bound(own, c.level);
                x += column->first_feature * VECTORS;
                if (s.law != DISCRETE)
                    describe(x, column, s.law, own, residual), x += (2 + 2 * column->frequencies) * VECTORS;
                if (s.outcomes) describe_flags(x, column, c.distance);
            }
        }
    return 0;
}
