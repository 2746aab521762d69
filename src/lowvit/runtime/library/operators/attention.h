// Quantizes q, k, v and the softmax, and runs both products on their codes. Keys and values become signed panels, and
// queries and the softmax unsigned rows.
#include "../common/heads.h"
#include "../common/products.h"

typedef struct {
  grid q, k, v, softmax;
} head_grids;

typedef struct {
  uint64_t queries, rows, keys, values, key_shifts, means, biases, logits, weights, sums, end;
} attention_scratch;

static inline attention_scratch scratch_for_attention(const attention_step *s) {
  const uint64_t keys = padded(s->keys, PANEL), features = padded(s->features, PANEL);
  const uint64_t values = padded(value_features_of(s), PANEL);
  attention_scratch at = {0};
  at.queries = take(&at.end, QUERY_BATCH * features + CACHE_LINE);
  at.rows = take(&at.end, QUERY_BATCH * row_room(most(s->features, s->keys)));
  at.keys = take(&at.end, keys / PANEL * panel_room(s->features));
  at.values = take(&at.end, values / PANEL * panel_room(s->keys));
  at.key_shifts = take(&at.end, sizeof(float) * keys);
  at.means = take(&at.end, sizeof(float) * values);
  at.biases = take(&at.end, s->biases ? sizeof(float) * keys * s->queries : 0);
  at.logits = take(&at.end, sizeof(float) * QUERY_BATCH * keys);
  at.weights = take(&at.end, QUERY_BATCH * keys + CACHE_LINE);
  at.sums = take(&at.end, sizeof(int32_t) * QUERY_BATCH * (keys > values ? keys : values));
  return at;
}

static inline bool has_grids(file f, const attention_step *s) {
  if (!has_words(f, s->grids, (int64_t)s->heads * (sizeof(head_grids) / 4)))
    return false;
  const head_grids *grids = (const head_grids *)(f.weights + s->grids);
  for (int i = 0; i < s->heads; i++)
    if (!is_top(grids[i].q.high) || !is_top(grids[i].softmax.high))
      return false;
  return true;
}

static inline uint64_t check_attention(file f, const attention_step *s) {
  const bool has_rounds = within(s->logit_rounds, 0, MOST_COUNT) && within(s->value_rounds, 0, MOST_COUNT);
  return can_attend(f, s) && has_rounds && has_grids(f, s) ? scratch_for_attention(s).end : 0;
}

typedef struct {
  const attention_step *s;
  head_grids grids;
  float unit;                 // of the logits' sums
  int keys, features, values; // padded
  product logit_product, value_product;
  uint8_t *queries, *weights, *witness;
  int8_t *key_panels, *value_panels;
  float *key_shifts, *means, *biases, *logits;
  const float *mask;
  const float *next_q, *next_k, *next_v; // of the head or window after this one
  int32_t *sums;
} head;

// A softmax ignores k's zero, which adds the same to all keys. That of q adds a share of each key's sum.
static void prepare_keys(const head *h, const float *k) {
  const attention_step *s = h->s;
  const int features = s->features, groups = h->logit_product.groups;
  const encoder e = encoder_for(h->grids.k);
  for (int first = 0; first < s->keys; first += QUERY_BATCH) {
    const int count = least(QUERY_BATCH, s->keys - first), stride = h->features;
    for (int r = 0; r < count; r++) {
      encode_row(k + (size_t)(first + r) * s->k.stride, features, e, h->queries + r * stride);
      for (int i = features; i % GROUP; i++)
        h->queries[r * stride + i] = 0;
    }
    for (int key = first; key < first + count; key++) {
      const uint8_t *codes = h->queries + (key - first) * stride;
      int8_t *to = h->key_panels + key / PANEL * h->logit_product.panel_stride + key % PANEL * GROUP;
      for (int group = 0; group < groups; group++)
        memcpy(to + group * GROUP_BYTES, codes + group * GROUP, GROUP);
      if (h->witness)
        memcpy(h->witness + (s->queries + key) * features, codes, features);
    }
  }
  prepare_panels(&h->logit_product, h->key_panels, h->keys / PANEL);
  memset(h->queries, 1, h->features);
  prepare_rows(&h->logit_product, h->queries, 1);
  multiply(&h->logit_product, h->queries, h->key_panels, h->sums, 1, h->keys / PANEL);
  const float share = -h->grids.q.zero * h->unit;
  for (int key = 0; key < h->keys; key += LANES)
    store(h->key_shifts + key, from_integers(load_words(h->sums + key)) * share);
  for (int key = s->keys; key < h->keys; key++)
    h->key_shifts[key] = -1e30f;
}

