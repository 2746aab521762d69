// Takes threads through the steps, and shares each step's tasks among them.
#include "steps.h"

static lowvit_status run_alone(const kernel_set *kernels, const worker *w) {
  for (int i = 0; i < header_of(w->weights)->step_count; i++)
    kernels->run(w, steps_of(w->weights) + i);
  return LOWVIT_OK;
}

static int next_in_order(int count, int last) { return last + 1 < count ? last + 1 : -1; }

#ifdef LOWVIT_NO_THREADS
int lowvit_next_task(const worker *w, int count, int last) {
  (void)w;
  return next_in_order(count, last);
}

lowvit_status lowvit_start_pool(lowvit_pool *pool, int threads) {
  return !pool ? LOWVIT_NULL_ARGUMENT : threads == 1 ? LOWVIT_OK : LOWVIT_BAD_THREADS;
}

void lowvit_stop_pool(lowvit_pool *pool) { (void)pool; }

lowvit_status lowvit_run_steps(const kernel_set *kernels, worker first, lowvit_pool *pool) {
  (void)pool;
  return run_alone(kernels, &first);
}
#else
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

typedef struct {
  _Alignas(CACHE_LINE) atomic_int taken[2]; // in even and odd steps, so that one is cleared while the other counts
  struct team *team;
  pthread_t thread;
} member;

typedef struct team {
  member members[LOWVIT_MOST_THREADS];
  atomic_int arrivals; // after each step of a call, over all its threads
  int threads;
  pthread_mutex_t turn, lock; // a caller holds the first, and the second guards all below
  pthread_cond_t wake;
  const kernel_set *kernels;
  worker first;
  unsigned calls;
  bool stops;
} team;

_Static_assert(sizeof(team) + CACHE_LINE <= sizeof(lowvit_pool), "a pool holds a team");

static team *team_in(lowvit_pool *pool) { return (team *)((uint8_t *)pool + -(uintptr_t)pool % CACHE_LINE); }

// A thread does its own share of the tasks, whose rows are in its cache. Then it helps those on slower cores.
int lowvit_next_task(const worker *w, int count, int last) {
  if (!w->team)
    return next_in_order(count, last);
  for (int i = 0; i < w->threads; i++) {
    const int64_t owner = (w->thread + i) % w->threads;
    atomic_int *taken = &w->team->members[owner].taken[w->step % 2];
    const int first = (int)(count * owner / w->threads), end = (int)(count * (owner + 1) / w->threads);
    int task = first + atomic_load(taken);
    if (task < end && (task = first + atomic_fetch_add(taken, 1)) < end)
      return task;
  }
  return -1;
}

// A step takes microseconds, which is too short to sleep. Yielding lets more threads than cores get on.
static void work(const kernel_set *kernels, worker w, int thread) {
  const int steps = header_of(w.weights)->step_count;
  w.thread = thread;
  w.scratch += thread * w.network->thread_bytes;
  for (; w.step < steps; w.step++) {
    atomic_store(&w.team->members[thread].taken[(w.step + 1) % 2], 0);
    kernels->run(&w, steps_of(w.weights) + w.step);
    atomic_fetch_add(&w.team->arrivals, 1);
    if (thread && w.step + 1 == steps) // once the caller returns, the next call may clear the count
      return;
    for (unsigned tries = 0; atomic_load(&w.team->arrivals) < (w.step + 1) * w.threads; tries++)
      if (tries > 2000)
        sched_yield();
  }
}

static void *serve(void *argument) {
  team *t = ((member *)argument)->team;
  const int thread = (int)((member *)argument - t->members);
  for (unsigned served = 0;;) {
    pthread_mutex_lock(&t->lock);
    while (served == t->calls && !t->stops)
      pthread_cond_wait(&t->wake, &t->lock);
    const kernel_set *kernels = t->kernels;
    const worker first = t->first;
    const bool stops = t->stops;
    served = t->calls;
    pthread_mutex_unlock(&t->lock);
    if (stops)
      return NULL;
    if (thread < first.threads)
      work(kernels, first, thread);
  }
}

lowvit_status lowvit_start_pool(lowvit_pool *pool, int threads) {
  if (!pool)
    return LOWVIT_NULL_ARGUMENT;
  team *t = team_in(pool);
  *t = (team){.turn = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
  if (threads < 1 || threads > LOWVIT_MOST_THREADS)
    return LOWVIT_BAD_THREADS;
  for (t->threads = 1; t->threads < threads; t->threads++) {
    member *m = &t->members[t->threads];
    m->team = t;
    if (pthread_create(&m->thread, NULL, serve, m)) {
      lowvit_stop_pool(pool);
      return LOWVIT_THREAD_FAILED;
    }
  }
  return LOWVIT_OK;
}

void lowvit_stop_pool(lowvit_pool *pool) {
  team *t = pool ? team_in(pool) : NULL;
  if (!t || !t->threads)
    return;
  pthread_mutex_lock(&t->lock);
  t->stops = true;
  pthread_cond_broadcast(&t->wake);
  pthread_mutex_unlock(&t->lock);
  for (; t->threads > 1; t->threads--)
    pthread_join(t->members[t->threads - 1].thread, NULL);
  t->threads = 0;
  pthread_cond_destroy(&t->wake);
  pthread_mutex_destroy(&t->lock);
  pthread_mutex_destroy(&t->turn);
}

static lowvit_status run_together(const kernel_set *kernels, worker first, team *t) {
  if (first.threads > t->threads)
    return LOWVIT_BAD_THREADS;
  first.team = t;
  pthread_mutex_lock(&t->turn);
  atomic_store(&t->arrivals, 0);
  for (int i = 0; i < first.threads; i++)
    atomic_store(&t->members[i].taken[0], 0);
  pthread_mutex_lock(&t->lock);
  t->kernels = kernels;
  t->first = first;
  t->calls++;
  pthread_cond_broadcast(&t->wake);
  pthread_mutex_unlock(&t->lock);
  work(kernels, first, 0);
  pthread_mutex_unlock(&t->turn);
  return LOWVIT_OK;
}

lowvit_status lowvit_run_steps(const kernel_set *kernels, worker first, lowvit_pool *pool) {
  if (first.threads == 1)
    return run_alone(kernels, &first);
  if (pool)
    return run_together(kernels, first, team_in(pool));
  lowvit_pool own;
  lowvit_status status = lowvit_start_pool(&own, first.threads);
  if (!status)
    status = run_together(kernels, first, team_in(&own));
  lowvit_stop_pool(&own);
  return status;
}
#endif
