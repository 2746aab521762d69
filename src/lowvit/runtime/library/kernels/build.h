// All operators, built from the vectors and the tile of the file that includes this.
#include "../operators.h"

#define RUNNER(name)                                                                                                   \
  static void name##_runner(const worker *w, const void *fields) { run_##name(w, fields); }
OPERATORS(RUNNER)

static void run_step(const worker *w, const step *s) {
#define ENTRY(name) name##_runner,
  static void (*const runners[])(const worker *, const void *) = {OPERATORS(ENTRY)};
  runners[s->kind](w, w->weights + s->fields);
}
