// For a compiler without vector types.
// build: all
#include "../simd/scalars.h"

#include "build.h"

const kernel_set lowvit_plain = {"plain", run_step};
