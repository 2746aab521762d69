// For x86-64 with AVX-512 VNNI, where one instruction does 64 products at any width.
// build: x86_64 -mavx512f -mavx512bw -mavx512vnni
#include <immintrin.h>

#include "../simd/interface.h"

enum { LANES = 16, TILE_ROWS = 6, TILE_PANELS = 4 };
typedef float floats __attribute__((vector_size(64)));
typedef uint32_t words __attribute__((vector_size(64)));
typedef int32_t integers __attribute__((vector_size(64)));

INLINE floats splat(float x) { return _mm512_set1_ps(x); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats from_integers(words x) { return __builtin_convertvector((integers)x, floats); }

INLINE floats from_bytes(const uint8_t *from) {
  return from_integers((words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)));
}

INLINE void store_low_bytes(uint8_t *to, const words x[PANEL / LANES]) {
  _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x[0]));
}

INLINE floats swapped(floats x, int distance) {
  words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps((__m512i)(lanes ^ (uint32_t)distance), x);
}

INLINE void prepare(const product *p, int8_t *panel) { (void)p, (void)panel; }
INLINE void prepare_row(const product *p, const uint8_t *codes, uint8_t *to) { (void)p, (void)codes, (void)to; }

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  const size_t stride = p->code_stride, panel_stride = p->panel_stride, sum_stride = p->sum_stride;
  integers totals[TILE_ROWS][TILE_PANELS];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < panels; i++) totals[row][i] = (integers){0};
  }
  const uint8_t *end = codes + p->groups * GROUP;
  do {
    __m512i b[TILE_PANELS];
    UNROLLED for (int i = 0; i < panels; i++) b[i] = _mm512_loadu_si512(panel + i * panel_stride);
    UNROLLED for (int row = 0; row < rows; row++) {
      int32_t group;
      memcpy(&group, codes + row * stride, sizeof group);
      UNROLLED for (int i = 0; i < panels; i++) {
        totals[row][i] = (integers)_mm512_dpbusd_epi32((__m512i)totals[row][i], _mm512_set1_epi32(group), b[i]);
      }
    }
    codes += GROUP;
    panel += GROUP_BYTES;
  } while (codes != end);
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < panels; i++) memcpy(sums + row * sum_stride + i * PANEL, &totals[row][i], 64);
  }
}

#include "build.h"

const kernel_set lowvit_avx512 = {"avx512-vnni", run_step};
