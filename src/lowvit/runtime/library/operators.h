// The table of operators. Each is one file, with the struct NAME_step, check_NAME and run_NAME.
#include "common/checks.h"
#include "common/places.h"

#include "operators/attention.h"
#include "operators/convolution.h"
#include "operators/copy.h"
#include "operators/depthwise.h"
#include "operators/float_attention.h"
#include "operators/float_linear.h"
#include "operators/image.h"
#include "operators/linear.h"
#include "operators/norms.h"
#include "operators/photo.h"
#include "operators/resample.h"
#include "operators/rotary.h"
#include "operators/rows.h"

// Files know an operator by its place here, so a new one goes last.
// clang-format off
#define OPERATORS(X) \
  X(rows) X(linear) X(attention) X(photo) X(image) X(convolution) X(depthwise) X(float_linear) X(float_attention) \
  X(copy) X(norms) X(rotary) X(resample)
// clang-format on