static void prepare_values(const head *h, const float *v) {
  const attention_step *s = h->s;
  const int keys = s->keys, features = value_features_of(s);
  const size_t stride = s->v.stride, panel_stride = h->value_product.panel_stride;
  float *means = h->means;
  memset(means, 0, sizeof(float) * h->values);
  for (int key = 0; key < keys && s->centres_values; key++)
    for (int i = 0; i < features; i += LANES)
      store(means + i, multiply_add(load(v + key * stride + i), splat(1.0f / keys), load(means + i)));
  const encoder e = encoder_for(h->grids.v);
  for (int first = 0; first < keys; first += GROUP) {
    const float *rows[GROUP]; // a key past the last has no weight, so any value will do
    UNROLLED for (int r = 0; r < GROUP; r++) rows[r] = v + least(first + r, keys - 1) * stride;
    int8_t *to = h->value_panels + first * PANEL;
    for (unsigned i = 0; i < (unsigned)features; i += LANES) {
      words group = bits_of(splat(0));
      UNROLLED for (int r = 0; r < GROUP; r++) group |= (encoded(load(rows[r] + i) - load(means + i), e) & 255)
                                                        << 8 * r;
      store_words(to + i / PANEL * panel_stride + i % PANEL * GROUP, group);
    }
  }
  prepare_panels(&h->value_product, h->value_panels, h->values / PANEL);
  for (int key = 0; key < keys && h->witness; key++)
    for (int i = 0; i < features; i++) {
      size_t at = i / PANEL * panel_stride + key / GROUP * GROUP_BYTES + i % PANEL * GROUP + key % GROUP;
      h->witness[(s->queries + keys) * s->features + key * features + i] = (uint8_t)h->value_panels[at];
    }
}

// Returns the largest.
INLINE float logits_of(const head *h, int r, const float *bias, const float *mask) {
  const floats unit = splat(h->unit);
  const int keys = h->keys;
  const int32_t *sums = h->sums + r * keys;
  const float *shifts = h->key_shifts;
  float *logits = h->logits + r * keys;
  floats largest = splat(-INFINITY);
  for (int at = 0; at < keys; at += PANEL) {
    UNROLLED for (int part = 0; part < PER_PANEL; part++) {
      const int i = at + part * LANES;
      floats logit = multiply_add(from_integers(load_words(sums + i)), unit, load(shifts + i));
      if (bias)
        logit += load(bias + i);
      if (mask)
        logit += load(mask + i);
      store(logits + i, logit);
      largest = larger(largest, logit);
    }
  }
  return largest_lane(largest);
}

// Returns the sum of the codes, if it is wanted.
INLINE float encode_weights(const float *weights, int keys, float factor, float top, uint8_t *codes, bool sums) {
  words total = bits_of(splat(0)), panel[PER_PANEL];
  for (int at = 0; at < keys; at += PANEL) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) {
      floats rounded = multiply_add(load(weights + at + i * LANES), splat(factor), splat(ROUNDER));
      total += panel[i] = bits_of(smaller(rounded, splat(ROUNDER + top)));
    }
    store_low_bytes(codes + at, panel);
  }
  return sums ? sum_of_lanes(from_integers(total & 0x3fffff)) : 0;
}

// A head's floats lie far apart. Those that are needed next come from memory a row at a time, during the softmax.
INLINE void fetch_row(const head *h, size_t row, const float *target) {
  const attention_step *s = h->s;
  const size_t key = least((int)row, s->keys - 1);
  for (int i = 0; i < least(h->features, h->values); i += PANEL) {
    PREFETCH(target + i);
    PREFETCH(h->next_q + row * s->q.stride + i);
    PREFETCH(h->next_k + key * s->k.stride + i);
    PREFETCH(h->next_v + key * s->v.stride + i);
  }
}

