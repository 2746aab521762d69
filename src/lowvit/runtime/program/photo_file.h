// Reads an image file for ./run, as lowvit reads it: upright, and without its colour profile.
#ifndef PHOTO_FILE_H
#define PHOTO_FILE_H

#include <stdbool.h>

#include "runtime/lowvit.h"

typedef struct {
  lowvit_photo photo;
  bool is_ppm;  // which holds the model's own pixels, and is not resized
  void *memory; // to free
} photo_file;

// A large JPEG is decoded smaller, but not below three times the model's size.
photo_file read_photo_file(const char *path, int model_width, int model_height);

// Prints one line, and exits.
_Noreturn void fail(const char *format, ...);

#endif
