// What each operator's check is made of. A check gives the bytes of scratch that a step needs, or 0 for a wrong step.
#ifndef LOWVIT_CHECKS_H
#define LOWVIT_CHECKS_H

#include "../steps.h"

enum {
  MOST_SIDE = 1 << 14,  // of an image
  MOST_COUNT = 1 << 24, // of rows, or of elements in a row
  MOST_TERMS = 1 << 16, // of a sum of products, which then fits in 32 bits
  MOST_BYTES = INT32_MAX,
};

typedef struct {
  const uint8_t *weights;
  const lowvit_network *network;
} file;

static inline bool within(int64_t x, int64_t low, int64_t high) { return low <= x && x <= high; }
static inline bool is_count(int64_t x) { return within(x, 1, MOST_COUNT); }
static inline bool is_top(float code) { return code >= 1 && code <= 255; }
static inline bool is_function(int function) { return within(function, IDENTITY, HARD_SWISH); }

static inline bool has_words(file f, stored at, int64_t count) {
  return at && at % 4 == 0 && at + 4 * (uint64_t)count <= header_of(f.weights)->plain_bytes;
}

// How many entries a table reaches: its largest plus 1, and at least 1. It is 0 for a table that is wrong.
static inline int64_t reach_of(file f, stored table, int64_t count, int32_t lowest) {
  if (!has_words(f, table, count))
    return 0;
  const int32_t *entries = (const int32_t *)(f.weights + table);
  int32_t largest = 0;
  for (int64_t i = 0; i < count; i++) {
    if (!within(entries[i], lowest, MOST_COUNT - 1))
      return 0;
    largest = most(largest, entries[i]);
  }
  return largest + 1;
}

static inline bool holds(file f, place p, int64_t rows, int64_t columns, int element_bytes) {
  const uint64_t bytes = p.in == IN_WORKSPACE ? f.network->shared_bytes
                         : p.in == IN_OUTPUTS ? f.network->output_floats * sizeof(float)
                         : p.in == IN_WEIGHTS ? header_of(f.weights)->plain_bytes
                         : p.in == IN_DECODED ? header_of(f.weights)->decoded_bytes
                                              : 0;
  return is_count(rows) && within(p.stride, 0, MOST_COUNT) && p.at % element_bytes == 0 &&
         p.at + (uint64_t)((rows - 1) * p.stride + columns) * element_bytes <= bytes;
}

static inline bool can_read(file f, place p, int64_t rows, int64_t columns) { return holds(f, p, rows, columns, 4); }

static inline bool can_write(file f, place p, int64_t rows, int64_t columns) {
  return p.in != IN_WEIGHTS && p.in != IN_DECODED && can_read(f, p, rows, columns);
}

static inline bool holds_codes(file f, place p, int64_t rows, int64_t columns) {
  return p.in == IN_WORKSPACE && holds(f, p, rows, columns, 1);
}

static inline bool can_add(file f, place addend, int64_t rows, int width) {
  return addend.in == NOWHERE || can_read(f, addend, rows, padded(width, PANEL));
}

static inline bool can_encode(file f, encoding e, place target, int rows, int width) {
  return within(e.kind, FIXED, BY_RANGE) && is_top(e.top) && holds_codes(f, target, rows, padded(width, PANEL)) &&
         (e.kind == FIXED || can_write(f, e.tokens, 1, 2 * rows));
}

// Floats, or codes with one step for all rows.
static inline bool can_deliver(file f, encoding e, place target, int rows, int width) {
  return e.kind == AS_FLOATS ? can_write(f, target, rows, width)
                             : e.kind == FIXED && can_encode(f, e, target, rows, width);
}

// Sets whole cache lines of scratch aside, and gives their position.
static inline uint64_t take(uint64_t *end, uint64_t bytes) {
  const uint64_t start = *end;
  *end += (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
  return start;
}

#endif
