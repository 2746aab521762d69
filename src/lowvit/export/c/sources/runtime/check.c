// Reads weights.bin, which may come from anywhere. No step that passes can reach outside the weights, the image, the
// outputs or the workspace, or overflow an int.
#include <string.h>

#include "scratch.h"

enum {
  VERSION = 2,
  MOST_STEPS = 1 << 16,
  MOST_SIDE = 1 << 14,  // of an image
  MOST_COUNT = 1 << 24, // of rows, or of elements in a row
  MOST_TERMS = 1 << 16, // of a sum of products, which then fits in 32 bits
  MOST_BYTES = INT32_MAX,
};
static const char MARK[16] = "lowvit weights\n";

typedef struct {
  const uint8_t *weights;
  const lowvit_network *network;
} file;

static bool within(int64_t x, int64_t low, int64_t high) { return low <= x && x <= high; }
static bool is_count(int64_t x) { return within(x, 1, MOST_COUNT); }
static bool is_top(float code) { return code >= 1 && code <= 255; }
static bool is_function(activation function) { return within(function, IDENTITY, TANH); }

static bool has_words(file f, stored at, int64_t count) {
  return at && at % 4 == 0 && at + 4 * (uint64_t)count <= header_of(f.weights)->plain_bytes;
}

// How many entries a table reaches: its largest plus 1, and at least 1. It is 0 for a table that is wrong.
static int64_t reach_of(file f, stored table, int64_t count, int32_t lowest) {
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

static bool holds(file f, place p, int64_t rows, int64_t columns, int element_bytes) {
  const uint64_t bytes = p.in == IN_WORKSPACE ? f.network->shared_bytes
                         : p.in == IN_OUTPUTS ? f.network->output_floats * sizeof(float)
                         : p.in == IN_WEIGHTS ? header_of(f.weights)->plain_bytes
                         : p.in == IN_DECODED ? header_of(f.weights)->decoded_bytes
                                              : 0;
  return is_count(rows) && within(p.stride, 0, MOST_COUNT) && p.at % element_bytes == 0 &&
         p.at + (uint64_t)((rows - 1) * p.stride + columns) * element_bytes <= bytes;
}

static bool can_read(file f, place p, int64_t rows, int64_t columns) { return holds(f, p, rows, columns, 4); }

static bool can_write(file f, place p, int64_t rows, int64_t columns) {
  return p.in != IN_WEIGHTS && p.in != IN_DECODED && can_read(f, p, rows, columns);
}

static bool holds_codes(file f, place p, int64_t rows, int64_t columns) {
  return p.in == IN_WORKSPACE && holds(f, p, rows, columns, 1);
}

static bool can_add(file f, place addend, int64_t rows, int width) {
  return addend.in == NOWHERE || can_read(f, addend, rows, padded(width, PANEL));
}

static bool can_encode(file f, encoding e, place target, int rows, int width) {
  return within(e.kind, FIXED, BY_RANGE) && is_top(e.top) && holds_codes(f, target, rows, padded(width, PANEL)) &&
         (e.kind == FIXED || can_write(f, e.tokens, 1, 2 * rows));
}

static bool can_cut_patches(file f, const rows_step *s, int64_t patches) {
  const lowvit_network *n = f.network;
  return within(s->patch[0], 1, n->height) && within(s->patch[1], 1, n->width) && s->pieces == 1 &&
         s->width == n->channels * s->patch[0] * s->patch[1] && has_words(f, s->pixel_map, 3 + n->channels) &&
         within(patches, 1, n->height / s->patch[0] * (n->width / s->patch[1]));
}

static bool can_gather(file f, const rows_step *s) {
  const bool is_image = s->source.in == IN_IMAGE;
  const int64_t rows = s->table ? reach_of(f, s->table, (int64_t)s->rows * s->pieces, is_image ? 0 : -1) : s->rows;
  if (is_image)
    return can_cut_patches(f, s, rows);
  return (s->table || s->pieces == 1) && (s->averages || s->width % s->pieces == 0) &&
         can_read(f, s->source, rows, s->averages ? padded(s->width, PANEL) : s->width / s->pieces);
}

static bool can_mix(file f, const rows_step *s) {
  const int width = padded(s->width, PANEL), size = s->hadamard;
  return has_words(f, s->scale, width) && has_words(f, s->shift, width) &&
         (!size || (within(size, 2, 64) && !(size & (size - 1)) && s->width % size == 0));
}

static bool check_rows(file f, const rows_step *s) {
  if (!is_count(s->rows) || !is_count(s->width) || !is_count(s->pieces) || !is_function(s->function))
    return false;
  if (!can_gather(f, s) || ((s->scale || s->shift) && !can_mix(f, s)))
    return false;
  if (s->encode.kind != AS_FLOATS)
    return can_encode(f, s->encode, s->target, s->rows, s->width);
  return can_add(f, s->addend, s->rows, s->width) && can_write(f, s->target, s->rows, s->width);
}

static bool has_panels(file f, const linear_step *s) {
  const int count = parts_of(s->outputs, PANEL);
  const int64_t bytes_a_bit = parts_of(s->inputs, RUN) * GROUP_BYTES;
  if (!has_words(f, s->panels, count + 1))
    return false;
  const uint32_t *starts = (const uint32_t *)(f.weights + s->panels);
  for (int i = 0; i < count; i++) {
    const int64_t bytes = (int64_t)starts[i + 1] - starts[i];
    if (bytes % bytes_a_bit || !within(bytes / bytes_a_bit, 2, 8))
      return false;
  }
  const header *h = header_of(f.weights);
  return starts[count] <= (s->is_decoded ? h->decoded_bytes : h->plain_bytes) && reach_of(f, s->rounds, count, 0);
}

static bool check_linear(file f, const linear_step *s) {
  if (!is_count(s->rows) || !within(s->inputs, 1, MOST_TERMS) || !is_count(s->outputs) || !is_top(s->top) ||
      !is_function(s->function))
    return false;
  const int outputs = padded(s->outputs, PANEL);
  const int64_t targets = s->table ? reach_of(f, s->table, s->rows, -1) : s->rows;
  if (!targets || (int64_t)s->rows * outputs > MOST_BYTES || !has_panels(f, s) ||
      !holds_codes(f, s->source, s->rows, padded(s->inputs, RUN)) || !has_words(f, s->scale, outputs) ||
      !has_words(f, s->shift, outputs))
    return false;
  if (s->totals ? !has_words(f, s->totals, outputs) || !can_read(f, s->tokens, 1, 2 * s->rows) : s->tokens.in)
    return false;
  if (s->encode.kind != AS_FLOATS)
    return s->encode.kind == FIXED && can_encode(f, s->encode, s->target, s->rows, outputs);
  return can_add(f, s->addend, targets, outputs) && can_write(f, s->target, targets, outputs);
}

static bool has_grids(file f, const attention_step *s) {
  if (!has_words(f, s->grids, (int64_t)s->heads * (sizeof(head_grids) / 4)))
    return false;
  const head_grids *grids = (const head_grids *)(f.weights + s->grids);
  for (int i = 0; i < s->heads; i++)
    if (!is_top(grids[i].q.high) || !is_top(grids[i].softmax.high))
      return false;
  return true;
}

static bool has_biases(file f, const attention_step *s) {
  return is_count(s->bias_count) && has_words(f, s->biases, (int64_t)s->heads * s->bias_count) &&
         within(reach_of(f, s->bias_index, (int64_t)s->queries * s->keys, 0), 1, s->bias_count);
}

static bool has_masks(file f, const attention_step *s) {
  const int64_t masks = reach_of(f, s->mask_index, s->windows, -1);
  return masks && has_words(f, s->masks, masks * s->queries * padded(s->keys, PANEL));
}

static bool check_attention(file f, const attention_step *s) {
  if (!is_count(s->windows) || !is_count(s->heads) || !is_count(s->queries) || !within(s->keys, 1, MOST_TERMS) ||
      !within(s->features, 1, MOST_TERMS) || !within(s->logit_rounds, 0, MOST_COUNT) ||
      !within(s->value_rounds, 0, MOST_COUNT))
    return false;
  const int64_t queries = (int64_t)s->windows * s->queries, keys = (int64_t)s->windows * s->keys;
  const int64_t width = (int64_t)s->heads * s->features, read = width - s->features + padded(s->features, PANEL);
  return is_count(queries) && is_count(width) && queries * s->heads < MOST_BYTES / 2 &&
         (int64_t)s->queries * padded(s->keys, PANEL) <= MOST_BYTES && can_read(f, s->q, queries, read) &&
         can_read(f, s->k, keys, read) && can_read(f, s->v, keys, read) && can_write(f, s->target, queries, width) &&
         has_grids(f, s) && (!s->biases || has_biases(f, s)) && (!s->mask_index || has_masks(f, s));
}

// Each gives the scratch bytes that a step needs, or 0 for a step that is wrong.
#define CHECKER(name)                                                                                                  \
  static uint64_t name##_checker(file f, stored at) {                                                                  \
    if (!has_words(f, at, sizeof(name##_step) / 4))                                                                    \
      return 0;                                                                                                        \
    const name##_step *s = (const name##_step *)(f.weights + at);                                                      \
    return check_##name(f, s) ? scratch_for_##name(s).end : 0;                                                         \
  }
OPERATORS(CHECKER)

static bool has_code_tables(file f, uint64_t at) {
  const uint32_t end = header_of(f.weights)->plain_bytes;
  for (int i = 0; i < CODE_TABLES; i++) {
    if (at % 2 || at + 4 > end)
      return false;
    const uint16_t *table = (const uint16_t *)(f.weights + at);
    if (!within(table[1], 1, 256) || (at += 2 * (3 + table[1])) > end || table[2 + table[1]] != 1 << PRECISION)
      return false;
  }
  return true;
}

static bool check_parts(file f) {
  const header *h = header_of(f.weights);
  if (!within(h->plain_bytes, sizeof(header), f.network->weights_bytes) || h->plain_bytes % CACHE_LINE)
    return false;
  if (!h->room_bytes)
    return !h->decoded_bytes;
  if (!within(h->lanes, 1, MOST_LANES) || (uint64_t)h->plain_bytes + 4 * h->lanes >= f.network->weights_bytes ||
      !has_words(f, h->parts, (int64_t)h->part_count * (sizeof(coded_part) / 4)) || !has_code_tables(f, h->code_tables))
    return false;
  uint64_t bytes = 0;
  for (const coded_part *p = (const coded_part *)(f.weights + h->parts), *end = p + h->part_count; p < end; p++) {
    if (p->bits != FLOAT_BITS && (!within(p->bits, 2, 8) || p->codes % (RUN * PANEL)))
      return false;
    for (int i = 0; i < PANEL; i++)
      if (p->tables[i] >= CODE_TABLES)
        return false;
    bytes += (uint64_t)p->codes * p->bits / 8;
    if (bytes > h->decoded_bytes)
      return false;
  }
  return bytes == h->decoded_bytes && h->room_bytes % CACHE_LINE == 0 &&
         bytes + h->plain_bytes + 2 * CACHE_LINE <= h->room_bytes &&
         CACHE_LINE + (uint64_t)f.network->weights_bytes <= h->room_bytes;
}

static bool check_steps(const lowvit_network *network, const void *weights) {
#define ENTRY(name) name##_checker,
  static uint64_t (*const checkers[])(file, stored) = {OPERATORS(ENTRY)};
  const header *h = header_of(weights);
  const file f = {weights, network};
  if (!check_parts(f) || (h->channels != 1 && h->channels != 3) || !within(h->height, 1, MOST_SIDE) ||
      !within(h->width, 1, MOST_SIDE) || !within(h->output_floats, 1, MOST_BYTES / sizeof(float)) ||
      h->shared_bytes > MOST_BYTES || h->thread_bytes > MOST_BYTES ||
      (h->shared_bytes | h->thread_bytes) % CACHE_LINE || !within(h->step_count, 1, MOST_STEPS) ||
      !has_words(f, h->steps, h->step_count * (sizeof(step) / 4)))
    return false;
  for (const step *s = steps_of(weights), *end = s + h->step_count; s < end; s++) {
    const uint64_t bytes = s->kind < sizeof checkers / sizeof *checkers ? checkers[s->kind](f, s->fields) : 0;
    if (!bytes || bytes > h->thread_bytes)
      return false;
  }
  return true;
}

lowvit_status lowvit_describe(lowvit_network *network, const void *weights, size_t bytes) {
  if (!network || !weights)
    return LOWVIT_NULL_ARGUMENT;
  *network = (lowvit_network){0};
  if (bytes < sizeof(header) || bytes % CACHE_LINE || (uint64_t)bytes >> 32)
    return LOWVIT_WRONG_SIZE;
  if ((uintptr_t)weights % sizeof(float))
    return LOWVIT_MISALIGNED;
  const header *h = header_of(weights);
  uint64_t sum = 0, sum_of_sums = 0;
  for (size_t i = offsetof(header, version) / 4; i < bytes / 4; i++)
    sum_of_sums += sum += ((const uint32_t *)weights)[i];
  lowvit_network found = {.channels = h->channels,
                          .height = h->height,
                          .width = h->width,
                          .output_floats = h->output_floats,
                          .weights_bytes = bytes,
                          .shared_bytes = h->shared_bytes,
                          .thread_bytes = h->thread_bytes,
                          .checksum = {sum, sum_of_sums},
                          .room_bytes = h->room_bytes};
  if (memcmp(h->mark, MARK, sizeof MARK) || memcmp(h->checksum, found.checksum, sizeof h->checksum))
    return LOWVIT_WRONG_WEIGHTS;
  if (h->version != VERSION || !check_steps(&found, weights))
    return LOWVIT_BAD_STEPS;
  *network = found;
  return LOWVIT_OK;
}