static void attend(const head *h, const float *q, int first, int count, float *target) {
  const attention_step *s = h->s;
  const int keys = h->keys, features = s->features, values = value_features_of(s);
  const grid softmax = h->grids.softmax, v = h->grids.v;
  const encoder e = encoder_for(h->grids.q);
  for (int r = 0; r < count; r++)
    encode_row(q + r * s->q.stride, features, e, h->queries + r * h->features);
  prepare_rows(&h->logit_product, h->queries, count);
  multiply(&h->logit_product, h->queries, h->key_panels, h->sums, count, keys / PANEL);

  float peaks[QUERY_BATCH], shares[QUERY_BATCH], code_sums[QUERY_BATCH];
  for (int r = 0, at = first * keys; r < count; r++, at += keys) {
    const float *mask = h->mask ? h->mask + at : NULL;
    fetch_row(h, first + r, target + r * s->target.stride);
    peaks[r] = s->biases ? logits_of(h, r, h->biases + at, mask) : logits_of(h, r, NULL, NULL);
  }
  for (int r = 0; r < count; r += ABREAST)
    exponentiate(h->logits + r * keys, keys, peaks + r, count - r);
  for (int r = 0; r < count; r++)
    shares[r] = 1 / sum_of(h->logits + r * keys, keys);
  for (int r = 0; r < count; r++) {
    const float factor = (s->by_peak ? 1 : shares[r]) / softmax.step, *weights = h->logits + r * keys;
    uint8_t *codes = h->weights + r * keys;
    code_sums[r] = v.zero ? encode_weights(weights, keys, factor, softmax.high, codes, true)
                          : encode_weights(weights, keys, factor, softmax.high, codes, false);
  }

  prepare_rows(&h->value_product, h->weights, count);
  multiply(&h->value_product, h->weights, h->value_panels, h->sums, count, h->values / PANEL);
  const float *means = h->means;
  for (int r = 0; r < count; r++, target += s->target.stride) {
    const floats unit = splat(v.step * softmax.step * (s->by_peak ? shares[r] : 1));
    const int32_t *sums = h->sums + r * h->values;
    const float lift = -v.zero * code_sums[r];
    for (int i = 0; i < values; i += LANES) {
      floats y = multiply_add(from_integers(load_words(sums + i)) + lift, unit, load(means + i));
      store_at_most(target + i, y, values - i);
    }
  }
  for (int r = 0; r < count && h->witness; r++) {
    memcpy(h->witness + (first + r) * features, h->queries + r * h->features, features);
    memcpy(h->witness + (s->queries + s->keys) * features + (values + first + r) * s->keys, h->weights + r * keys,
           s->keys);
  }
}

static head head_in_scratch(const worker *w, const attention_step *s) {
  const attention_scratch at = scratch_for_attention(s);
  const int keys = padded(s->keys, PANEL), features = padded(s->features, PANEL);
  const int values = padded(value_features_of(s), PANEL);
  return (head){
      .s = s,
      .keys = keys,
      .features = features,
      .values = values,
      .logit_product = product_of(s->features, features, keys, w->scratch + at.rows, s->logit_rounds),
      .value_product = product_of(s->keys, keys, values, w->scratch + at.rows, s->value_rounds),
      .queries = w->scratch + at.queries,
      .weights = w->scratch + at.weights,
      .key_panels = (int8_t *)(w->scratch + at.keys),
      .value_panels = (int8_t *)(w->scratch + at.values),
      .key_shifts = (float *)(w->scratch + at.key_shifts),
      .means = (float *)(w->scratch + at.means),
      .biases = (float *)(w->scratch + at.biases),
      .logits = (float *)(w->scratch + at.logits),
      .sums = (int32_t *)(w->scratch + at.sums),
  };
}

// A task is some queries of one head in one window, since there may be fewer heads than threads.
static inline void run_attention(const worker *w, const attention_step *s) {
  const int parts = parts_of(s->queries, TASK_QUERIES), values = value_features_of(s);
  const size_t witnessed = (size_t)(s->queries + s->keys) * s->features + (size_t)(values + s->queries) * s->keys;
  head h = head_in_scratch(w, s);
  int last_index = -1, last_window = -1;
  EACH_TASK (task, w, s->heads * s->windows * parts) {
    const int window = task / parts % s->windows, index = task / parts / s->windows, column = index * s->features;
    if (index != last_index) {
      h.grids = ((const head_grids *)in_weights(w, s->grids))[index];
      h.logit_product.top = (int)h.grids.q.high;
      h.value_product.top = (int)h.grids.softmax.high;
      h.unit = h.grids.q.step * h.grids.k.step * scale_of(w, s, index);
      if (s->biases)
        look_up_biases(w, s, index, (range){0, s->queries}, h.biases);
    }
    if (index != last_index || window != last_window) {
      h.mask = mask_of(w, s, window);
      h.witness = w->witness ? w->witness + (window * s->heads + index) * witnessed : NULL;
      const int next = (task / parts + 1) % (s->heads * s->windows), next_column = next / s->windows * s->features;
      h.next_q = floats_at(w, s->q, next % s->windows * s->queries, next_column);
      h.next_k = floats_at(w, s->k, next % s->windows * s->keys, next_column);
      h.next_v = floats_at(w, s->v, next % s->windows * s->keys, next / s->windows * values);
      prepare_keys(&h, floats_at(w, s->k, window * s->keys, column));
      prepare_values(&h, floats_at(w, s->v, window * s->keys, index * values));
    }
    last_index = index;
    last_window = window;
    const int start = task % parts * TASK_QUERIES, end = least(start + TASK_QUERIES, s->queries);
    for (int first = start, row = window * s->queries + start; first < end; first += QUERY_BATCH, row += QUERY_BATCH)
      attend(&h, floats_at(w, s->q, row, column), first, least(QUERY_BATCH, end - first),
             floats_at(w, s->target, row, index * values));
  }
}
