#include "photo_file.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_PIXELS = 120000000 };

_Noreturn void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  va_end(values);
  fputc('\n', stderr);
  exit(1);
}

static photo_file with_room(const char *path, uint64_t width, uint64_t height, int channels) {
  if (width * height > MOST_PIXELS)
    fail("%s has more than 120,000,000 pixels. Shrink it.", path);
  uint8_t *pixels = malloc(width * height * channels);
  if (!pixels)
    fail("There is no memory to decode %s. Shrink it.", path);
  return (photo_file){
      {pixels, (int)width, (int)height, channels, (ptrdiff_t)width * channels, channels}, false, pixels};
}

#if defined(HAS_JPEG) || defined(HAS_PNG)
static uint32_t number_at(const uint8_t *tiff, size_t size, uint64_t at, int bytes) {
  uint32_t number = 0;
  for (int i = 0; i < bytes && at + bytes <= size; i++)
    number = number << 8 | tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)];
  return number;
}

// By the orientation among the EXIF tags. Only the strides change.
static void turn_upright(lowvit_photo *p, const uint8_t *tiff, size_t size) {
  enum { ORIENTATION = 0x112, TAG_BYTES = 12, SHORT = 3 };
  uint64_t at = (uint64_t)number_at(tiff, size, 4, 4) + 2;
  uint32_t orientation = 1;
  for (uint32_t left = number_at(tiff, size, at - 2, 2); left; left--, at += TAG_BYTES)
    if (number_at(tiff, size, at, 2) == ORIENTATION)
      orientation = number_at(tiff, size, at + 8, number_at(tiff, size, at + 2, 2) == SHORT ? 2 : 4);
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8)
    p->pixels += (p->width - 1) * p->pixel_stride, p->pixel_stride *= -1;
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7)
    p->pixels += (p->height - 1) * p->row_stride, p->row_stride *= -1;
  if (orientation >= 5 && orientation <= 8)
    *p = (lowvit_photo){p->pixels, p->height, p->width, p->channels, p->pixel_stride, p->row_stride};
}
#endif

#ifdef HAS_JPEG
#include <jpeglib.h>

#include <jerror.h>

static void fail_in_jpeg(j_common_ptr jpeg) {
  char message[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, message);
  fail("Could not read %s: %s. Replace it.", (const char *)jpeg->client_data, message);
}

// The library would make the rest of a file that is cut short grey.
static void heed_jpeg(j_common_ptr jpeg, int level) {
  if (level < 0 && jpeg->err->msg_code == JWRN_JPEG_EOF)
    fail_in_jpeg(jpeg);
}

static photo_file read_jpeg(FILE *file, const char *path, unsigned sufficient_side) {
  struct jpeg_error_mgr errors;
  struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors), .client_data = (void *)path};
  errors.error_exit = fail_in_jpeg;
  errors.emit_message = heed_jpeg;
  jpeg_create_decompress(&jpeg);
  jpeg_stdio_src(&jpeg, file);
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);
  const bool is_cmyk = jpeg.num_components == 4;
  jpeg.out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
  jpeg.scale_num = 1;
  const unsigned side = jpeg.image_width < jpeg.image_height ? jpeg.image_width : jpeg.image_height;
  for (jpeg.scale_denom = 8; jpeg.scale_denom > 1 && side / sufficient_side < jpeg.scale_denom;)
    jpeg.scale_denom /= 2;
  if ((uint64_t)jpeg.image_width * jpeg.image_height > MOST_PIXELS)
    fail("%s has more than 120,000,000 pixels. Shrink it.", path);
  jpeg_start_decompress(&jpeg);
  photo_file read = with_room(path, jpeg.output_width, jpeg.output_height, jpeg.output_components);
  for (JSAMPROW line = read.memory; jpeg.output_scanline < jpeg.output_height; line += read.photo.row_stride) {
    jpeg_read_scanlines(&jpeg, &line, 1);
    for (ptrdiff_t i = 0; is_cmyk && i < read.photo.row_stride; i++) // its inks are stored inverted
      line[i] = i % 4 == 3 ? 255 : (line[i] * line[i | 3] + 127) / 255;
  }
  read.photo.channels = 3;
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker; marker = marker->next)
    if (marker->data_length > 6 && !memcmp(marker->data, "Exif\0", 6)) {
      turn_upright(&read.photo, marker->data + 6, marker->data_length - 6);
      break;
    }
  jpeg_destroy_decompress(&jpeg);
  return read;
}
#endif

