// A convolution in which each channel has a filter of its own. `panels` holds a padded row for each of its `inputs`
// taps: of bytes if the source has codes, which floats then sum exactly, or else of floats.
#include "../common/windows.h"

typedef convolution_step depthwise_step;

typedef struct {
  uint64_t sums, filters, outside, pixels, end;
} depthwise_scratch;

static inline depthwise_scratch scratch_for_depthwise(const linear_step *s) {
  const uint64_t row_bytes = sizeof(float) * padded(s->outputs, PANEL);
  depthwise_scratch at = {0};
  at.sums = take(&at.end, BLOCK_BYTES);
  at.filters = take(&at.end, s->inputs * row_bytes);
  at.outside = take(&at.end, row_bytes);
  at.pixels = take(&at.end, sizeof(uint64_t) * BLOCK * s->inputs);
  return at;
}

static inline uint64_t check_depthwise(file f, const depthwise_step *s) {
  const linear_step *l = &s->layer;
  const bool is_right = has_windows(f, s) && taps_of(&s->windows) == l->inputs && s->windows.channels == l->outputs &&
                        has_words(f, l->panels, (int64_t)l->inputs * padded(l->outputs, PANEL) / (l->top ? 4 : 1));
  return is_right ? scratch_for_depthwise(l).end : 0;
}

INLINE void filter_block(const linear_step *s, const uint8_t **pixels, const float *filters, block b, bool has_codes) {
  const size_t stride = padded(s->outputs, PANEL);
  const int taps = s->inputs;
  for (int row = 0; row < b.rows.end - b.rows.first; row++, pixels += taps)
    for (int at = 0; at < b.columns; at += PANEL) {
      running_sum sum = no_sum();
      for (int tap = 0; tap < taps; tap++) {
        UNROLLED for (int i = 0; i < PER_PANEL; i++) {
          const int column = b.column + at + i * LANES;
          const floats x = has_codes ? from_bytes(pixels[tap] + column) : load((const float *)pixels[tap] + column);
          sum.parts[i] += x * load(filters + tap * stride + column);
        }
      }
      UNROLLED for (int i = 0; i < PER_PANEL; i++)
          store((float *)b.values + row * STRIP + at + i * LANES, sum.parts[i]);
    }
}

// A task is one block of windows.
static inline void run_depthwise(const worker *w, const depthwise_step *s) {
  const linear_step *l = &s->layer;
  const windows *v = &s->windows;
  const depthwise_scratch at = scratch_for_depthwise(l);
  const int outputs = padded(l->outputs, PANEL);
  const size_t size = l->top ? 1 : sizeof(float), stride = size * l->source.stride;
  const uint8_t *source = locate(w, l->source), *outside = memset(w->scratch + at.outside, v->fill, size * outputs);
  const uint8_t **pixels = (const uint8_t **)(w->scratch + at.pixels);
  float *filters = (float *)(w->scratch + at.filters);
  const void *given = in_weights(w, l->panels);
  for (size_t i = 0; i < (size_t)l->inputs * outputs; i++)
    filters[i] = l->top ? ((const int8_t *)given)[i] : ((const float *)given)[i];
  EACH_TASK (task, w, parts_of(l->rows, BLOCK)) {
    const range rows = {task * BLOCK, least((task + 1) * BLOCK, l->rows)};
    for (int row = rows.first, i = 0; row < rows.end; row++)
      for (int down = 0, top = top_of(v, row), left = left_of(v, row); down < v->kernel[0]; down++)
        for (int across = 0; across < v->kernel[1]; across++) {
          const int y = top + down * v->dilation[0], x = left + across * v->dilation[1];
          pixels[i++] = is_inside(v, y, x) ? source + ((size_t)y * v->sides[1] + x) * stride : outside;
        }
    for (int column = 0; column < outputs; column += STRIP) {
      const block b = {w->scratch + at.sums, rows, column, least(STRIP, outputs - column)};
      l->top ? filter_block(l, pixels, filters, b, true) : filter_block(l, pixels, filters, b, false);
      finish(w, l, b, true);
    }
  }
}
