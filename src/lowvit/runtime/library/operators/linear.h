// A quantized linear layer.
#include "../common/strips.h"

static inline uint64_t check_linear(file f, const linear_step *s) {
  const bool is_right = can_finish(f, s) && is_top(s->top) && has_panels(f, s) &&
                        holds_codes(f, s->source, s->rows, padded(s->inputs, RUN));
  return is_right ? scratch_for_strips(s, false).end : 0;
}

static inline void run_linear(const worker *w, const linear_step *s) { multiply_strips(w, s, NULL); }
