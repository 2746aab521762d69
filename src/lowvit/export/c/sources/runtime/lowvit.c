// Checks the arguments, picks the kernels, and takes each thread through the steps.
#include <string.h>

#include "steps.h"

#ifndef LOWVIT_NO_THREADS
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Those that this processor runs, the fastest last.
static int usable_kernels(const kernel_set *sets[3]) {
  int count = 0;
  sets[count++] = &lowvit_plain;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets[count++] = &lowvit_avx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
    sets[count++] = &lowvit_avx512;
#elif defined(__aarch64__)
  sets[count++] = &lowvit_neon;
#if defined(__ARM_FEATURE_DOTPROD)
  sets[count++] = &lowvit_neon_dot;
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    sets[count++] = &lowvit_neon_dot;
#endif
#endif
  return count;
}

// A checksum can be forged, so the sizes that the caller allocates by are compared too.
static bool is_same(const lowvit_network *a, const lowvit_network *b) {
  return a->checksum[0] == b->checksum[0] && a->checksum[1] == b->checksum[1] && a->channels == b->channels &&
         a->height == b->height && a->width == b->width && a->output_floats == b->output_floats &&
         a->shared_bytes == b->shared_bytes && a->thread_bytes == b->thread_bytes && a->room_bytes == b->room_bytes;
}

lowvit_status lowvit_open(lowvit_model *model, const lowvit_network *network, const void *weights, size_t bytes,
                          const char *kernels) {
  if (!model)
    return LOWVIT_NULL_ARGUMENT;
  *model = (lowvit_model){0};
  if (!network || !weights)
    return LOWVIT_NULL_ARGUMENT;
  if (bytes != network->weights_bytes)
    return LOWVIT_WRONG_SIZE;
  lowvit_network found;
  const lowvit_status status = lowvit_describe(&found, weights, bytes);
  if (status)
    return status;
  if (!is_same(network, &found))
    return LOWVIT_WRONG_WEIGHTS;
  const kernel_set *sets[3];
  int chosen = usable_kernels(sets) - 1;
  while (chosen >= 0 && kernels && strcmp(kernels, sets[chosen]->name))
    chosen--;
  if (chosen < 0)
    return LOWVIT_NO_SUCH_KERNELS;
  if (network->room_bytes && (!network->room || (uintptr_t)network->room % sizeof(float)))
    return LOWVIT_NO_ROOM;
  if (network->room_bytes && !(weights = lowvit_decoded(network, weights)))
    return LOWVIT_WRONG_WEIGHTS;
  *model = (lowvit_model){network, weights, sets[chosen]};
  return LOWVIT_OK;
}

const char *lowvit_kernels_name(const lowvit_model *model) {
  return model && model->kernels ? model->kernels->name : "none";
}

size_t lowvit_workspace_bytes(const lowvit_network *network, int threads) {
  if (!network || threads < 1 || threads > LOWVIT_MOST_THREADS)
    return 0;
#ifdef LOWVIT_NO_THREADS
  if (threads > 1)
    return 0;
#endif
  const uint64_t bytes = CACHE_LINE + (uint64_t)network->shared_bytes + (uint64_t)threads * network->thread_bytes;
  return bytes == (size_t)bytes ? (size_t)bytes : 0;
}

static worker first_worker(const lowvit_model *model, const uint8_t *pixels, const float *image, float *outputs,
                           uint8_t *workspace, int threads) {
  workspace += -(uintptr_t)workspace % CACHE_LINE;
  uint8_t *scratch = workspace + model->network->shared_bytes;
  return (worker){model->network, model->weights, pixels, image, outputs, workspace,
                  scratch,        NULL,           NULL,   0,     threads, 0};
}

#ifndef LOWVIT_NO_THREADS
typedef struct team {
  struct {
    _Alignas(CACHE_LINE) atomic_int taken[2]; // in even and odd steps, so that one is cleared while the other counts
  } shares[LOWVIT_MOST_THREADS];
  const kernel_set *kernels;
  atomic_int arrivals; // at the start and after each step, over all threads
  atomic_bool is_cancelled;
} team;

typedef struct {
  worker worker;
  pthread_t thread;
} member;

// A step takes microseconds, which is too short to sleep. Yielding lets more threads than cores get on.
static bool meet(team *team, int arrivals) {
  atomic_fetch_add(&team->arrivals, 1);
  for (unsigned tries = 0; atomic_load(&team->arrivals) < arrivals; tries++) {
    if (atomic_load(&team->is_cancelled))
      return false;
    if (tries > 2000)
      sched_yield();
  }
  return true;
}

// A thread does its own share of the tasks, whose rows are in its cache. Then it helps those on slower cores.
static int take_task(const worker *w, int64_t count) {
  for (int i = 0; i < w->threads; i++) {
    const int owner = (w->thread + i) % w->threads;
    atomic_int *taken = &w->team->shares[owner].taken[w->step % 2];
    const int first = (int)(count * owner / w->threads), end = (int)(count * (owner + 1) / w->threads);
    int task = first + atomic_load(taken);
    if (task < end && (task = first + atomic_fetch_add(taken, 1)) < end)
      return task;
  }
  return -1;
}

