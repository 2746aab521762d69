// Vectors of 16 bytes, in the types that GCC and Clang have for any processor.
#include "interface.h"

enum { LANES = 4, TILE_ROWS = 2, TILE_PANELS = 1 };
typedef float floats __attribute__((vector_size(16)));
typedef uint32_t words __attribute__((vector_size(16)));
typedef int32_t integers __attribute__((vector_size(16)));

INLINE floats splat(float x) { return (floats){x, x, x, x}; }
INLINE floats from_integers(words x) { return __builtin_convertvector((integers)x, floats); }

INLINE floats swapped(floats x, int distance) {
  return distance == 2 ? (floats){x[2], x[3], x[0], x[1]} : (floats){x[1], x[0], x[3], x[2]};
}

INLINE words broadcast_word(const void *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  return (words){word, word, word, word};
}

// Multiplying moves each byte to the top of its lane.
INLINE floats from_bytes(const uint8_t *from) {
  return from_integers(broadcast_word(from) * (words){1 << 24, 1 << 16, 1 << 8, 1} >> 24);
}

// The types have no operator for the following, which are single instructions on most processors.
#if defined(__wasm_simd128__)
#include <wasm_simd128.h>
INLINE floats smaller(floats a, floats b) { return (floats)wasm_f32x4_pmin((v128_t)b, (v128_t)a); }
INLINE floats larger(floats a, floats b) { return (floats)wasm_f32x4_pmax((v128_t)b, (v128_t)a); }
INLINE words dot_halves(words a, words b) { return (words)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b); }
INLINE words halves_from(const uint8_t *from) { return (words)wasm_u16x8_load8x8(from); }
#elif defined(__SSE2__)
#include <emmintrin.h>
INLINE floats smaller(floats a, floats b) { return _mm_min_ps(a, b); }
INLINE floats larger(floats a, floats b) { return _mm_max_ps(a, b); }
INLINE words dot_halves(words a, words b) { return (words)_mm_madd_epi16((__m128i)a, (__m128i)b); }
INLINE words halves_from(const uint8_t *from) {
  return (words)_mm_unpacklo_epi8(_mm_loadl_epi64((const void *)from), _mm_setzero_si128());
}
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+x"(x))
#else
INLINE floats chosen(integers first, floats a, floats b) {
  return (floats)((first & (integers)a) | (~first & (integers)b));
}
INLINE floats smaller(floats a, floats b) { return chosen(a < b, a, b); }
INLINE floats larger(floats a, floats b) { return chosen(a > b, a, b); }
INLINE words dot_halves(words codes, words b) {
  return (codes & 0xffff) * (words)((integers)(b << 16) >> 16) + (codes >> 16) * (words)((integers)b >> 16);
}
INLINE words halves_from(const uint8_t *from) {
  typedef uint8_t eight_bytes __attribute__((vector_size(8)));
  typedef uint16_t eight_halves __attribute__((vector_size(16)));
  eight_bytes bytes;
  memcpy(&bytes, from, sizeof bytes);
  return (words) __builtin_convertvector(bytes, eight_halves);
}
#endif
#ifndef KEEP_IN_REGISTER
#define KEEP_IN_REGISTER(x) (void)(x)
#endif

INLINE void store_low_bytes(uint8_t *to, const words x[PANEL / LANES]) {
  typedef uint32_t sixteen_words __attribute__((vector_size(4 * PANEL)));
  typedef uint16_t sixteen_halves __attribute__((vector_size(2 * PANEL)));
  typedef uint8_t sixteen_bytes __attribute__((vector_size(PANEL)));
  sixteen_words all;
  memcpy(&all, x, sizeof all);
  const sixteen_bytes low = __builtin_convertvector(__builtin_convertvector(all, sixteen_halves), sixteen_bytes);
  memcpy(to, &low, sizeof low);
}
