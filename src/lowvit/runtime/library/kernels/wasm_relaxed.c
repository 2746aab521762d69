// For WebAssembly's relaxed SIMD, whose product of bytes takes its second factor as signed or as unsigned. An engine
// must always choose alike, and these kernels are for one that chooses unsigned, as those on x86 do.
#include "../simd/vector_types.h"

INLINE words dot_bytes(words codes, words weights) {
  return (words)wasm_i16x8_relaxed_dot_i8x16_i7x16((v128_t)weights, (v128_t)codes);
}

bool lowvit_has_unsigned_dot(void) {
  static const volatile uint32_t code = 255; // or the compiler would answer for the engine
  return dot_bytes((words){code}, (words){1})[0] == 255;
}

#include "../simd/byte_pairs.h"

#include "build.h"

const kernel_set lowvit_wasm_relaxed = {"wasm-relaxed", run_step};
