// Codes times packed weights. Only one strip of the weights is ever wider than it is stored.
#ifndef LOWVIT_STRIPS_H
#define LOWVIT_STRIPS_H

#include "packing.h"
#include "products.h"
#include "windows.h"

enum { FEW_ROWS = 48 }; // below which widening weights costs too much beside their products
// Of codes that stay in the cache while all strips pass. Processors with the widest vectors have the largest caches.
enum { CHUNK_BYTES = 256 << 10, LARGE_CHUNK_BYTES = 640 << 10, CHUNK_ROWS = 288 };

static inline int chunk_rows(const linear_step *s, int bytes) {
  return most(FEW_ROWS, least(CHUNK_ROWS, bytes / s->inputs));
}

// An odd number of cache lines, so that rows do not compete for one set of the cache.
static inline int gathered_stride(const linear_step *s) { return padded(s->inputs + PIECE, CACHE_LINE) | CACHE_LINE; }

typedef struct {
  uint64_t panels, rows, sums, gathered, end;
} strips_scratch;

static inline strips_scratch scratch_for_strips(const linear_step *s, bool gathers) {
  strips_scratch at = {0};
  at.panels = take(&at.end, panel_room(padded(s->inputs, RUN)) * (STRIP / PANEL));
  at.rows = take(&at.end, BLOCK * row_room(s->inputs));
  at.sums = take(&at.end, BLOCK_BYTES);
  at.gathered = take(&at.end, (uint64_t)gathers * (chunk_rows(s, CHUNK_BYTES) + BLOCK) * gathered_stride(s));
  return at;
}

// The next strip comes from memory a part at a time, while this one is multiplied.
INLINE void fetch_weights(const worker *w, size_t start, size_t bytes) {
  const size_t end = (size_t)header_of(w->weights)->plain_bytes + header_of(w->weights)->decoded_bytes;
  for (size_t at = start; at < start + bytes && at < end; at += CACHE_LINE)
    PREFETCH(w->weights + at);
}

// A strip's floats lie far apart, which the processor does not foresee. They arrive while the sums are made.
INLINE void fetch_target(const worker *w, const linear_step *s, block b) {
  if (s->encode.kind != AS_FLOATS)
    return;
  const int32_t *table = in_weights(w, s->table);
  const float *target = (const float *)locate(w, s->target) + b.column;
  for (int row = b.rows.first; row < b.rows.end; row++) {
    const size_t to = most(table ? table[row] : row, 0);
    for (int i = 0; i < b.columns; i += PANEL)
      PREFETCH(target + to * s->target.stride + i);
  }
}

// A task is one strip of columns for one chunk of rows. A convolution gathers each chunk's windows first.
static void multiply_strips(const worker *w, const linear_step *s, const convolution_step *convolution) {
  // A thread keeps its rows from step to step, unless they are too few to repay widening all weights for them.
  const int owners = s->rows >= FEW_ROWS * w->threads ? w->threads : 1;
  const int chunk_bytes = LANES < 16 || convolution ? CHUNK_BYTES : LARGE_CHUNK_BYTES;
  const int chunks = owners * parts_of(s->rows, owners * chunk_rows(s, chunk_bytes));
  const int outputs = padded(s->outputs, PANEL), strips = parts_of(outputs, STRIP), runs = parts_of(s->inputs, RUN);
  const strips_scratch at = scratch_for_strips(s, convolution);
  int8_t *panels = (int8_t *)(w->scratch + at.panels);
  int32_t *sums = (int32_t *)(w->scratch + at.sums);
  const uint32_t *starts = in_weights(w, s->panels);
  const int32_t *rounds = in_weights(w, s->rounds);
  const size_t base = s->is_decoded ? header_of(w->weights)->plain_bytes : 0;
  product p =
      product_of(runs * RUN, convolution ? gathered_stride(s) : s->source.stride, STRIP, w->scratch + at.rows, 0);
  p.top = s->top;
  p.groups = parts_of(s->inputs, GROUP);
  const int64_t tiles = parts_of(s->rows, TILE_ROWS);
  int last_chunk = -1, last_column = -1;
  EACH_TASK (task, w, chunks * strips) {
    const int chunk = task / strips, column = task % strips * STRIP, count = least(STRIP, outputs - column) / PANEL;
    for (int i = 0; i < count && column != last_column; i++) {
      const uint32_t *start = starts + column / PANEL + i;
      widen(w->weights + base + start[0], start[1] - start[0], panels + i * p.panel_stride, runs);
      p.rounds = rounds[column / PANEL + i];
      prepare_panels(&p, panels + i * p.panel_stride, 1);
    }
    const int end = least((int)(tiles * (chunk + 1) / chunks) * TILE_ROWS, s->rows);
    const int first = (int)(tiles * chunk / chunks) * TILE_ROWS, blocks = parts_of(end - first, BLOCK);
    if (convolution && chunk != last_chunk)
      gather_windows(w, convolution, (range){first, end}, w->scratch + at.gathered, p.code_stride);
    last_chunk = chunk;
    last_column = column;
    const uint8_t *codes = convolution ? w->scratch + at.gathered : codes_at(w, s->source, first, 0);
    const size_t next = starts[column / PANEL + count], bytes = next - starts[column / PANEL];
    for (int i = 0, row = first; i < blocks; i++, row += BLOCK) {
      const block b = {sums, {row, least(row + BLOCK, end)}, column, count * PANEL};
      fetch_weights(w, base + next + bytes / blocks * i, bytes / blocks);
      fetch_target(w, s, b);
      p.rounds = INT32_MAX;
      for (int panel = 0; panel < count; panel++)
        p.rounds = least(p.rounds, rounds[column / PANEL + panel]);
      prepare_rows(&p, codes + (size_t)(row - first) * p.code_stride, b.rows.end - row);
      for (int panel = 0; panel < count; panel += TILE_PANELS) { // kernels with wider tiles have no use for rounds
        p.rounds = rounds[column / PANEL + panel];
        multiply(&p, codes + (size_t)(row - first) * p.code_stride, panels + panel * p.panel_stride,
                 sums + panel * PANEL, b.rows.end - row, least(TILE_PANELS, count - panel));
      }
      finish(w, s, b, false);
    }
  }
}

#endif
