// Changes a weights.bin, mends its checksum, and runs whatever the runtime accepts. The sanitizers are the judge.
// Usage: fuzz_reader WEIGHTS ROUNDS SEED
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/steps.h"

enum { FIRST = offsetof(header, version) / 4, MOST_FIELDS = 46, MOST_GROWTH = 64, MOST_MEMORY = 1 << 22 };
static uint32_t *original, *words;
static size_t count;
static lowvit_network network;

static size_t below(size_t end) { return (size_t)rand() % end; }

static bool is_accepted(size_t length) {
  uint64_t sums[2] = {0, 0};
  for (size_t i = FIRST; i < length; i++)
    sums[1] += sums[0] += words[i];
  memcpy(words + FIRST - 4, sums, sizeof sums);
  return !lowvit_describe(&network, words, 4 * length);
}

// Mostly a field of a step or of the header, or an entry of a table that a field points to.
static size_t some_word(void) {
  const header *h = header_of(original);
  const size_t field = steps_of(original)[below(h->step_count)].fields / 4 + below(MOST_FIELDS);
  const size_t choices[] = {field,
                            field,
                            field,
                            field,
                            FIRST + below(16),
                            h->room_bytes ? h->parts / 4 + below(h->part_count * sizeof(coded_part) / 4) : field,
                            h->room_bytes ? h->code_tables / 4 + below(200) : field,
                            original[field] / 4 + below(20),
                            h->steps / 4 + below(2 * h->step_count),
                            FIRST + below(count - FIRST)};
  const size_t word = choices[below(10)];
  return word >= FIRST && word < count ? word : field;
}

static uint32_t some_value(uint32_t old) {
  const uint32_t choices[] = {0,        1,         below(8),        old + 1,    old - 1,
                              old + 16, old - 16,  2 * old,         old / 2,    -old,
                              -1,       INT32_MAX, 1u << below(32), 0x7fc00000, original[some_word()],
                              rand()};
  return choices[below(16)];
}

// A check that is a little too lax shows only at its edge.
static void push_to_the_edge(size_t word, size_t length) {
  const uint32_t direction = below(2) ? 1 : -1;
  for (uint32_t stride = 1 << 20; stride; stride /= 2) {
    words[word] += direction * stride;
    if (!is_accepted(length))
      words[word] -= direction * stride;
  }
}

// Each operator starts with its sizes.
static bool is_quick(void) {
  double growth = 1;
  for (int i = 0; i < header_of(original)->step_count; i++)
    for (size_t at = steps_of(original)[i].fields / 4, end = at + 5; at < end; at++)
      growth *= words[at] > original[at] ? (words[at] + 1.0) / (original[at] + 1.0) : 1;
  const size_t floats = network.output_floats + (size_t)network.height * network.width;
  return growth < MOST_GROWTH && floats < MOST_MEMORY && network.room_bytes < MOST_MEMORY &&
         lowvit_workspace_bytes(&network, 2) < MOST_MEMORY;
}

// Each part has a block of its own, of just the size that is asked for.
static int run(size_t length) {
  static const char *const kernels[] = {"plain", "portable", "avx2", "avx512-vnni"};
  const int threads = 1 + !below(8);
  const size_t pixels = (size_t)network.height * network.width, bytes = lowvit_workspace_bytes(&network, threads);
  uint8_t *weights = memcpy(malloc(4 * length), words, 4 * length), *rgb = calloc(pixels, 3), *block;
  float *image = calloc(pixels * network.channels, 4), *outputs = malloc(4 * network.output_floats);
  if (posix_memalign((void **)&block, CACHE_LINE, bytes + 1)) // one byte in, the runtime skips the most to align it
    abort();
  uint8_t *room = network.room = calloc(network.room_bytes, 1), *source = weights;
  if (network.room_bytes && below(2))
    source = memcpy(room + network.room_bytes - 4 * length, weights, 4 * length);
  lowvit_model model;
  const lowvit_photo photo = {rgb, network.width, 1 + (int)below(network.height), 3, 0, 0};
  const size_t input = below(3);
  const bool has_run = !lowvit_open(&model, &network, source, 4 * length, kernels[below(4)]) &&
                       !(input == 0   ? lowvit_run_rgb(&model, rgb, outputs, block + 1, bytes, threads)
                         : input == 1 ? lowvit_run_floats(&model, image, outputs, block + 1, bytes, threads)
                                      : lowvit_run_photo(&model, &photo, outputs, block + 1, bytes, threads));
  free(room), free(weights), free(rgb), free(block), free(image), free(outputs);
  return has_run;
}

int main(int argc, char **argv) {
  static uint32_t content[1 << 18], changed[1 << 18];
  FILE *file = argc == 4 ? fopen(argv[1], "rb") : NULL;
  if (!file)
    return 2;
  count = fread(original = content, 4, 1 << 18, file);
  fclose(file);
  srand(atoi(argv[3]));
  int refused = 0, ran = 0;
  for (int round = atoi(argv[2]); round; round--) {
    const size_t length = below(30) ? count : 16 * (2 + below(count / 16 - 1));
    words = memcpy(changed, original, 4 * count);
    for (size_t left = below(3), word; left; left--)
      word = some_word(), words[word] = some_value(words[word]);
    if (is_accepted(length) && below(4))
      push_to_the_edge(some_word(), length);
    if (!is_accepted(length))
      refused++;
    else if (is_quick())
      ran += run(length);
  }
  printf("%d %d\n", refused, ran);
}