static void *work(void *argument) {
  worker w = *(const worker *)argument;
  for (; w.step < header_of(w.weights)->step_count && meet(w.team, (w.step + 1) * w.threads); w.step++) {
    atomic_store(&w.team->shares[w.thread].taken[(w.step + 1) % 2], 0);
    w.team->kernels->run(&w, steps_of(w.weights) + w.step);
  }
  return NULL;
}

static lowvit_status run_together(const kernel_set *kernels, worker first) {
  team team = {.kernels = kernels};
  first.team = &team;
  member members[LOWVIT_MOST_THREADS];
  for (int i = 0; i < first.threads; i++) {
    members[i] = (member){.worker = first};
    members[i].worker.thread = i;
    members[i].worker.scratch += i * first.network->thread_bytes;
  }
  int started = 1;
  while (started < first.threads && !pthread_create(&members[started].thread, NULL, work, &members[started].worker))
    started++;
  if (started == first.threads)
    work(&members[0].worker);
  else
    atomic_store(&team.is_cancelled, true);
  for (int i = 1; i < started; i++)
    pthread_join(members[i].thread, NULL);
  return started == first.threads ? LOWVIT_OK : LOWVIT_THREAD_FAILED;
}
#endif

int lowvit_next_task(const worker *w, int count, int last) {
#ifndef LOWVIT_NO_THREADS
  if (w->team)
    return take_task(w, count);
#endif
  (void)w;
  return last + 1 < count ? last + 1 : -1;
}

// Rounding to codes would hide a NaN. Adding 1 to an exponent of all ones carries into the sign.
static bool is_finite(const lowvit_network *network, const float *image) {
  uint32_t carries = 0, word;
  for (size_t i = 0, count = (size_t)network->channels * network->height * network->width; i < count; i++) {
    memcpy(&word, image + i, sizeof word);
    carries |= (word & 0x7f800000) + 0x800000;
  }
  return !(carries >> 31);
}

static lowvit_status run(const lowvit_model *model, const uint8_t *pixels, const float *image, float *outputs,
                         void *workspace, size_t bytes, int threads) {
  if (!model || !model->network || !(pixels || image) || !outputs || !workspace)
    return LOWVIT_NULL_ARGUMENT;
  size_t needed = lowvit_workspace_bytes(model->network, threads);
  if (!needed)
    return LOWVIT_BAD_THREADS;
  if (bytes < needed)
    return LOWVIT_SHORT_WORKSPACE;
  if (image && !is_finite(model->network, image))
    return LOWVIT_NOT_FINITE;
  worker first = first_worker(model, pixels, image, outputs, workspace, threads);
#ifndef LOWVIT_NO_THREADS
  if (threads > 1)
    return run_together(model->kernels, first);
#endif
  for (int i = 0; i < header_of(model->weights)->step_count; i++)
    model->kernels->run(&first, steps_of(model->weights) + i);
  return LOWVIT_OK;
}

lowvit_status lowvit_run_rgb(const lowvit_model *model, const uint8_t *pixels, float *outputs, void *workspace,
                             size_t bytes, int threads) {
  return run(model, pixels, NULL, outputs, workspace, bytes, threads);
}

lowvit_status lowvit_run_floats(const lowvit_model *model, const float *image, float *outputs, void *workspace,
                                size_t bytes, int threads) {
  return run(model, NULL, image, outputs, workspace, bytes, threads);
}

void lowvit_run_step(const lowvit_model *model, int index, const float *image, float *outputs, void *workspace,
                     uint8_t *witness) {
  worker alone = first_worker(model, NULL, image, outputs, workspace, 1);
  alone.witness = witness;
  model->kernels->run(&alone, steps_of(model->weights) + index);
}

const char *lowvit_message(lowvit_status status) {
  switch (status) {
  case LOWVIT_OK:
    return "No error.";
  case LOWVIT_NULL_ARGUMENT:
    return "An argument is NULL, or the model was not opened.";
  case LOWVIT_WRONG_SIZE:
    return "The weights are cut short or belong to another model. Copy weights.bin from the same export again.";
  case LOWVIT_WRONG_WEIGHTS:
    return "The weights are damaged or belong to another model. Copy weights.bin from the same export again.";
  case LOWVIT_MISALIGNED:
    return "The weights must start at a multiple of 4 bytes, and are fastest at one of 64.";
  case LOWVIT_NO_SUCH_KERNELS:
    return "This processor runs no kernels of that name. Leave the name out, or give plain.";
  case LOWVIT_SHORT_WORKSPACE:
    return "The workspace is too short. Give it lowvit_workspace_bytes for this many threads.";
  case LOWVIT_BAD_THREADS:
    return "Give 1 to 64 threads, or 1 if built without threads.";
  case LOWVIT_THREAD_FAILED:
    return "The system would not start a thread. Ask for fewer.";
  case LOWVIT_BAD_STEPS:
    return "The weights hold steps that this runtime cannot run safely. Export the model again.";
  case LOWVIT_NOT_FINITE:
    return "The image holds values that are not finite.";
  case LOWVIT_NO_ROOM:
    return "These weights are coded. Set the network's room to room_bytes of zeros, as from calloc.";
  }
  return "This is not a status.";
}
