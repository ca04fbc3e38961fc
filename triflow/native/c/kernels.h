/* All kernels, for vectors of LANES numbers. The file that includes this one names them by NAMED. */

/* A kernel does one job of a task, or says how much scratch memory it needs if it gets none. Each
 * thread that enters takes a part of the scratch memory, and then jobs until none is left. */
#define KERNEL(Task)                                                                            \
    static Count run_##Task(const Task *task, Count job, Room room);                            \
    EXPORT void NAMED(run_##Task)(Jobs * jobs) {                                                \
        if (!jobs->scratch) {                                                                   \
            jobs->scratch_size = run_##Task(jobs->task, 0, (Room){0});                          \
            return;                                                                             \
        }                                                                                       \
        Room room = {(char *)jobs->scratch + TAKE_NEXT(jobs->threads) * jobs->scratch_size, 0}; \
        for (Count job; (job = jobs->stop - 1 - TAKE_NEXT(jobs->taken)) >= jobs->start;)        \
            run_##Task(jobs->task, job, room);                                                  \
    }                                                                                           \
    static Count run_##Task(const Task *task, Count job, Room room)
#define TAKE_NEXT(counter) __atomic_fetch_add(&(counter), 1, __ATOMIC_RELAXED)

/* The prior drives unused weights towards subnormal numbers, which many x86 CPUs are slow at. */
#ifdef __x86_64__
static unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
static void restore_mode(unsigned mode) { _mm_setcsr(mode); }
#else
static unsigned flush_subnormals(void) { return 0; }
static void restore_mode(unsigned mode) { (void)mode; }
#endif

#include "vectors.h"

#include "networks.h"

#include "laws.h"

#include "draws.h"
#include "optimizer.h"
#include "stretch.h"

#include "columns.h"
#include "games.h"

#include "limits.h"
#include "passes.h"
