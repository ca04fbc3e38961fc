/* All kernels, for vectors of LANES numbers. The file that includes this one names them by NAMED. */

/* A kernel does one job of a task, or says how much scratch memory it needs if it gets none. */
#define KERNEL(name, Task)                                                \
    static Count name(const Task *task, Count job, Room room);            \
    EXPORT Count NAMED(name)(const Task *task, Count job, char *scratch) { \
        return name(task, job, (Room){scratch, 0});                       \
    }                                                                     \
    static Count name(const Task *task, Count job, Room room)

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

#include "passes.h"
