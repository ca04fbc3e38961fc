/* float32 vectors of the machine's width, and functions of them good to about three last bits. */

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 3 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { ROWS = LANES * VECTORS }; /* a block, which stays in the first cache */

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Mask __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline))

INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Floats size_of(Floats x) { return (Floats)((Mask)x & 0x7fffffff); }

#if defined(__AVX__) && !defined(__AVX512F__) /* where compilers miss these single instructions */
INLINE Floats where(Mask m, Floats a, Floats b) { return __builtin_ia32_blendvps256(b, a, (Floats)m); }
INLINE Floats least(Floats a, Floats b) { return __builtin_ia32_minps256(b, a); }
INLINE Floats most(Floats a, Floats b) { return __builtin_ia32_maxps256(b, a); }
INLINE int any(Mask m) { return __builtin_ia32_movmskps256((Floats)m); }
#define IN_REGISTER(x) __asm__("" : "+x"(x))
#else
INLINE Floats where(Mask m, Floats a, Floats b) { return (Floats)((m & (Mask)a) | (~m & (Mask)b)); }
INLINE Floats least(Floats a, Floats b) { return where(b < a, b, a); }
INLINE Floats most(Floats a, Floats b) { return where(b > a, b, a); }
INLINE int any(Mask m) {
    int found = 0;
    for (int i = 0; i < LANES; i++) found |= m[i];
    return found;
}
#define IN_REGISTER(x)
#endif

/* Loads and stores that stop after `used` numbers. */
INLINE Floats fetch(const float *from, long used) {
    Floats x = {0};
    if (used >= LANES) return *(const Floats *)from;
    return __builtin_memcpy(&x, from, 4 * used), x;
}

INLINE void put(float *to, Floats x, long used) {
    if (used >= LANES) *(Floats *)to = x;
    else __builtin_memcpy(to, &x, 4 * used);
}

/* Adding this rounds to a whole number, which is then in the last bits. */
#define ROUNDER 12582912.0f

#define LOG2_E 1.44269504f

INLINE Floats two_to(Floats x) {
    x = least(most(x, all(-115)), all(115));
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
