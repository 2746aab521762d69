// A photo gives the same answer however it lies in memory, and a wrong one gives a status. Each is in a block of just
// its size, for the sanitizers. Usage: photo_test WEIGHTS
#include <string.h>

#include "expect.h"
#include "model.h"

enum { THREADS = 3 };
static lowvit_model model;
static void *workspace;

static lowvit_status run(lowvit_photo photo, float *outputs, int threads) {
  return lowvit_run_photo(&model, &photo, outputs, workspace, lowvit_workspace_bytes(&model_network, threads), threads);
}

static void answer(int width, int height, int channels, ptrdiff_t row_stride, ptrdiff_t pixel_stride, float *outputs) {
  const ptrdiff_t down = (height - 1) * row_stride, across = (width - 1) * pixel_stride;
  uint8_t *block = malloc(labs(down) + labs(across) + channels);
  uint8_t *first = block - (down < 0 ? down : 0) - (across < 0 ? across : 0);
  for (int y = 0; y < height; y++)
    for (int x = 0; x < width; x++)
      for (int c = 0; c < channels; c++)
        first[y * row_stride + x * pixel_stride + c] = c == 3 ? 255 : (uint8_t)(x * 255 / width * c + y * y);
  EXPECT(!run((lowvit_photo){first, width, height, channels, row_stride, pixel_stride}, outputs, channels - 1));
  free(block);
}

static void check_layouts(int width, int height) {
  float packed[MODEL_OUTPUT_FLOATS], found[MODEL_OUTPUT_FLOATS];
  const ptrdiff_t layouts[][3] = {
      {4, 4 * width, 4}, {3, 4 * width + 7, 4}, {3, -3 * width, 3}, {4, 4 * width, -4}, {3, -3, 3 * height}};
  answer(width, height, 3, 3 * width, 3, packed);
  for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
    answer(width, height, (int)layouts[i][0], layouts[i][1], layouts[i][2], found);
    EXPECT(!memcmp(packed, found, sizeof found));
  }
}

int main(int argc, char **argv) {
  static uint32_t weights[1 << 16];
  static lowvit_pool pool;
  FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  EXPECT(file && !lowvit_open(&model, &model_network, weights, fread(weights, 1, sizeof weights, file), NULL));
  fclose(file);
  workspace = malloc(lowvit_workspace_bytes(&model_network, THREADS));
  EXPECT(!lowvit_start_pool(model.pool = &pool, THREADS));
  const int sizes[][2] = {{1, 1}, {1, 3000}, {3000, 1}, {MODEL_WIDTH, MODEL_HEIGHT}, {37, 90}, {15000, 5}};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
    check_layouts(sizes[i][0], sizes[i][1]);

  const uint8_t *p = (const uint8_t *)weights;
  const lowvit_photo wrong[] = {{p, 0, 5, 3, 0, 0},  {p, 5, -1, 3, 0, 0},        {p, 5, 5, 1, 0, 0},
                                {p, 5, 5, 4, 15, 0}, {p, 5, 5, 4, 0, 3},         {p, 5, 1000001, 3, 0, 0},
                                {p, 5, 5, 3, 5, 0},  {p, 99999, 99999, 3, 0, 0}, {p, INT32_MAX, 1, INT32_MAX, 0, 0}};
  float outputs[MODEL_OUTPUT_FLOATS];
  for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
    EXPECT(run(wrong[i], outputs, 1) == LOWVIT_BAD_PHOTO);
  EXPECT(run((lowvit_photo){NULL, 5, 5, 3, 0, 0}, outputs, 1) == LOWVIT_NULL_ARGUMENT);
  lowvit_stop_pool(&pool);
  free(workspace);
  puts("passed");
}
