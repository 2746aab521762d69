// The attention step. Keys and values become signed panels, and queries and the softmax unsigned rows.

typedef struct {
  const attention_step *s;
  head_grids grids;
  int keys, features; // padded
  product logit_product, value_product;
  uint8_t *queries, *weights, *witness;
  int8_t *key_panels, *value_panels;
  float *key_shifts, *means, *biases, *logits;
  const float *mask;
  const float *next_q, *next_k, *next_v; // of the head or window after this one
  int32_t *sums;
} head;

INLINE float *part_of(const worker *w, place p, size_t row, int column) {
  return (float *)locate(w, p) + row * p.stride + column;
}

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
  memset(h->queries, 1, h->features);
  multiply(&h->logit_product, h->queries, h->key_panels, h->sums, 1, h->keys / PANEL);
  const float share = -h->grids.q.zero * h->grids.q.step * h->grids.k.step * s->scale * LOG2_E;
  for (int key = 0; key < h->keys; key += LANES)
    store(h->key_shifts + key, from_integers(load_words(h->sums + key)) * share);
  for (int key = s->keys; key < h->keys; key++)
    h->key_shifts[key] = -1e30f;
}

static void prepare_values(const head *h, const float *v) {
  const attention_step *s = h->s;
  const int keys = s->keys, features = s->features;
  const size_t stride = s->v.stride, panel_stride = h->value_product.panel_stride;
  float *means = h->means;
  memset(means, 0, sizeof(float) * h->features);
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
  for (int key = 0; key < keys && h->witness; key++)
    for (int i = 0; i < features; i++) {
      size_t at = i / PANEL * panel_stride + key / GROUP * GROUP_BYTES + i % PANEL * GROUP + key % GROUP;
      h->witness[(s->queries + keys + key) * features + i] = (uint8_t)h->value_panels[at];
    }
}

static void prepare_biases(const head *h, const float *table, const int32_t *index) {
  const int keys = h->s->keys;
  for (int query = 0; query < h->s->queries; query++, index += keys) {
    float *row = h->biases + query * h->keys;
    for (int key = 0; key < keys; key++)
      row[key] = table[index[key]];
    for (int key = keys; key < h->keys; key++)
      row[key] = 0;
  }
}

// In powers of two, as the stored biases and masks are. Returns the largest.
INLINE float logits_of(const head *h, int r, const float *bias, const float *mask) {
  const floats unit = splat(h->grids.q.step * h->grids.k.step * h->s->scale * LOG2_E);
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

// A few rows abreast. Those past `count` repeat the last.
INLINE void exponentiate(float *logits, int keys, const float *peaks, int count) {
  float *rows[ABREAST];
  floats peak[ABREAST], x[ABREAST];
  EACH rows[i] = logits + least(i, count - 1) * keys;
  EACH peak[i] = splat(peaks[least(i, count - 1)]);
  for (int at = 0; at < keys; at += LANES) {
    EACH x[i] = load(rows[i] + at) - peak[i];
    raise_two_to(x);
    EACH store(rows[i] + at, x[i]);
  }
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
  for (int i = 0; i < s->features; i += PANEL) {
    PREFETCH(target + i);
    PREFETCH(h->next_q + row * s->q.stride + i);
    PREFETCH(h->next_k + key * s->k.stride + i);
    PREFETCH(h->next_v + key * s->v.stride + i);
  }
}

static void attend(const head *h, const float *q, int first, int count, float *target) {
  const attention_step *s = h->s;
  const int keys = h->keys, features = s->features;
  const grid softmax = h->grids.softmax, v = h->grids.v;
  const encoder e = encoder_for(h->grids.q);
  for (int r = 0; r < count; r++)
    encode_row(q + r * s->q.stride, features, e, h->queries + r * h->features);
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

  multiply(&h->value_product, h->weights, h->value_panels, h->sums, count, h->features / PANEL);
  const float *means = h->means;
  for (int r = 0; r < count; r++, target += s->target.stride) {
    const floats unit = splat(v.step * softmax.step * (s->by_peak ? shares[r] : 1));
    const int32_t *sums = h->sums + r * h->features;
    const float lift = -v.zero * code_sums[r];
    for (int i = 0; i < features; i += LANES) {
      floats y = multiply_add(from_integers(load_words(sums + i)) + lift, unit, load(means + i));
      store_at_most(target + i, y, features - i);
    }
  }
  for (int r = 0; r < count && h->witness; r++) {
    memcpy(h->witness + (first + r) * features, h->queries + r * h->features, features);
    memcpy(h->witness + (s->queries + 2 * s->keys) * features + (first + r) * s->keys, h->weights + r * keys, s->keys);
  }
}

static head head_in_scratch(const worker *w, const attention_step *s) {
  const attention_scratch at = scratch_for_attention(s);
  const int keys = padded(s->keys, PANEL), features = padded(s->features, PANEL);
  return (head){
      .s = s,
      .keys = keys,
      .features = features,
      .logit_product = {features, keys, (size_t)features * PANEL, parts_of(s->features, GROUP), s->logit_rounds, 0},
      .value_product = {keys, features, (size_t)keys * PANEL, parts_of(s->keys, GROUP), s->value_rounds, 0},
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
static void run_attention(const worker *w, const attention_step *s) {
  enum { TASK_QUERIES = 5 * QUERY_BATCH }; // which holds a window of Swin
  const int parts = parts_of(s->queries, TASK_QUERIES);
  const size_t witnessed = (size_t)(s->queries + 2 * s->keys) * s->features + (size_t)s->queries * s->keys;
  const int32_t *mask_index = in_weights(w, s->mask_index);
  head h = head_in_scratch(w, s);
  int last_index = -1, last_window = -1;
  EACH_TASK (task, w, s->heads * s->windows * parts) {
    const int window = task / parts % s->windows, index = task / parts / s->windows, column = index * s->features;
    if (index != last_index) {
      h.grids = ((const head_grids *)in_weights(w, s->grids))[index];
      h.logit_product.top = (int)h.grids.q.high;
      h.value_product.top = (int)h.grids.softmax.high;
      if (s->biases)
        prepare_biases(&h, (const float *)in_weights(w, s->biases) + index * s->bias_count,
                       in_weights(w, s->bias_index));
    }
    if (index != last_index || window != last_window) {
      const int mask = mask_index ? mask_index[window] : -1;
      h.mask = mask < 0 ? NULL : (const float *)in_weights(w, s->masks) + mask * s->queries * h.keys;
      h.witness = w->witness ? w->witness + (window * s->heads + index) * witnessed : NULL;
      const int next = (task / parts + 1) % (s->heads * s->windows), next_column = next / s->windows * s->features;
      h.next_q = part_of(w, s->q, next % s->windows * s->queries, next_column);
      h.next_k = part_of(w, s->k, next % s->windows * s->keys, next_column);
      h.next_v = part_of(w, s->v, next % s->windows * s->keys, next_column);
      prepare_keys(&h, part_of(w, s->k, window * s->keys, column));
      prepare_values(&h, part_of(w, s->v, window * s->keys, column));
    }
    last_index = index;
    last_window = window;
    const int start = task % parts * TASK_QUERIES, end = least(start + TASK_QUERIES, s->queries);
    for (int first = start, row = window * s->queries + start; first < end; first += QUERY_BATCH, row += QUERY_BATCH)
      attend(&h, part_of(w, s->q, row, column), first, least(QUERY_BATCH, end - first),
             part_of(w, s->target, row, column));
  }
}
