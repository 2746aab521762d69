// Stands in for the compiler's header, so that the AVX-512 kernels run on a processor with AVX2.
#include_next <immintrin.h>

#ifndef STAND_IN
#define STAND_IN
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/set1.h>

// Older SIMDe lacks these two.
typedef uint32_t sixteen_words __attribute__((vector_size(64)));
typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(x) ((__m128i) __builtin_convertvector((sixteen_words)(x), sixteen_bytes))
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(x) ((__m512i) __builtin_convertvector((sixteen_bytes)(x), sixteen_words))
#endif
