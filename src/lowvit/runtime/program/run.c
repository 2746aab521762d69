// Runs the model on one image, and prints its answer.
#define _XOPEN_SOURCE 700
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "model.h"
#include "photo_file.h"

static const char USAGE[] =
    "Usage: run [-t THREADS] [-k KERNELS] [-w WEIGHTS] [-n REPEATS] [-o FLOATS] IMAGE\n"
    "  IMAGE is a JPEG or a PNG of any size, or a binary PPM that is already resized and cropped\n"
    "  -t  threads to run on. Default: 1\n"
    "  -k  a set of kernels, such as portable, avx2 or neon. Default: the fastest that runs here\n"
    "  -w  the weights. Default: weights.bin beside this program\n"
    "  -n  run this often, and give the shortest time\n"
    "  -o  also write all outputs to this file, as float32. A file of another size is not replaced";

static int positive(char flag, const char *text) {
  char *end;
  long number = strtol(text, &end, 10);
  if (*end || number < 1 || number > 1000000)
    fail("-%c takes a whole number from 1 to 1000000, not '%s'.", flag, text);
  return (int)number;
}

// The shell may have found this program through PATH, or by a link.
static const char *weights_beside(const char *program) {
  static char path[4096];
  const char *folders = strchr(program, '/') ? NULL : getenv("PATH");
  snprintf(path, sizeof path, "%s", program);
  for (struct stat facts; folders; folders = strchr(folders, ':') ? strchr(folders, ':') + 1 : NULL) {
    const int length = (int)strcspn(folders, ":");
    snprintf(path, sizeof path, "%.*s%s%s", length, folders, length ? "/" : "", program);
    if (!access(path, X_OK) && !stat(path, &facts) && S_ISREG(facts.st_mode))
      break;
  }
  char *real = realpath(path, NULL);
  if (!real)
    fail("Could not tell which folder %s is in. Name the weights with -w.", program);
  snprintf(path, sizeof path, "%.*sweights.bin", (int)(strrchr(real, '/') + 1 - real), real);
  free(real);
  return path;
}

// Bare floats have no room for a seal, so an earlier output is known by its size.
static void check_replaceable(const char *path) {
  struct stat facts;
  if (!stat(path, &facts) && S_ISREG(facts.st_mode) && facts.st_size &&
      facts.st_size != (off_t)(MODEL_OUTPUT_FLOATS * sizeof(float)))
    fail("%s exists and is not an output of this model, so it is not replaced. Choose another name.", path);
}

// Coded weights are read into the end of their room, so that they and their decoded form are never both in memory.
static const void *into_room(int file, const char *path, size_t bytes) {
  uint8_t *start = (uint8_t *)model_network.room + model_network.room_bytes - bytes;
  for (ssize_t got, done = 0; (size_t)done < bytes; done += got)
    if ((got = read(file, start + done, bytes - done)) <= 0)
      fail("Could not read %s: %s.", path, got ? strerror(errno) : "it is cut short");
  return start;
}

static const void *map_weights(const char *path, size_t *bytes) {
  struct stat facts;
  int file = open(path, O_RDONLY | O_NONBLOCK);
  if (file < 0 || fstat(file, &facts))
    fail("Could not read %s: %s. Name the weights with -w.", path, strerror(errno));
  if (!S_ISREG(facts.st_mode) || !facts.st_size)
    fail("%s is empty or not a file. Name the weights with -w.", path);
  *bytes = facts.st_size;
  const int is_coded = model_network.room_bytes && *bytes == model_network.weights_bytes;
  const void *weights = is_coded ? into_room(file, path, *bytes) : mmap(NULL, *bytes, PROT_READ, MAP_PRIVATE, file, 0);
  if (weights == MAP_FAILED)
    fail("Could not map %s: %s.", path, strerror(errno));
  close(file);
  return weights;
}

// A name must not steer the terminal, nor start a new line.
static void print_name(const char *name) {
  for (const unsigned char *c = (const unsigned char *)name; *c; c++)
    if (*c < 32 || *c == 127 || (c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0))
      printf("\\x%02x", *c == 0xc2 ? *++c : *c);
    else
      putchar(*c);
}

