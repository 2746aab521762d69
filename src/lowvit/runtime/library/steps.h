// What weights.bin holds: a header, and steps that each name an operator. All fields are 32 bits, little-endian.
//
// A step reads and writes matrices with a row for each token. A field of type `stored` is a position in the weights, or
// 0 for none. A code stands for step * (code - zero).
#ifndef LOWVIT_STEPS_H
#define LOWVIT_STEPS_H

#include <stdbool.h>

#include "lowvit.h"

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || __FINITE_MATH_ONLY__
#error "Build lowvit without -ffast-math, -Ofast and their parts: they undo the rounding to codes."
#endif

// Weights lie in panels of PANEL columns. Once widened, each GROUP of inputs fills PANEL * GROUP bytes, column after
// column. They are packed in runs of RUN inputs.
enum { PANEL = 16, GROUP = 4, GROUP_BYTES = PANEL * GROUP, RUN = 32, CACHE_LINE = 64 };

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int most(int a, int b) { return a > b ? a : b; }
static inline int parts_of(int count, int size) { return (count + size - 1) / size; }
static inline int padded(int count, int multiple) { return parts_of(count, multiple) * multiple; }

typedef uint32_t stored;
typedef int32_t flag, space;
enum { NOWHERE, IN_WORKSPACE, IN_WEIGHTS, IN_OUTPUTS, IN_IMAGE, IN_DECODED };
enum { IDENTITY, GELU, GELU_TANH, QUICK_GELU, RELU, SILU, TANH, SIGMOID, RELU6, HARD_SIGMOID, HARD_SWISH };
enum { AS_FLOATS, FIXED, BY_SIZE, BY_RANGE };

typedef struct {
  space in;
  uint32_t at;    // in bytes
  int32_t stride; // in elements. Outside the outputs it is a multiple of PANEL, and the spare ones hold anything.
} place;

// How floats become codes from 0 to `top`. By size or range, `step` and `offset` are shares of each token's own.
typedef struct {
  int32_t kind; // AS_FLOATS and so on
  int32_t top;
  float step, zero, offset;
  place tokens; // receives each token's step and zero
} encoding;

typedef struct {
  float step, zero, low, high;
} grid;

typedef struct {
  uint32_t kind; // its operator's place in operators.h
  stored fields; // that operator's struct
} step;

// A file may end in a stream of entropy-coded parts. Decoded, they take its place, one after the other.
enum { CODE_TABLES = 48, PRECISION = 15, MOST_LANES = 4096, FLOAT_BITS = 32 };

typedef struct {
  uint32_t codes;
  int32_t bits; // of a panel, or FLOAT_BITS for floats that are each a code times `step`
  float step;
  uint8_t tables[PANEL]; // of each column, whose codes come GROUP at a time
} coded_part;

typedef struct {
  char mark[16], seal[32]; // the seal is for lowvit's own use
  uint32_t checksum[4];    // Fletcher's two sums of 64 bits, over all that follows
  int32_t version, channels, height, width;
  uint32_t output_floats, shared_bytes, thread_bytes;
  int32_t step_count;
  stored steps;
  uint32_t plain_bytes; // before the stream, which hold all that is `stored`
  uint32_t decoded_bytes, room_bytes, part_count;
  stored parts, code_tables;
  int32_t lanes;
} header;

static inline const header *header_of(const void *weights) { return weights; }

static inline const step *steps_of(const void *weights) {
  return (const step *)((const uint8_t *)weights + header_of(weights)->steps);
}

// The weights with all their parts decoded, in the network's room. NULL for a wrong stream, or another model's room.
const void *lowvit_decoded(const lowvit_network *network, const void *file);

// One thread's part in one run.
typedef struct {
  const lowvit_network *network;
  const uint8_t *weights, *pixels;
  const float *image;
  const lowvit_photo *photo; // with both strides set
  float *outputs;
  uint8_t *workspace, *scratch;
  uint8_t *witness;  // receives an attention's codes: for each window and head, q, k, v and the softmax
  struct team *team; // NULL on one thread
  int thread, threads, step;
} worker;

// Which of a step's `count` tasks this thread does after `last`. Both start and end with -1.
int lowvit_next_task(const worker *w, int count, int last);
#define EACH_TASK(task, w, count) for (int task = -1; (task = lowvit_next_task(w, count, task)) >= 0;)

typedef struct lowvit_kernels {
  const char *name;
  void (*run)(const worker *, const step *);
} kernel_set;

// The set of that name, or without a name the fastest. NULL if this processor does not run it.
const kernel_set *lowvit_find_kernels(const char *name);

// Takes `first.threads` threads through all steps. Without a pool, they are started and joined.
lowvit_status lowvit_run_steps(const kernel_set *kernels, worker first, lowvit_pool *pool);

// Where the model's first step will put the photo's pixels, or why it cannot.
lowvit_status lowvit_place_photo(const void *weights, const lowvit_photo *photo, size_t *in_workspace);

// Runs one step on one thread, to check it or time it. The workspace is aligned to a cache line.
void lowvit_run_step(const lowvit_model *model, int index, const float *image, float *outputs, void *workspace,
                     uint8_t *witness);

#endif
