/* Training steps, as in adversarial/stage_game.py. A job is one stage. */

/* A group of encoded rows, in blocks. Rows after the last real one repeat it. */
typedef struct {
    Count used, blocks, anchor_size;
    Floats *inputs, *points, *anchors;
} Group;

INLINE Group take_group(Room *room, const Layers *layers, const Encoded *e) {
    return (Group){0,
                   0,
                   e->anchor_size,
                   take_units(room, BLOCKS * layers->sizes[0]),
                   take_units(room, BLOCKS * 4),
                   take_units(room, BLOCKS * e->anchor_size)};
}

/* Rows `first` and on of `places`, or of all rows if there are none. */
static void gather(Group *g, const Stage *s, const Encoded *e, Count stage, const Count *places, Count first,
                   Count count) {
    g->used = smaller(count - first, GROUP), g->blocks = (g->used + ROWS - 1) / ROWS;
    EACH(r, g->blocks * ROWS) {
        Count at = first + smaller(r, g->used - 1), row = places ? places[at] : at,
              own = stage * e->rows + row;
        if (places) { /* the rows lie far apart */
            Count later = places[smaller(at + 8, count - 1)];
            for (Count i = 0; i < s->sizes[0]; i += 8)
                __builtin_prefetch(e->inputs + later * e->features + s->features[i]);
            __builtin_prefetch(e->points + (stage * e->rows + later) * e->point_size);
            __builtin_prefetch(e->anchors + (stage * e->rows + later) * e->anchor_size);
        }
        float *inputs = (float *)g->inputs + r / ROWS * s->sizes[0] * ROWS + r % ROWS;
        float *point = (float *)g->points + r / ROWS * 4 * ROWS + r % ROWS;
        float *anchors = (float *)g->anchors + r / ROWS * e->anchor_size * ROWS + r % ROWS;
        EACH(i, s->sizes[0]) inputs[i * ROWS] = e->inputs[row * e->features + s->features[i]];
        EACH(i, 4) point[i * ROWS] = i < e->point_size ? e->points[own * e->point_size + i] : 0;
        EACH(i, s->outcomes ? LOGITS + s->outcomes : 0)
            anchors[i * ROWS] = e->anchors[own * e->anchor_size + i];
    }
}

/* Vector v of block b. */
INLINE Point real_point(const Group *g, Count b, Count v) {
    const Floats *own = g->points + b * 4 * VECTORS + v;
    return (Point){own[0], own[VECTORS], own[2 * VECTORS], own[3 * VECTORS]};
}

INLINE const Floats *anchors_of(const Group *g, Count b, Count v) {
    return g->anchors + b * g->anchor_size * VECTORS + v;
}

/* Each block's outputs, one after another. */
static void run_frozen(Floats *outputs, const Stage *s, const float *parameters, const Group *g,
                       Floats *units) {
    Count size = s->sizes[s->depth] * VECTORS;
    EACH(b, g->blocks) {
        const Floats *x = g->inputs + b * s->sizes[0] * VECTORS;
        memcpy(outputs + b * size, forward(s, parameters, x, NULL, units, NULL, (Jitter){0}),
               size * sizeof(Floats));
    }
}

KERNEL(Scoring) {
    const Layers *layers = task->layers;
    const Encoded *e = task->encoded;
    Count *lists = take(&room, 2 * layers->sizes[0] * sizeof(Count));
    Group g = take_group(&room, layers, e);
    Floats *units = take_units(&room, all_units(layers));
    Law *law = take(&room, sizeof(Law));
    if (!room.start) return room.used;
    Stage s = stage_of(layers, job, lists);
    for (Count first = 0; first < e->rows; first += GROUP) {
        gather(&g, &s, e, e->stages[job], NULL, first, e->rows);
        EACH(b, g.blocks) {
            const Floats *x = g.inputs + b * s.sizes[0] * VECTORS;
            Floats *outputs =
                       forward(&s, task->parameters + job * s.parameters, x, NULL, units, NULL, (Jitter){0}),
                   scores[VECTORS];
            EACH(v, VECTORS) {
                set_law(law, &s, outputs + v, anchors_of(&g, b, v));
                scores[v] = log_density(law, real_point(&g, b, v));
            }
            memcpy(task->scores + job * e->rows + first + b * ROWS, scores,
                   smaller(g.used - b * ROWS, ROWS) * sizeof(float));
        }
    }
    return 0;
}

/* One stage's game on one group of rows. The players are the critics, and then the generator. */
typedef struct {
    const Game *game;
    Stage stage;
    Group group;
    Count step, first; /* of the group, in its batch */
    Floats *opponents; /* for each player and block, the outputs that others play against */
    Floats *units, *slopes, *spare;
    Law *own, *laws; /* that of the player who learns, and those of the opponents */
    Slopes *sums, *point_slopes;
} Table;

