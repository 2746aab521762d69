// The pool, with steps that only count. Each task must be done once, and after all of the step before.
#include <pthread.h>

#include "expect.h"
#include "runtime/steps.h"

enum { STEPS = 5, TASKS = 37, CALLS = 40 };

static const struct {
  header header;
  step steps[STEPS];
} weights = {{.step_count = STEPS, .steps = sizeof(header)}, {{0, 0}, {1, 0}, {2, 0}, {3, 0}, {4, 0}}};
static const lowvit_network network = {.thread_bytes = 1};
static lowvit_pool pool;

static void count_tasks(const worker *w, const step *s) {
  int (*done)[TASKS] = (int (*)[TASKS])w->workspace;
  ++*w->scratch;
  EACH_TASK (task, w, TASKS) {
    for (int i = 0; s->kind && i < TASKS; i++)
      EXPECT(done[s->kind - 1][i] == 1);
    done[s->kind][task]++;
  }
}

static lowvit_status call(int threads, lowvit_pool *own) {
  int done[STEPS][TASKS] = {0};
  uint8_t steps_taken[LOWVIT_MOST_THREADS] = {0};
  const worker first = {.network = &network,
                        .weights = (const uint8_t *)&weights,
                        .workspace = (uint8_t *)done,
                        .scratch = steps_taken,
                        .threads = threads};
  const lowvit_status status = lowvit_run_steps(&(kernel_set){"counting", count_tasks}, first, own);
  for (int i = 0; i < TASKS; i++)
    EXPECT(done[STEPS - 1][i] == !status);
  for (int i = 0; i < LOWVIT_MOST_THREADS; i++)
    EXPECT(steps_taken[i] == (!status && i < threads ? STEPS : 0));
  return status;
}

static void *call_often(void *unused) {
  for (int i = 0; i < CALLS; i++)
    EXPECT(!call(1 + i % 4, &pool));
  return unused;
}

int main(void) {
  EXPECT(!call(1, NULL) && !call(3, NULL) && !call(LOWVIT_MOST_THREADS, NULL));
  EXPECT(call(2, &pool) == LOWVIT_BAD_THREADS); // it has not been started
  EXPECT(lowvit_start_pool(NULL, 2) == LOWVIT_NULL_ARGUMENT);
  EXPECT(lowvit_start_pool(&pool, 0) == LOWVIT_BAD_THREADS && lowvit_start_pool(&pool, 65) == LOWVIT_BAD_THREADS);
  for (int round = 0; round < 2; round++) {
    pthread_t other;
    EXPECT(!lowvit_start_pool(&pool, 4) && call(5, &pool) == LOWVIT_BAD_THREADS);
    EXPECT(!pthread_create(&other, NULL, call_often, NULL));
    call_often(NULL);
    pthread_join(other, NULL);
    lowvit_stop_pool(&pool);
    lowvit_stop_pool(&pool);
    EXPECT(call(2, &pool) == LOWVIT_BAD_THREADS);
  }
  puts("passed");
}
