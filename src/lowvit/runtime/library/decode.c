// Decodes the entropy-coded end of weights.bin into a network's room. check.c has passed all but the stream itself,
// whose every read is bounded here.
#include <string.h>

#include "steps.h"

#ifndef LOWVIT_NO_THREADS
#include <sched.h>
#include <stdatomic.h>
#endif

enum { WORD_BITS = 16, RUN_CODES = RUN * PANEL, SLOTS_A_GUESS = 128 };

// Interleaved rANS: the codes take turns among the lanes, which all read from one stream.
typedef struct {
  uint32_t states[MOST_LANES];
  int lane, lanes;
  const uint16_t *next, *end;
  const uint16_t *tables[CODE_TABLES]; // each is its first symbol, its count of them, and their cumulative frequencies
  uint8_t guesses[CODE_TABLES][(1 << PRECISION) / SLOTS_A_GUESS]; // the first symbol in each run of slots
} decoder;

// Each table's frequencies end above every slot.
static const uint16_t *holding(const uint16_t *cumulative, uint32_t slot) {
  while (cumulative[1] <= slot)
    cumulative++;
  return cumulative;
}

static void read_tables(decoder *d, const uint16_t *table) {
  for (int i = 0; i < CODE_TABLES; i++, table += 3 + table[1]) {
    d->tables[i] = table;
    for (size_t run = 0; run < sizeof *d->guesses; run++)
      d->guesses[i][run] = (uint8_t)(holding(table + 2, run * SLOTS_A_GUESS) - table - 2);
  }
}

// A symbol is its code plus 128.
static void decode_symbols(decoder *d, const coded_part *part, uint8_t *restrict symbols, int count) {
  const uint16_t *next = d->next, *const last = d->end - 1;
  int lane = d->lane;
  for (int i = 0; i < count; i++) {
    const int which = part->tables[i / GROUP % PANEL];
    uint32_t x = d->states[lane];
    const uint32_t slot = x & ((1 << PRECISION) - 1);
    const uint16_t *table = d->tables[which],
                   *found = holding(table + 2 + d->guesses[which][slot / SLOTS_A_GUESS], slot);
    x = (uint32_t)(found[1] - found[0]) * (x >> PRECISION) + slot - found[0];
    const uint32_t is_low = x >> WORD_BITS == 0; // this cannot be foreseen, so nothing branches on it
    d->states[lane] = x << WORD_BITS * is_low | (*next & -is_low);
    next += is_low & (next < last);
    lane = lane + 1 < d->lanes ? lane + 1 : 0;
    symbols[i] = (uint8_t)(table[0] + (found - table - 2));
  }
  d->next = next, d->lane = lane;
}

// What widen_runs in common/packing.h undoes, on eight codes at a time.
static void pack_run(const uint64_t symbols[RUN_CODES / 8], int bits, uint8_t *packed) {
  enum { WORDS = GROUP_BYTES / 8 };
  const uint64_t each_byte = 0x0101010101010101, lift = bits < 8 ? each_byte << (bits - 1) : 0;
  uint64_t blocks[8 * WORDS] = {0};
  for (int field = 8, below = 0; field; below += bits & field, field /= 2)
    for (int group = 0; bits & field && group < RUN / GROUP; group++)
      for (int i = 0; i < WORDS; i++) {
        const uint64_t lifted = symbols[group * WORDS + i] ^ lift;
        blocks[(below + group * field / 8) * WORDS + i] |= (lifted >> below & each_byte * ((1 << field) - 1))
                                                           << group * field % 8;
      }
  memcpy(packed, blocks, (size_t)bits * GROUP_BYTES);
}

static uint8_t *decode_part(decoder *d, const coded_part *part, uint8_t *to) {
  uint64_t run[RUN_CODES / 8];
  const uint8_t *symbols = (uint8_t *)run;
  for (uint32_t done = 0; done < part->codes; done += RUN_CODES) {
    const int count = part->codes - done < RUN_CODES ? (int)(part->codes - done) : RUN_CODES;
    decode_symbols(d, part, (uint8_t *)run, count);
    if (part->bits == FLOAT_BITS)
      for (int i = 0; i < count; i++)
        ((float *)to)[i] = (symbols[i] - 128) * part->step;
    else
      pack_run(run, part->bits, to);
    to += count * part->bits / 8;
  }
  return to;
}

// The file may lie at the end of the room. Its plain start is then moved first, and no part overtakes the stream.
static bool decode(const uint8_t *file, size_t bytes, uint8_t *weights) {
  const size_t plain = header_of(file)->plain_bytes;
  const header *h = memmove(weights, file, plain);
  decoder d = {.lanes = h->lanes, .end = (const uint16_t *)(file + bytes)};
  memcpy(d.states, file + plain, sizeof *d.states * d.lanes);
  d.next = (const uint16_t *)(file + plain) + 2 * d.lanes;
  read_tables(&d, (const uint16_t *)(weights + h->code_tables));
  uint8_t *to = weights + plain;
  for (uint32_t i = 0; i < h->part_count; i++)
    to = decode_part(&d, (const coded_part *)(weights + h->parts) + i, to);
  for (int i = 0; i < d.lanes; i++)
    if (d.states[i] != 1 << WORD_BITS)
      return false;
  return true;
}

enum { EMPTY, FILLING, FILLED }; // in the room's first word

#ifdef LOWVIT_NO_THREADS
static bool must_fill(void *room) { return *(int *)room == EMPTY; }
static void mark(void *room, int state) { *(int *)room = state; }
#else
// Of several threads that open a model at once, one decodes and the others wait.
static bool must_fill(void *room) {
  for (;; sched_yield()) {
    int state = EMPTY;
    if (atomic_compare_exchange_strong((atomic_int *)room, &state, FILLING) || state != FILLING)
      return state == EMPTY;
  }
}
static void mark(void *room, int state) { atomic_store((atomic_int *)room, state); }
#endif

const void *lowvit_decoded(const lowvit_network *network, const void *file) {
  uint8_t *weights = (uint8_t *)network->room + CACHE_LINE;
  if (!must_fill(network->room))
    return memcmp(weights, file, sizeof(header)) ? NULL : weights;
  const bool is_whole = decode(file, network->weights_bytes, weights);
  mark(network->room, is_whole ? FILLED : EMPTY);
  return is_whole ? weights : NULL;
}