INLINE Floats *outputs_of(const Table *t, Count player, Count b) {
    return t->opponents + (player * BLOCKS + b) * t->stage.sizes[t->stage.depth] * VECTORS;
}

INLINE void set_opponent(const Table *t, Count player, Count b, Count v) {
    set_law(t->laws + player, &t->stage, outputs_of(t, player, b) + v, anchors_of(&t->group, b, v));
}

enum { CRITICS_OWN, CRITICS_FOR_GENERATOR, GENERATORS_OWN, PAIRS }; /* the step's pairs of draws */

/* The first or the mirrored draw of a pair, for the rows from `at` on in the batch. */
INLINE Point draw_from(const Table *t, const Law *law, Count pair, Count mirrored, Count at) {
    Count size = t->game->batch_size;
    const float *noise = t->game->noise + (t->step * PAIRS + pair) * 2 * size + at;
    Floats log_odds = fetch(noise + size, size - at);
    return draw(law, fetch(noise, size - at), mirrored ? -log_odds : log_odds);
}

/* stage_game.discriminator_loss. */
static void pull_critic(const Table *t, Count critic, Point real, Count at, Floats weight) {
    const Law *steady = t->laws + critic, *opponent = t->laws + t->game->committee;
    EACH(i, 3) {
        Point value = i ? as_fake(&t->stage, draw_from(t, t->own, CRITICS_OWN, i - 1, at)) : real;
        Floats doubt = sigmoid(log_density(opponent, value) - log_density(steady, value));
        log_density_with_slopes(t->own, value, t->point_slopes);
        add_slopes(t->sums, t->own, value, t->point_slopes, weight * (i ? 0.5f * (doubt - 0.5f) : -doubt));
    }
}

/* stage_game.generator_loss, against the mean density of the critics. */
static Floats pull_generator(const Table *t, Count at, Floats weight) {
    Count committee = t->game->committee;
    Floats loss = {0}, turns; /* the rows take their draws from the critics in turn */
    int turn = (at + t->game->generator->steps_taken + t->step) % committee;
    EACH(i, LANES) turns[i] = turn, turn = turn + 1 < committee ? turn + 1 : 0;
    weight /= 4;
    EACH(i, 4) {
        Point value = draw_from(t, i < 2 ? t->laws : t->own, CRITICS_FOR_GENERATOR + i / 2, i % 2, at);
        for (Count c = 1; i < 2 && c < committee; c++) {
            Point theirs = draw_from(t, t->laws + c, CRITICS_FOR_GENERATOR, i, at);
            value.lower = where(turns == (float)c, theirs.lower, value.lower);
            value.outcome = where(turns == (float)c, theirs.outcome, value.outcome);
        }
        value = as_fake(&t->stage, value);
        Floats top = log_density(t->laws, value), sum = all(1);
        for (Count c = 1; c < committee; c++) {
            Floats next = log_density(t->laws + c, value), ratio = exp_of(-size_of(next - top));
            sum = where(next > top, sum * ratio + 1, sum + ratio), top = most(top, next);
        }
        Floats logit =
            top + log_of(sum / (float)committee) - log_density_with_slopes(t->own, value, t->point_slopes);
        Floats doubt = sigmoid(-logit), capped = most(doubt, all(0.183939721f)); /* 1 / 2e */
        add_slopes(t->sums, t->own, value, t->point_slopes, weight * capped * log_of(2 * capped));
        Floats trust = sigmoid(logit);
        loss += weight * (doubt * log_of(2 * doubt) + trust * log_of(2 * trust));
    }
    return loss;
}

