// How each step divides a thread's own memory. All positions are in bytes.
#ifndef LOWVIT_SCRATCH_H
#define LOWVIT_SCRATCH_H

#include "steps.h"

enum {
  ROW_BATCH = 8,    // rows that take each pass together, so that one's sums need not wait for another's
  STRIP = 64,       // columns of weights that are widened at a time
  BLOCK = 24,       // rows of sums that are finished at a time
  MOST_AHEAD = 64,  // floats that may be worked on past the end of a batch
  QUERY_BATCH = 12, // rows of logits that exist at a time
};

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int most(int a, int b) { return a > b ? a : b; }
static inline int parts_of(int count, int size) { return (count + size - 1) / size; }
static inline int padded(int count, int multiple) { return parts_of(count, multiple) * multiple; }
static inline uint64_t whole_lines(uint64_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static inline uint64_t take(uint64_t *end, uint64_t bytes) {
  uint64_t start = *end;
  *end += whole_lines(bytes);
  return start;
}

static inline int rows_at_once(const rows_step *s) { return most(1, least(ROW_BATCH, 3072 / s->width)); }

typedef struct {
  uint64_t end;
} rows_scratch;

static inline rows_scratch scratch_for_rows(const rows_step *s) {
  return (rows_scratch){sizeof(float) * (rows_at_once(s) * padded(s->width, PANEL) + MOST_AHEAD)};
}

typedef struct {
  uint64_t panels, sums, end;
} linear_scratch;

static inline linear_scratch scratch_for_linear(const linear_step *s) {
  linear_scratch at = {0};
  at.panels = take(&at.end, (size_t)padded(s->inputs, RUN) * STRIP);
  at.sums = take(&at.end, sizeof(int32_t) * BLOCK * STRIP);
  return at;
}

typedef struct {
  uint64_t queries, keys, values, key_shifts, means, biases, logits, weights, sums, end;
} attention_scratch;

static inline attention_scratch scratch_for_attention(const attention_step *s) {
  uint64_t keys = padded(s->keys, PANEL), features = padded(s->features, PANEL);
  attention_scratch at = {0};
  at.queries = take(&at.end, QUERY_BATCH * features + CACHE_LINE);
  at.keys = take(&at.end, keys * features);
  at.values = take(&at.end, keys * features);
  at.key_shifts = take(&at.end, sizeof(float) * keys);
  at.means = take(&at.end, sizeof(float) * features);
  at.biases = take(&at.end, s->biases ? sizeof(float) * s->queries * keys : 0);
  at.logits = take(&at.end, sizeof(float) * QUERY_BATCH * keys);
  at.weights = take(&at.end, QUERY_BATCH * keys + CACHE_LINE);
  at.sums = take(&at.end, sizeof(int32_t) * QUERY_BATCH * (keys > features ? keys : features));
  return at;
}

#endif
