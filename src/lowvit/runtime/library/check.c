// Reads weights.bin, which may come from anywhere. No step that passes can reach outside the weights, the image, the
// outputs or the workspace, or overflow an int.
#include "simd/scalars.h" // only so that the operators compile

#include "operators.h"

enum { VERSION = 2, MOST_STEPS = 1 << 16 };
static const char MARK[16] = "lowvit weights\n";

#define CHECKER(name)                                                                                                  \
  static uint64_t name##_checker(file f, stored at) {                                                                  \
    return has_words(f, at, sizeof(name##_step) / 4) ? check_##name(f, (const name##_step *)(f.weights + at)) : 0;     \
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

// Raises the network's thread_bytes to what these kernels need.
static bool check_steps(lowvit_network *network, const void *weights) {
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
    if (!bytes || bytes > MOST_BYTES - CACHE_LINE)
      return false;
    network->thread_bytes = most((int)network->thread_bytes, padded((int)bytes, CACHE_LINE));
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

lowvit_status lowvit_place_photo(const void *weights, const lowvit_photo *photo, size_t *in_workspace) {
#define KIND(name) name##_kind,
  enum { OPERATORS(KIND) };
  const step first = *steps_of(weights);
  if (first.kind != photo_kind)
    return LOWVIT_NO_RESIZING;
  const photo_step *s = (const photo_step *)((const uint8_t *)weights + first.fields);
  *in_workspace = s->target.at;
  return can_resize(s, photo) ? LOWVIT_OK : LOWVIT_BAD_PHOTO;
}