static void print_classes(float *logits, int count) {
  float largest = logits[0], total = 0;
  for (int i = 0; i < count; i++)
    largest = fmaxf(largest, logits[i]);
  for (int i = 0; i < count; i++)
    total += expf(logits[i] - largest);
  for (int place = 0; place < 5 && place < count; place++) {
    int best = 0;
    for (int i = 0; i < count; i++)
      best = logits[i] > logits[best] ? i : best;
    printf("%5.1f%%  ",
           MODEL_HAS_LABELS ? 100 / (1 + expf(-logits[best])) : 100 * expf(logits[best] - largest) / total);
    print_name(model_network.classes[best]);
    putchar('\n');
    logits[best] = -INFINITY;
  }
}

static void print_output(const lowvit_output *output, float *values) {
  const int classes = model_network.class_count;
  if ((MODEL_HAS_CLASSES || MODEL_HAS_LABELS) && output->count == (size_t)classes && !strcmp(output->name, "logits")) {
    print_classes(values, classes);
    return;
  }
  print_name(output->name);
  for (int i = 0; i < output->axes; i++)
    printf("%s%d", i ? " x " : ", ", output->shape[i]);
  putchar(':');
  for (size_t i = 0; i < 8 && i < output->count; i++)
    printf(" %.4g", values[i]);
  puts(output->count > 8 ? " ..." : "");
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
}

int main(int argc, char **argv) {
  static photo_file file;
  static lowvit_pool pool;
  static float outputs[MODEL_OUTPUT_FLOATS];
  static void *workspace;
  const char *path = NULL, *kernels = NULL, *floats_path = NULL;
  int threads = 1, repeats = 1;
  const struct option long_options[] = {{"help", no_argument, NULL, 'h'}, {0}};
  opterr = 0;
  for (int flag; (flag = getopt_long(argc, argv, "t:n:k:w:o:h", long_options, NULL)) != -1;)
    if (flag == 'h')
      return puts(USAGE) < 0;
    else if (flag == 't' || flag == 'n')
      *(flag == 't' ? &threads : &repeats) = positive((char)flag, optarg);
    else if (flag == 'k' || flag == 'w' || flag == 'o')
      *(flag == 'k' ? &kernels : flag == 'w' ? &path : &floats_path) = optarg;
    else
      fail("%s", USAGE);
  if (optind != argc - 1)
    fail("%s", USAGE);
  const char *image = argv[optind];
  if (floats_path)
    check_replaceable(floats_path);
  file = read_photo_file(image, MODEL_WIDTH, MODEL_HEIGHT);

  size_t bytes;
  const void *weights = map_weights(path = path ? path : weights_beside(argv[0]), &bytes);
  lowvit_model model;
  lowvit_status status = lowvit_open(&model, &model_network, weights, bytes, kernels);
  if (status)
    fail("%s: %s", status == LOWVIT_NO_SUCH_KERNELS ? kernels : path, lowvit_message(status));
  if (!(bytes = lowvit_workspace_bytes(&model_network, threads)))
    fail("%s", lowvit_message(LOWVIT_BAD_THREADS));
  if (!(workspace = malloc(bytes)))
    fail("There is no memory for a workspace of %zu bytes.", bytes);
  if ((status = lowvit_start_pool(model.pool = &pool, threads)))
    fail("%s", lowvit_message(status));
  double shortest = INFINITY;
  for (int i = 0; i < repeats; i++) {
    const double start = milliseconds();
    status = file.is_ppm ? lowvit_run_rgb(&model, file.photo.pixels, outputs, workspace, bytes, threads)
                         : lowvit_run_photo(&model, &file.photo, outputs, workspace, bytes, threads);
    if (status)
      fail("%s: %s", image, lowvit_message(status));
    shortest = fmin(shortest, milliseconds() - start);
  }
  lowvit_stop_pool(&pool);
  free(workspace);
  free(file.memory);

  FILE *written = floats_path ? fopen(floats_path, "wb") : NULL;
  if (floats_path && (!written || !fwrite(outputs, sizeof outputs, 1, written) || fclose(written)))
    fail("Could not write %s: %s.", floats_path, strerror(errno));
  for (int i = 0; i < model_network.output_count; i++)
    print_output(&model_network.outputs[i], outputs + model_network.outputs[i].start);
  fprintf(stderr, "%.2f ms with the %s kernels on %d thread%s\n", shortest, lowvit_kernels_name(&model), threads,
          threads > 1 ? "s" : "");
  return 0;
}
