// The step that multiplies codes by weights. Only one strip of the weights is ever wider than it is stored.

enum { FEW_ROWS = 48 }; // below which widening weights costs too much beside their products
// Of codes that stay in the cache while all strips pass. Processors with the widest vectors have the largest caches.
enum { CHUNK_BYTES = (LANES < 16 ? 256 : 640) << 10, CHUNK_ROWS = 288 };

// A run of b-bit weights is b blocks of GROUP_BYTES. Their bits lie in fields of 8, 4, 2 and 1, the widest lowest and
// first, so that no field crosses a byte. Each holds its code plus 2^(b-1).
INLINE void widen_runs(const uint8_t *packed, int8_t *panel, int runs, int bits) {
  const uint32_t each_byte = 0x01010101;
  for (; runs; runs--, packed += bits * GROUP_BYTES, panel += RUN * PANEL)
    for (size_t at = 0; at < GROUP_BYTES; at += sizeof(words)) {
      UNROLLED for (int group = 0; group < RUN / GROUP; group++) {
        words x = bits_of(splat(0));
        int below = 0;
        UNROLLED for (int field = 8; field; field /= 2) {
          if (bits & field) {
            words block = load_words(packed + (below + group * field / 8) * GROUP_BYTES + at);
            x |= (block >> group * field % 8 & each_byte * ((1 << field) - 1)) << below;
            below += field;
          }
        }
        x += each_byte * (128 - (1 << (bits - 1))); // no byte carries, and flipping its top bit then takes 128 off
        store_words(panel + group * GROUP_BYTES + at, x ^ each_byte * 128);
      }
    }
}

static void widen(const uint8_t *packed, size_t bytes, int8_t *panel, int runs) {
  const int bits = (int)(bytes / runs / GROUP_BYTES);
  UNROLLED for (int known = 2; known <= 8; known++) {
    if (bits == known)
      widen_runs(packed, panel, runs, known);
  }
}

typedef struct {
  int first, end;
} range;

// The sums of some rows and columns, which become floats in place.
typedef struct {
  void *values;
  range rows;
  int column, columns;
} block;

INLINE void pass(const worker *w, const linear_step *s, block b, bool scales, bool by_token, bool to_target) {
  const float *scale = (const float *)in_weights(w, s->scale) + b.column;
  const float *shift = (const float *)in_weights(w, s->shift) + b.column;
  const float *totals = by_token ? (const float *)in_weights(w, s->totals) + b.column : NULL;
  const float *tokens = locate(w, s->tokens), *addends = to_target ? locate(w, s->addend) : NULL;
  const int32_t *table = in_weights(w, s->table);
  const size_t stride = s->target.stride, addend_stride = s->addend.stride;
  float *values = b.values, *target = locate(w, s->target);
  for (int row = b.rows.first; row < b.rows.end; row++, values += STRIP) {
    const int to = table ? table[row] : row;
    if (to < 0)
      continue;
    const floats step = splat(by_token ? tokens[2 * row] : 1), lift = splat(by_token ? -tokens[2 * row + 1] : 0);
    const float *addend = addends ? addends + to * addend_stride + b.column : NULL;
    float *result = to_target ? target + to * stride + b.column : values;
    for (int at = 0; at < b.columns; at += PANEL) {
      UNROLLED for (int part = 0; part < PER_PANEL; part++) {
        const int i = at + part * LANES;
        floats y = scales ? from_integers(load_words(values + i)) : load(values + i);
        if (by_token)
          y = multiply_add(lift, load(totals + i), y) * step;
        if (scales)
          y = multiply_add(y, load(scale + i), load(shift + i));
        store(result + i, addend ? y + load(addend + i) : y);
      }
    }
  }
}

INLINE void scale_sums(const worker *w, const linear_step *s, block b, bool to_target) {
  if (s->totals)
    pass(w, s, b, true, true, to_target);
  else
    pass(w, s, b, true, false, to_target);
}

static void finish(const worker *w, const linear_step *s, block b) {
  if (!s->function && s->encode.kind == AS_FLOATS) {
    scale_sums(w, s, b, true);
    return;
  }
  scale_sums(w, s, b, false);
  if (s->function)
    activate(b.values, (b.rows.end - b.rows.first) * STRIP, s->function);
  if (s->encode.kind == AS_FLOATS) {
    pass(w, s, b, false, false, true);
    return;
  }
  const encoder e = encoder_for((grid){s->encode.step, s->encode.zero, 0, s->encode.top});
  const size_t stride = s->target.stride;
  const float *values = b.values;
  uint8_t *codes = (uint8_t *)locate(w, s->target) + b.column;
  for (int row = b.rows.first; row < b.rows.end; row++, values += STRIP)
    encode_row(values, b.columns, e, codes + row * stride);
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

// A task is one strip of columns for one chunk of rows.
static void run_linear(const worker *w, const linear_step *s) {
  // A thread keeps its rows from step to step, unless they are too few to repay widening all weights for them.
  const int owners = s->rows >= FEW_ROWS * w->threads ? w->threads : 1;
  const int chunks = owners * parts_of(s->rows, owners * most(FEW_ROWS, least(CHUNK_ROWS, CHUNK_BYTES / s->inputs)));
  const int outputs = padded(s->outputs, PANEL), strips = parts_of(outputs, STRIP), runs = parts_of(s->inputs, RUN);
  const linear_scratch at = scratch_for_linear(s);
  int8_t *panels = (int8_t *)(w->scratch + at.panels);
  int32_t *sums = (int32_t *)(w->scratch + at.sums);
  const uint8_t *codes = locate(w, s->source);
  const uint32_t *starts = in_weights(w, s->panels);
  const int32_t *rounds = in_weights(w, s->rounds);
  const size_t base = s->is_decoded ? header_of(w->weights)->plain_bytes : 0;
  product p = {s->source.stride, STRIP, (size_t)runs * RUN * PANEL, parts_of(s->inputs, GROUP), 0, s->top};
  const int64_t tiles = parts_of(s->rows, TILE_ROWS);
  EACH_TASK (task, w, chunks * strips) {
    const int chunk = task / strips, column = task % strips * STRIP, count = least(STRIP, outputs - column) / PANEL;
    for (int i = 0; i < count; i++) {
      const uint32_t *start = starts + column / PANEL + i;
      widen(w->weights + base + start[0], start[1] - start[0], panels + i * p.panel_stride, runs);
    }
    const int end = least((int)(tiles * (chunk + 1) / chunks) * TILE_ROWS, s->rows);
    const int first = (int)(tiles * chunk / chunks) * TILE_ROWS, blocks = parts_of(end - first, BLOCK);
    const size_t next = starts[column / PANEL + count], bytes = next - starts[column / PANEL];
    for (int i = 0, row = first; i < blocks; i++, row += BLOCK) {
      const block b = {sums, {row, least(row + BLOCK, end)}, column, count * PANEL};
      fetch_weights(w, base + next + bytes / blocks * i, bytes / blocks);
      fetch_target(w, s, b);
      for (int panel = 0; panel < count; panel += TILE_PANELS) { // kernels with wider tiles have no use for rounds
        p.rounds = rounds[column / PANEL + panel];
        multiply(&p, codes + (size_t)row * p.code_stride, panels + panel * p.panel_stride, sums + panel * PANEL,
                 b.rows.end - row, least(TILE_PANELS, count - panel));
      }
      finish(w, s, b);
    }
  }
}
