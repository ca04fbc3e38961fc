/* The kernels for any CPU: SSE2 on x86, and NEON on ARM. */

#define DESCRIBE_RECORDS
#include "records.h"

#ifndef LANES
#define LANES 4
#endif
#define NAMED(name) name##_default
#include "kernels.h"
