// All that the runtime needs of it. Building a whole C library would take a minute.
#ifndef LOWVIT_STRING_H
#define LOWVIT_STRING_H

#include <stddef.h>

#define memcpy __builtin_memcpy
#define memmove __builtin_memmove
#define memset __builtin_memset

static inline int memcmp(const void *first, const void *second, size_t count) {
  const unsigned char *a = first, *b = second;
  for (; count && *a == *b; count--)
    a++, b++;
  return count ? *a - *b : 0;
}

static inline int strcmp(const char *a, const char *b) {
  while (*a && *a == *b)
    a++, b++;
  return (unsigned char)*a - (unsigned char)*b;
}

#endif
