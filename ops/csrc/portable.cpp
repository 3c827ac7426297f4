#include "instruction_set.h"

namespace portable {
#include "kernels.h"
}