/* Adds a player's gradient on the group, and returns its loss if it is the generator. */
static float learn(const Table *t, const Player *p, Count player, Count row, float *gradient) {
    const Stage *s = &t->stage;
    const Game *game = t->game;
    const Group *g = &t->group;
    const float *parameters = p->values + row * s->parameters;
    Count block = s->units[s->depth] * VECTORS, committee = game->committee, size = game->batch_size;
    Count has_fold = committee > 1 && player < committee;
    Floats loss = {0};
    EACH(b, g->blocks) {
        Count first = t->first + b * ROWS;
        Floats *slopes = t->slopes + b * block;
        Floats *outputs =
            forward(s, parameters, g->inputs + b * s->sizes[0] * VECTORS, NULL, t->units + b * block, slopes,
                    (Jitter){game->jitter + first % GROUP, GROUP, p->dropout});
        if (player == committee)
            memcpy(outputs_of(t, player, b), outputs, s->sizes[s->depth] * VECTORS * sizeof(Floats));
        EACH(v, VECTORS) {
            Count at = first + v * LANES;
            Floats weight = {0};
            const Count *places = game->places + t->step * size + at;
            EACH(i, smaller(size - at, LANES))
                weight[i] = has_fold && game->folds[places[i]] == player ? 0 : 1.f / size;
            Point real = real_point(g, b, v);
            set_law(t->own, s, outputs + v, anchors_of(g, b, v));
            clear_slopes(t->sums, t->own);
            if (p->likelihood) {
                Floats pull = weight * (float)-p->likelihood;
                loss += pull * log_density_with_slopes(t->own, real, t->point_slopes);
                add_slopes(t->sums, t->own, real, t->point_slopes, pull);
            }
            if (player < committee) {
                set_opponent(t, player, b, v), set_opponent(t, committee, b, v);
                pull_critic(t, player, real, at, weight * (float)p->game);
            } else if (committee) {
                EACH(c, committee) set_opponent(t, c, b, v);
                loss += pull_generator(t, at, weight * (float)p->game);
            }
            if (s->cut) add_range_slopes(t->sums, t->own, t->point_slopes);
            pull_outputs(slopes + s->units[s->depth - 1] * VECTORS + v, t->own, outputs + v, t->sums);
        }
        backward(s, parameters, slopes, t->spare);
    }
    add_gradient(s, gradient, g->inputs, t->units, t->slopes, g->blocks);
    return total_of(loss);
}

KERNEL(Game) {
    const Layers *layers = task->layers;
    const Player *generator = task->generator, *critics = task->critics;
    Count committee = task->committee, units = all_units(layers), parameters = 0, widest = 0;
    EACH(k, layers->depth) {
        parameters += (layers->sizes[k] + 1) * layers->sizes[k + 1];
        widest = layers->sizes[k + 1] > widest ? layers->sizes[k + 1] : widest;
    }
    Count *lists = take(&room, 2 * layers->sizes[0] * sizeof(Count));
    Table t = {task, .group = take_group(&room, layers, task->encoded)};
    t.opponents = take_units(&room, (committee + 1) * BLOCKS * layers->sizes[layers->depth]);
    t.units = take_units(&room, BLOCKS * units), t.slopes = take_units(&room, BLOCKS * units),
    t.spare = take_units(&room, units);
    t.own = take(&room, sizeof(Law)), t.laws = take(&room, (committee + 1) * sizeof(Law));
    t.sums = take(&room, sizeof(Slopes)), t.point_slopes = take(&room, sizeof(Slopes));
    float *gradients = take(&room, (committee + 1) * parameters * sizeof(float));
    float *lengths = take(&room, layers->sizes[0] * sizeof(float));
    float *matrices = take(&room, 4 * widest * whole_blocks(widest) * sizeof(float));
    if (!room.start) return room.used;

    t.stage = stage_of(layers, job, lists);
    const Stage *s = &t.stage;
    const Count *seats = task->seats + job * committee;
    Count critics_learn = committee && critics->rates;
    memset(gradients, 0, (committee + 1) * parameters * sizeof(float));
    unsigned mode = flush_subnormals();
    for (t.step = 0; t.step < task->steps; t.step++) {
        for (t.first = 0; t.first < task->batch_size; t.first += GROUP) {
            gather(&t.group, s, task->encoded, task->encoded->stages[job],
                   task->places + t.step * task->batch_size, t.first, task->batch_size);
            EACH(c, committee)
                if (seats[c] >= 0)
                    run_frozen(outputs_of(&t, c, 0), s, critics->average + seats[c] * parameters, &t.group,
                               t.spare);
            if (generator->rates)
                task->losses[job] += learn(&t, generator, committee, job, gradients + committee * parameters);
            else if (critics_learn)
                run_frozen(outputs_of(&t, committee, 0), s, generator->average + job * parameters, &t.group,
                           t.spare);
            EACH(c, committee)
                if (critics_learn && seats[c] >= 0)
                    learn(&t, critics, c, seats[c], gradients + c * parameters);
        }
        const float *guide = task->guided ? critics->average + seats[0] * parameters : NULL;
        if (generator->rates)
            update(s, generator, task->recipe, job, t.step, gradients + committee * parameters, guide,
                   lengths, matrices);
        EACH(c, committee)
            if (critics_learn && seats[c] >= 0)
                update(s, critics, task->recipe, seats[c], t.step, gradients + c * parameters, NULL, lengths,
                       matrices);
    }
    restore_mode(mode);
    return 0;
}
