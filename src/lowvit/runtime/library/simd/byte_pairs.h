// The tile for a processor that can also multiply bytes and add them in pairs, in 16 bits: `dot_bytes`.
#include "half_pairs.h"

enum { FEWEST_ROUNDS = 3 }; // below which it is cheaper to widen each pair at once than to store sums so often

INLINE words widened(halves pairs) { return dot_halves((words)pairs, (words){0} + 0x00010001); }

// Sums of 16 bits wrap around, so only their end must be in range. Each starts at minus the centre times its weights,
// which halves its reach. What all those starts take from a column comes first.
INLINE void prepare_starts(const product *p, int8_t *panel) {
  int8_t *const totals = panel + p->prepared, *starts = totals + GROUP_BYTES;
  const uint16_t centre = (uint16_t)centre_of(p);
  words whole[PER_PANEL] = {0};
  for (int left = p->groups; left > 0; left -= p->rounds, starts += GROUP_BYTES) {
    halves sums[PER_PANEL] = {0};
    for (int round = least(left, p->rounds); round; round--, panel += GROUP_BYTES) {
      UNROLLED for (int i = 0; i < PER_PANEL; i++) {
        sums[i] += (halves)dot_bytes((words){0} + 0x01010101, load_words(panel + i * sizeof(words)));
      }
    }
    UNROLLED for (int i = 0; i < PER_PANEL; i++) {
      whole[i] += widened(sums[i]);
      store_words(starts + i * sizeof(words), (words) - (sums[i] * centre));
    }
  }
  UNROLLED for (int i = 0; i < PER_PANEL; i++) store_words(totals + i * sizeof(words), whole[i] * (uint32_t)centre);
}

// Narrow codes let sums stay in 16 bits, so that each byte takes half the multiplications.
INLINE void narrow_tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows) {
  const size_t stride = p->code_stride, sum_stride = p->sum_stride, span = (size_t)p->rounds * GROUP_BYTES;
  const int8_t *const last = panel + (size_t)p->groups * GROUP_BYTES, *starts = panel + p->prepared;
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++)
        store_words(sums + row * sum_stride + i * LANES, load_words(starts + i * sizeof(words)));
  }
  do {
    const int8_t *const end = (size_t)(last - panel) < span ? last : panel + span;
    halves pairs[TILE_ROWS][PER_PANEL];
    starts += GROUP_BYTES;
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < PER_PANEL; i++) pairs[row][i] = (halves)load_words(starts + i * sizeof(words));
    }
    do {
      words b[PER_PANEL];
      UNROLLED for (int i = 0; i < PER_PANEL; i++) b[i] = load_words(panel + i * sizeof(words));
      UNROLLED for (int row = 0; row < rows; row++) {
        const words a = broadcast_word(codes + row * stride);
        UNROLLED for (int i = 0; i < PER_PANEL; i++) {
          pairs[row][i] += (halves)dot_bytes(a, b[i]);
          KEEP_IN_REGISTER(pairs[row][i]);
        }
      }
      codes += GROUP;
      panel += GROUP_BYTES;
    } while (panel != end);
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < PER_PANEL; i++) {
        int32_t *to = sums + row * sum_stride + i * LANES;
        store_words(to, load_words(to) + widened(pairs[row][i]));
      }
    }
  } while (panel != last);
}

INLINE void medium_tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows) {
  const size_t stride = p->code_stride, sum_stride = p->sum_stride;
  words totals[TILE_ROWS][PER_PANEL];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) totals[row][i] = (words){0};
  }
  for (const int8_t *end = panel + p->groups * GROUP_BYTES; panel != end; panel += GROUP_BYTES, codes += GROUP) {
    UNROLLED for (int row = 0; row < rows; row++) {
      const words a = broadcast_word(codes + row * stride);
      UNROLLED for (int i = 0; i < PER_PANEL; i++) {
        totals[row][i] += widened((halves)dot_bytes(a, load_words(panel + i * sizeof(words))));
        KEEP_IN_REGISTER(totals[row][i]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) store_words(sums + row * sum_stride + i * LANES, totals[row][i]);
  }
}

// As functions of their own, they keep all their addresses in registers.
__attribute__((noinline)) static void whole_narrow_tile(const product *p, const uint8_t *codes, const int8_t *panel,
                                                        int32_t *sums) {
  narrow_tile(p, codes, panel, sums, TILE_ROWS);
}

__attribute__((noinline)) static void whole_halves_tile(const product *p, const int8_t *panel, int32_t *sums) {
  halves_tile(p, panel, sums, TILE_ROWS);
}

INLINE void prepare(const product *p, int8_t *panel) {
  if (p->rounds >= FEWEST_ROUNDS)
    prepare_starts(p, panel);
  else if (!p->rounds)
    prepare_halves(p, panel);
}

INLINE void prepare_row(const product *p, const uint8_t *codes, uint8_t *to) {
  if (!p->rounds)
    prepare_halves_row(p, codes, to);
}

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  if (p->rounds >= FEWEST_ROUNDS)
    rows == TILE_ROWS ? whole_narrow_tile(p, codes, panel, sums) : narrow_tile(p, codes, panel, sums, rows);
  else if (p->rounds)
    medium_tile(p, codes, panel, sums, rows);
  else
    rows == TILE_ROWS ? whole_halves_tile(p, panel, sums) : halves_tile(p, panel, sums, rows);
}
