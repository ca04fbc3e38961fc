/* columns.Stretch for one value. Few values lie beyond a first knot, so this need not be fast. A
 * stage's table has, for each side, the knots and then their images. */

enum { KNOTS = 9, STRETCH_SIZE = 2 * 2 * KNOTS };

typedef struct { /* as cdfs.rational.Piece */
    double left, width, bottom, height, left_slope, right_slope;
} Piece;

INLINE int is_outer(double x, const double *table) { return (x < -table[0]) | (x > table[2 * KNOTS]); }

static double slope_at(const double *knots, int k) {
    const double *images = knots + KNOTS;
    if (k == 0 || k == KNOTS - 1) return 1;
    return sqrt((images[k + 1] - images[k]) / (knots[k + 1] - knots[k]) * (images[k] - images[k - 1]) /
                (knots[k] - knots[k - 1]));
}

/* The piece that holds x, among the knots (row 0) or their images (row 1). */
static Piece piece_at(double x, const double *table, int row) {
    const double *knots = table + (x > 0) * 2 * KNOTS, *images = knots + KNOTS;
    int k = 0;
    while (k < KNOTS - 2 && fabs(x) >= knots[row * KNOTS + k + 1]) k++;
    return (Piece){knots[k],           knots[k + 1] - knots[k], images[k], images[k + 1] - images[k],
                   slope_at(knots, k), slope_at(knots, k + 1)};
}

static double stretched(double x, const double *table, double *slope) {
    *slope = 1;
    if (!is_outer(x, table)) return x;
    Piece p = piece_at(x, table, 0);
    double share = fmin((fabs(x) - p.left) / p.width, 1), rest = 1 - share, chord = p.height / p.width;
    double below = share * (chord * share + p.left_slope * rest);
    double total = below + rest * (chord * rest + p.right_slope * share);
    *slope = chord * chord / (total * total) *
             (p.right_slope * share * share + 2 * chord * share * rest + p.left_slope * rest * rest);
    return copysign(p.bottom + p.height * below / total + *slope * fmax(fabs(x) - p.left - p.width, 0), x);
}

static double unstretched(double x, const double *table) {
    if (!is_outer(x, table)) return x;
    Piece p = piece_at(x, table, 1);
    double rise = fmin((fabs(x) - p.bottom) / p.height, 1), chord = p.height / p.width;
    double a = chord * (1 - rise), c = chord * rise, b = p.left_slope * (1 - rise) - p.right_slope * rise;
    double total = fabs(b) + sqrt(b * b + 4 * a * c);
    double share = b > 0 ? 2 * c / (2 * c + total) : total / (total + 2 * a);
    return copysign(p.left + share * p.width + fmax(fabs(x) - p.bottom - p.height, 0) / p.right_slope, x);
}
