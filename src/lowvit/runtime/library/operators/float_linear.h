// A linear layer or a convolution that was left in float. For each PANEL of outputs, `panels` holds a row for each
// input. A linear layer's windows are single pixels.
#include "../common/products.h"
#include "../common/windows.h"

typedef convolution_step float_linear_step;

static inline size_t float_window_stride(const linear_step *s) { return padded(s->inputs + PIECE, PANEL); }

static inline uint64_t check_float_linear(file f, const float_linear_step *s) {
  const linear_step *l = &s->layer;
  const bool is_right = has_windows(f, s) && !l->top && taps_of(&s->windows) * s->windows.channels == l->inputs &&
                        has_words(f, l->panels, (int64_t)l->inputs * padded(l->outputs, PANEL));
  return is_right ? BLOCK_BYTES + sizeof(float) * BLOCK * float_window_stride(l) : 0;
}

// A task is one strip of columns for one block of rows.
static inline void run_float_linear(const worker *w, const float_linear_step *s) {
  const linear_step *l = &s->layer;
  const int outputs = padded(l->outputs, PANEL), strips = parts_of(outputs, STRIP);
  const matrix gathered = {(float *)(w->scratch + BLOCK_BYTES), float_window_stride(l)};
  float *sums = (float *)w->scratch, *weights = (float *)in_weights(w, l->panels);
  int last = -1;
  EACH_TASK (task, w, parts_of(l->rows, BLOCK) * strips) {
    const int first = task / strips * BLOCK, column = task % strips * STRIP;
    const block b = {sums, {first, least(first + BLOCK, l->rows)}, column, least(STRIP, outputs - column)};
    if (first != last)
      gather_windows(w, s, b.rows, (uint8_t *)gathered.values, sizeof(float) * gathered.stride);
    last = first;
    for (int at = 0; at < b.columns; at += PANEL)
      multiply_floats(gathered, (matrix){weights + (size_t)(column + at) * l->inputs, PANEL},
                      (matrix){sums + at, STRIP}, b.rows.end - first, l->inputs);
    finish(w, l, b, true);
  }
}