#ifdef HAS_PNG
#include <png.h>

static void fail_in_png(png_structp png, const char *message) {
  fail("Could not read %s: %s. Replace it.", (const char *)png_get_error_ptr(png), message);
}

static void ignore_in_png(png_structp png, const char *message) { (void)png, (void)message; }

// With 12 bits of 16 in use, nothing says which value is white.
static void check_range(const char *path, const photo_file *read) {
  const size_t count = (size_t)read->photo.height * read->photo.row_stride;
  int brightest = 0;
  for (size_t i = 0; i < count; i++)
    brightest |= read->photo.pixels[i];
  if (brightest < 16 && brightest)
    fail("%s uses only 12 of its 16 bits, or fewer. Convert it to 8 bits as your training did.", path);
}

static photo_file read_png(FILE *file, const char *path) {
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, (void *)path, fail_in_png, ignore_in_png);
  png_infop info = png_create_info_struct(png);
  if (!info)
    fail("There is no memory to decode %s.", path);
  png_init_io(png, file);
  png_read_info(png, info);
  const bool is_deep = png_get_bit_depth(png, info) == 16;
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  photo_file read =
      with_room(path, png_get_image_width(png, info), png_get_image_height(png, info), png_get_channels(png, info));
  for (int y = 0; y < passes * read.photo.height; y++)
    png_read_row(png, (uint8_t *)read.memory + y % read.photo.height * read.photo.row_stride, NULL);
  png_read_end(png, info);
  if (is_deep && read.photo.channels == 3)
    check_range(path, &read);
  png_uint_32 size;
  png_bytep tiff;
  if (png_get_eXIf_1(png, info, &size, &tiff))
    turn_upright(&read.photo, tiff, size);
  png_destroy_read_struct(&png, &info, NULL);
  return read;
}
#endif

static int next_outside_comments(FILE *file) {
  int c = fgetc(file);
  if (c == '#')
    while (c != '\n' && c != '\r' && c != EOF)
      c = fgetc(file);
  return c;
}

// A number in a PPM header, with the one space after it, or -1.
static long header_number(FILE *file) {
  long number = 0;
  int c;
  while (isspace(c = next_outside_comments(file)))
    ;
  for (; isdigit(c) && number < 1000000; c = next_outside_comments(file))
    number = 10 * number + c - '0';
  return isspace(c) ? number : -1;
}

static photo_file read_ppm(FILE *file, const char *path, int model_width, int model_height) {
  const int is_ppm = fgetc(file) == 'P' && fgetc(file) == '6';
  const long width = is_ppm ? header_number(file) : -1, height = is_ppm ? header_number(file) : -1;
  if (width < 0 || height < 0 || header_number(file) != 255)
    fail("%s is not a binary PPM (P6) with 8-bit colours, a JPEG or a PNG. Convert it with: python model.py IMAGE "
         "--ppm FILE",
         path);
  if (width != model_width || height != model_height)
    fail("%s is %ld x %ld pixels, and the model takes %d x %d. Resize it with: python model.py IMAGE --ppm FILE", path,
         width, height, model_width, model_height);
  photo_file read = with_room(path, width, height, 3);
  if (!fread(read.memory, (size_t)3 * width * height, 1, file))
    fail("%s is cut short. Write it again.", path);
  read.is_ppm = true;
  return read;
}

static photo_file read_any(FILE *file, const char *path, int model_width, int model_height) {
  enum { JPEG_START = 0xff, PNG_START = 0x89 };
  const int first = ungetc(fgetc(file), file);
#ifdef HAS_JPEG
  if (first == JPEG_START)
    return read_jpeg(file, path, 3 * (model_width > model_height ? model_width : model_height));
#endif
#ifdef HAS_PNG
  if (first == PNG_START)
    return read_png(file, path);
#endif
  if (first == JPEG_START || first == PNG_START)
    fail("This program was built without the library for %s. Install %s, and run: make clean all", path,
         first == JPEG_START ? "libjpeg-dev" : "libpng-dev");
  return read_ppm(file, path, model_width, model_height);
}

photo_file read_photo_file(const char *path, int model_width, int model_height) {
  FILE *file = fopen(path, "rb");
  if (!file)
    fail("Could not read %s: %s.", path, strerror(errno));
  const photo_file read = read_any(file, path, model_width, model_height);
  fclose(file);
  return read;
}
