// A quantized convolution, as the product of its windows and its weights.
#include "../common/strips.h"

static inline uint64_t check_convolution(file f, const convolution_step *s) {
  const bool is_right = has_windows(f, s) && s->layer.top && has_panels(f, &s->layer) &&
                        taps_of(&s->windows) * s->windows.channels == s->layer.inputs;
  return is_right ? scratch_for_strips(&s->layer, true).end : 0;
}

static inline void run_convolution(const worker *w, const convolution_step *s) { multiply_strips(w, &s->layer, s); }
