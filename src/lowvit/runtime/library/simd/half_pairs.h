// A tile for a processor that can multiply 16-bit numbers and add them in pairs: `dot_halves`. `halves_from` loads
// bytes as such numbers.
#include "vectors.h"

typedef uint16_t halves __attribute__((vector_size(sizeof(words))));
typedef int16_t signed_halves __attribute__((vector_size(sizeof(words))));

// Each group becomes its first two inputs and then its last two, in 16 bits.
INLINE void prepare_halves(const product *p, int8_t *panel) {
  int8_t *to = panel + p->prepared;
  for (int group = p->groups; group; group--, panel += GROUP_BYTES, to += 2 * GROUP_BYTES) {
    UNROLLED for (size_t at = 0; at < GROUP_BYTES; at += sizeof(words)) {
      const halves both = (halves)load_words(panel + at);
      const words even = (words)((signed_halves)(both << 8) >> 8), odd = (words)((signed_halves)both >> 8);
      store_words(to + at, (even & 0xffff) | odd << 16);
      store_words(to + GROUP_BYTES + at, even >> 16 | (odd & 0xffff0000));
    }
  }
}

INLINE void prepare_halves_row(const product *p, const uint8_t *codes, uint8_t *to) {
  for (size_t at = 0, end = (size_t)p->groups * GROUP; at < end; at += sizeof(words) / 2)
    store_words(to + 2 * at, halves_from(codes + at));
}

INLINE void halves_tile(const product *p, const int8_t *panel, int32_t *sums, int rows) {
  const size_t stride = row_room(p->groups * GROUP), sum_stride = p->sum_stride;
  const uint8_t *codes = p->prepared_rows, *const end = codes + (size_t)2 * p->groups * GROUP;
  words totals[TILE_ROWS][PER_PANEL];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) totals[row][i] = (words){0};
  }
  for (panel += p->prepared; codes != end; codes += GROUP, panel += GROUP_BYTES) {
    words b[PER_PANEL];
    UNROLLED for (int i = 0; i < PER_PANEL; i++) b[i] = load_words(panel + i * sizeof(words));
    UNROLLED for (int row = 0; row < rows; row++) {
      const words a = broadcast_word(codes + row * stride);
      UNROLLED for (int i = 0; i < PER_PANEL; i++) {
        totals[row][i] += dot_halves(a, b[i]);
        KEEP_IN_REGISTER(totals[row][i]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) store_words(sums + row * sum_stride + i * LANES, totals[row][i]);
  }
}
