/* float32 vectors of LANES numbers, and functions of them good to about three last bits. */

/* A block of rows goes through a whole network while it is in the first cache. In a block, unit i
 * of all rows is the VECTORS vectors from i * VECTORS on. Each network serves a group of blocks in
 * turn, so that its weights are fetched once for all. */
enum { VECTORS = 4, ROWS = LANES * VECTORS, GROUP = 256, BLOCKS = GROUP / ROWS };

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int Mask __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (Count i = 0; i < (count); i++)

INLINE Count smaller(Count a, Count b) { return a < b ? a : b; }
INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Floats size_of(Floats x) { return (Floats)((Mask)x & 0x7fffffff); }

#if LANES == 8 /* compilers miss these single instructions */
INLINE Floats where(Mask m, Floats a, Floats b) { return _mm256_blendv_ps(b, a, (Floats)m); }
INLINE Floats least(Floats a, Floats b) { return _mm256_min_ps(b, a); }
INLINE Floats most(Floats a, Floats b) { return _mm256_max_ps(b, a); }
INLINE int any(Mask m) { return _mm256_movemask_ps((Floats)m); }
#define IN_REGISTER(x) __asm__("" : "+x"(x))
#else
INLINE Floats where(Mask m, Floats a, Floats b) { return (Floats)((m & (Mask)a) | (~m & (Mask)b)); }
INLINE Floats least(Floats a, Floats b) { return where(b < a, b, a); }
INLINE Floats most(Floats a, Floats b) { return where(b > a, b, a); }
INLINE int any(Mask m) {
    int found = 0;
    EACH(i, LANES) found |= m[i];
    return found;
}
#define IN_REGISTER(x)
#endif

INLINE Floats only(Mask m, Floats x) { return (Floats)(m & (Mask)x); }
INLINE Floats within(Floats x, float limit) { return least(most(x, all(-limit)), all(limit)); }

typedef float Four __attribute__((vector_size(16), aligned(4)));

INLINE Four folded(Floats x) {
    union {
        Floats whole;
        Four parts[LANES / 4];
    } own = {x};
    Four sum = own.parts[0];
    for (int i = 1; i < LANES / 4; i++) sum += own.parts[i];
    return sum;
}

INLINE Four in_pairs(Four a, Four b) {
    return (Four){a[0], a[2], b[0], b[2]} + (Four){a[1], a[3], b[1], b[3]};
}

/* The sum of each of four vectors. */
INLINE Four totals_of(const Floats x[4]) {
    return in_pairs(in_pairs(folded(x[0]), folded(x[1])), in_pairs(folded(x[2]), folded(x[3])));
}

INLINE float total_of(Floats x) {
    Four sum = folded(x);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* A load that has zeros after `used` numbers. */
INLINE Floats fetch(const float *from, Count used) {
    if (used >= LANES) return *(const Floats *)from;
    float some[LANES] = {0};
    EACH(i, used) some[i] = from[i];
    return *(const Floats *)some;
}

/* Scratch memory, which Python owns. A kernel first takes all that it needs, and returns the count
 * of bytes if it was given none. */
typedef struct {
    char *start;
    Count used;
} Room;

INLINE void *take(Room *room, Count bytes) {
    void *place = room->start ? room->start + room->used : NULL;
    room->used += (bytes + 63) / 64 * 64;
    return place;
}

INLINE Floats *take_units(Room *room, Count units) { return take(room, units * ROWS * sizeof(float)); }

/* Adding this rounds to a whole number, which is then in the last bits. */
#define ROUNDER 12582912.0f

#define LOG2_E 1.44269504f
#define PI 3.14159265f

INLINE Floats rounded(Floats x) { return x + ROUNDER - ROUNDER; }

INLINE Floats two_to(Floats x) {
#if LANES == 8 /* a clamp of the bits leaves the multipliers free */
    x = (Floats)_mm256_min_epu32(_mm256_min_epi32((__m256i)x, (__m256i)all(115)), (__m256i)all(-115));
#else
    x = within(x, 115);
#endif
    Floats shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
    Floats fit = 0.0555089295f + r * (0.00967169794f + r * 0.00132186725f); /* by least squares */
    fit = 1 + r * (0.693146856f + r * (0.24022238f + r * fit));
    return (Floats)((Mask)fit + ((Mask)shifted << 23));
}

INLINE Floats exp_of(Floats x) { return two_to(x * LOG2_E); }

INLINE Floats log_of(Floats x) {
    Mask power = ((Mask)x - 0x3f3504f3) >> 23; /* leaves a factor between sqrt(1/2) and sqrt(2) */
    Floats rest = (Floats)((Mask)x - (power << 23)), s = (rest - 1) / (rest + 1), q = s * s;
    Floats series = 2 + q * (2 / 3.f + q * (2 / 5.f + q * (2 / 7.f + q * (2 / 9.f))));
    return s * series + __builtin_convertvector(power, Floats) * 0.693147181f;
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + two_to(x * -LOG2_E)); }

INLINE void sine_and_cosine(Floats x, Floats *sine, Floats *cosine) {
    Floats shifted = x * 0.318309886f + ROUNDER, halves = shifted - ROUNDER;
    Floats r = x - halves * 3.140625f - halves * 9.67653590e-4f, q = r * r;
    Floats s = 1 / 120.f - q * (1 / 5040.f - q * (1 / 362880.f - q * (1 / 39916800.f)));
    Floats c = 1 / 720.f - q * (1 / 40320.f - q * (1 / 3628800.f - q * (1 / 479001600.f)));
    Mask sign = (Mask)shifted << 31;
    *sine = (Floats)((Mask)(r - r * q * (1 / 6.f - q * s)) ^ sign);
    *cosine = (Floats)((Mask)(1 - q * (0.5f - q * (1 / 24.f - q * c))) ^ sign);
}
