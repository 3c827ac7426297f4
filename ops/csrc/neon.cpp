#if defined(__aarch64__)
#include <arm_neon.h>

#include "instruction_set.h"

#define KERNELS_NEON
namespace neon {
#include "kernels.h"
}
#endif
