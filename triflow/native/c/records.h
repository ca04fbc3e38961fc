/* All that Python passes to the kernels. The library carries each record's fields as text, from
 * which library.py builds the same structure and checks the types. Arrays are contiguous. */

#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef int64_t Count;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#ifdef DESCRIBE_RECORDS
#define RECORD(name, ...) typedef struct { __VA_ARGS__ } name; EXPORT const char *fields_of_##name = #__VA_ARGS__;
#else
#define RECORD(name, ...) typedef struct { __VA_ARGS__ } name;
#endif

/* Some jobs of a task, which is one of the records below. The last go first, as later stages see
 * more and take longer. */
RECORD(Jobs,
    const void *task;
    Count start, stop, taken, threads, scratch_size;
    int8_t *scratch;          /* (threads, scratch_size) */
)

/* flow.layers.Layers without its parameters. Those come as a matrix with one row a stage: the
 * weights of each depth, and then the biases. */
RECORD(Layers,
    Count depth, components, most_outcomes, most_segments;
    const Count *sizes;       /* (depth + 1): the inputs, the hidden units and the outputs */
    const Count *kinds;       /* (stages, 2): the kind of law, and the number of outcomes */
    const float *mask;        /* (stages, inputs) */
    const Count *sources;     /* (stages, inputs); none if input i is feature i */
    const float *log_shares, *places; /* (stages, most_outcomes) */
    const float *starts, *widths; /* (stages, most_segments) */
)

/* flow.coordinates.Encoded, with each row's features side by side. */
RECORD(Encoded,
    Count rows, features, point_size, anchor_size;
    const float *inputs;      /* (rows, features) */
    const float *points;      /* (all stages, rows, point_size) */
    const float *anchors;     /* (all stages, rows, anchor_size) */
    const Count *stages;      /* which of all stages each layer is */
)

RECORD(Scoring,
    const Layers *layers;
    const Encoded *encoded;
    const float *parameters;
    float *scores;            /* (stages, rows) */
)

/* adversarial.learners.Learner, and what it learns from. Without rates it only lends its average. */
RECORD(Player,
    Count stages, steps_taken;
    double rows, stride, pace; /* 0 for no prior, and for plain Adam */
    double game, likelihood;  /* the weights of the two losses */
    double dropout;
    float *values, *average, *mean, *square; /* (stages, parameters) */
    const float *precisions;  /* (parameters) */
    const float *lassos;      /* (stages, inputs) */
    const float *rates;       /* (steps, stages) */
)

/* The constants of the learners' steps. */
RECORD(Recipe,
    double first_beta, second_beta, largest_gradient, slowest_averaging, lasso_smoothing, half_pace_length;
)

/* Some steps of each stage's game. */
RECORD(Game,
    const Layers *layers;
    const Encoded *encoded;
    const Recipe *recipe;
    const Player *generator, *critics;
    Count steps, batch_size, committee, guided;
    const Count *seats;       /* (stages, committee): the critics' rows, or -1 */
    const Count *places;      /* (steps, batch_size): the encoded rows of each batch */
    const Count *folds;       /* (rows): the critic that leaves a row out */
    const float *noise;       /* (steps, 3 pairs, 2, batch_size): picks and log-odds */
    const float *jitter;      /* (hidden units, GROUP) */
    float *losses;            /* (stages): the generator's, summed over the steps */
)

/* columns.protocol.Limits: what the earlier columns demand of a mixed one, in each row. */
RECORD(Limits,
    double slack;
    const int8_t *barred;     /* (outcomes, rows) */
    const double *low, *high, *value, *base;
)

/* A place of a flow. All but the first line is of a columns.Mixed. */
RECORD(Column,
    Count first_feature, frequencies, parents;
    Count segments, grids, categories, flags, causes, first_effect;
    double grid_origin;
    const double *shares, *heaps, *segment_table, *grid_steps, *flagged, *flag_sizes;
    const Count *cause_features;
)

/* One pass through a flow's leading stages, which draws the free cells and scores the fixed ones. A
 * call does the stages from `start` to `stop`. */
RECORD(Pass,
    const Layers *layers;
    const Column *columns;    /* (places) */
    const float *parameters;
    Count rows, rows_a_job, context, stages, features, slots, effect_size, start, stop, extra_count;
    const Count *order;       /* (stages): each one's row among the columns */
    const double *regression; /* (places, slots) */
    const Count *sources;     /* the same; none if slot i holds place i */
    const double *spread;     /* (places) */
    const double *stretches;  /* (stages, 2 sides, knots and images, KNOTS) */
    const float *effects;     /* (rows of effects, effect_size) */
    const double *context_levels;  /* (context, rows) */
    const float *picks, *log_odds; /* (stages, rows); without log-odds all cells are fixed */
    const Count *inverted;    /* (stages): whether a draw is the quantile at its log-odds */
    const int8_t *states;     /* (columns, rows); none if all cells are free */
    double *values;           /* (columns, rows): levels, or a mixed column's values */
    double *lines;            /* (stages, rows), optional: where on its line each draw fell */
    double *scores;           /* (columns, rows), optional: the log-probability of what is known */
    const Limits *limits;     /* optional: those of the stage `start` */
    const float *extras;      /* (extra_count, rows): the last features of the stage before it */
    float *lasting_features;     /* (rows + GROUP, features), in blocks: for a pass of several calls */
    double *lasting_bounded;     /* (rows + GROUP, places), likewise */
)
