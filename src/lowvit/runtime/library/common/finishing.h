// What all layers with weights do with their sums, while those are in the cache.
#ifndef LOWVIT_FINISHING_H
#define LOWVIT_FINISHING_H

#include "functions.h"

enum {
  STRIP = 64, // columns that are finished at a time
  BLOCK = 24, // and rows
  BLOCK_BYTES = sizeof(float) * BLOCK * STRIP,
};

// function(source x weights * scale + shift) + addend.
typedef struct {
  int32_t rows, inputs, outputs;
  place source, tokens;
  int32_t top;     // of the source's codes, or 0 for floats
  flag is_decoded; // whether the panels are among the decoded parts
  stored panels;   // uint32: the position of each packed panel, and of the end
  stored rounds;   // int32 for each panel, as in a `product`
  stored scale, shift;
  stored totals;                // of each column's weights, for a source with a zero for each token
  int16_t function, adds_first; // with the latter, the addend goes inside the function
  place addend;
  stored table; // int32: each row's row in the addend and the target, or -1 to drop it
  encoding encode;
  place target;
} linear_step;

static inline bool can_finish(file f, const linear_step *s) {
  if (!is_count(s->rows) || !within(s->inputs, 1, MOST_TERMS) || !is_count(s->outputs) || !is_function(s->function))
    return false;
  const int outputs = padded(s->outputs, PANEL);
  const int targets = s->table ? (int)reach_of(f, s->table, s->rows, -1) : s->rows;
  return targets && (int64_t)s->rows * outputs <= MOST_BYTES && has_words(f, s->scale, outputs) &&
         has_words(f, s->shift, outputs) && can_add(f, s->addend, targets, outputs) &&
         (s->totals ? has_words(f, s->totals, outputs) && can_read(f, s->tokens, 1, 2 * s->rows) : !s->tokens.in) &&
         can_deliver(f, s->encode, s->target, targets, outputs);
}

// The sums of some rows and columns, which become floats in place.
typedef struct {
  void *values;
  range rows;
  int column, columns;
} block;

typedef enum { INTEGER_SUMS, SUMS_BY_TOKEN, FLOAT_SUMS, SCALED } contents;
typedef enum { IN_PLACE, TO_FLOATS, TO_CODES } destination;

INLINE void pass(const worker *w, const linear_step *s, block b, contents from, destination where, bool adds) {
  const float *scale = (const float *)in_weights(w, s->scale) + b.column;
  const float *shift = (const float *)in_weights(w, s->shift) + b.column;
  const float *totals = from == SUMS_BY_TOKEN ? (const float *)in_weights(w, s->totals) + b.column : NULL;
  const float *tokens = locate(w, s->tokens), *addends = adds ? locate(w, s->addend) : NULL;
  const int32_t *table = in_weights(w, s->table);
  const size_t stride = s->target.stride, addend_stride = s->addend.stride;
  const encoder e = where == TO_CODES ? fixed_encoder(&s->encode) : (encoder){0};
  const floats lowest = splat(s->function == RELU && from != SCALED ? 0 : -INFINITY);
  float *values = b.values;
  void *target = locate(w, s->target);
  for (int row = b.rows.first; row < b.rows.end; row++, values += STRIP) {
    const int to = table ? table[row] : row;
    if (to < 0)
      continue;
    const floats step = splat(totals ? tokens[2 * row] : 1), lift = splat(totals ? -tokens[2 * row + 1] : 0);
    const float *addend = addends ? addends + to * addend_stride + b.column : NULL;
    float *result = where == TO_FLOATS ? (float *)target + to * stride + b.column : values;
    for (int at = 0; at < b.columns; at += PANEL) {
      words codes[PER_PANEL];
      UNROLLED for (int part = 0; part < PER_PANEL; part++) {
        const int i = at + part * LANES;
        floats y = from <= SUMS_BY_TOKEN ? from_integers(load_words(values + i)) : load(values + i);
        if (from == SUMS_BY_TOKEN)
          y = multiply_add(lift, load(totals + i), y) * step;
        if (from != SCALED)
          y = multiply_add(y, load(scale + i), load(shift + i));
        if (addend)
          y += load(addend + i);
        if (from != SCALED && where != IN_PLACE)
          y = larger(y, lowest);
        if (where == TO_CODES)
          codes[part] = encoded(y, e);
        else
          store(result + i, y);
      }
      if (where == TO_CODES)
        store_low_bytes((uint8_t *)target + to * stride + b.column + at, codes);
    }
  }
}

static void finish(const worker *w, const linear_step *s, block b, bool are_floats) {
  const bool encodes = s->encode.kind != AS_FLOATS, adds_last = s->addend.in && !s->adds_first;
  const bool is_one_pass = !are_floats && (!s->function || (s->function == RELU && !adds_last));
  if (is_one_pass && !s->totals) {
    encodes ? pass(w, s, b, INTEGER_SUMS, TO_CODES, true) : pass(w, s, b, INTEGER_SUMS, TO_FLOATS, true);
    return;
  }
  if (is_one_pass && !encodes) {
    pass(w, s, b, SUMS_BY_TOKEN, TO_FLOATS, true);
    return;
  }
  if (are_floats)
    pass(w, s, b, FLOAT_SUMS, IN_PLACE, !adds_last);
  else if (s->totals)
    pass(w, s, b, SUMS_BY_TOKEN, IN_PLACE, !adds_last);
  else
    pass(w, s, b, INTEGER_SUMS, IN_PLACE, !adds_last);
  if (s->function)
    activate(b.values, (b.rows.end - b.rows.first) * STRIP, s->function);
  encodes ? pass(w, s, b, SCALED, TO_CODES, adds_last) : pass(w, s, b, SCALED, TO_FLOATS, adds_last);
}

#endif
