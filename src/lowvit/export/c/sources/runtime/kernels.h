// All steps, built from the vectors and the tile of the file that includes this.
#include "vectors.h"

INLINE const void *in_weights(const worker *w, stored at) { return at ? w->weights + at : NULL; }

INLINE const uint8_t *decoded_parts(const worker *w) { return w->weights + header_of(w->weights)->plain_bytes; }

INLINE void *locate(const worker *w, place p) {
  if (p.in == IN_WORKSPACE)
    return w->workspace + p.at;
  if (p.in == IN_OUTPUTS)
    return (uint8_t *)w->outputs + p.at;
  if (p.in == IN_DECODED)
    return (void *)(decoded_parts(w) + p.at);
  return p.in == IN_WEIGHTS ? (void *)(w->weights + p.at) : NULL;
}

INLINE void tiles(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
#ifdef TILES_ADD_TO_SUMS
  start_sums(p, panel, sums, rows);
#endif
  int row = 0;
  for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
    tile(p, codes + row * p->code_stride, panel, sums + row * p->sum_stride, TILE_ROWS, panels);
  for (; row < rows; row++)
    tile(p, codes + row * p->code_stride, panel, sums + row * p->sum_stride, 1, panels);
}

static void multiply(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  int i = 0;
  for (; TILE_PANELS > 1 && i + TILE_PANELS <= panels; i += TILE_PANELS)
    tiles(p, codes, panel + i * p->panel_stride, sums + i * PANEL, rows, TILE_PANELS);
  for (; TILE_PANELS > 2 && i + 2 <= panels; i += 2)
    tiles(p, codes, panel + i * p->panel_stride, sums + i * PANEL, rows, 2);
  for (; i < panels; i++)
    tiles(p, codes, panel + i * p->panel_stride, sums + i * PANEL, rows, 1);
}

#include "attention.h"
#include "linear.h"
#include "rows.h"

#define RUNNER(name)                                                                                                   \
  static void name##_runner(const worker *w, const void *fields) { run_##name(w, fields); }
OPERATORS(RUNNER)

static void run_step(const worker *w, const step *s) {
#define ENTRY(name) name##_runner,
  static void (*const runners[])(const worker *, const void *) = {OPERATORS(ENTRY)};
  runners[s->kind](w, w->weights + s->fields);
}
