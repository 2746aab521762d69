# `make` builds ./run and libmodel.so. To cross-compile: make CC=aarch64-linux-gnu-gcc. Without pthreads: make THREADS=0.
THREADS ?= 1

# Yours come after -O2, and before those that make all kernels give the same bits.
FLAGS = -O2 $(CFLAGS) -std=c11 -Wall -Wextra -fPIC -ffp-contract=off -fno-math-errno
FLAGS += -fno-associative-math -fno-reciprocal-math
FLAGS += $(if $(filter 0,$(THREADS)),-DLOWVIT_NO_THREADS,-pthread)

MACHINE := $(shell $(CC) -dumpmachine)
ARCH = $(if $(filter x86_64% amd64%,$(MACHINE)),x86_64,$(if $(filter aarch64% arm64%,$(MACHINE)),aarch64,all))
# Each set of kernels has a line `// build: ARCH FLAGS`.
KERNELS := $(basename $(notdir $(shell grep -lE '^// build: (all|$(ARCH))' runtime/kernels/*.c)))
$(foreach set,$(KERNELS),$(eval FOR_$(set) = $(shell sed -n 's|^// build: [^ ]*||p' runtime/kernels/$(set).c)))
# GCC for Windows needs these: see runtime/simd/interface.h. Clang's name for the machine ends otherwise.
UNALIGNED = -Wa,-muse-unaligned-vector-move -DUNALIGNED_MOVES
FLAGS += $(if $(filter x86_64%-mingw32 x86_64%-cygwin x86_64%-msys,$(MACHINE)),$(UNALIGNED))

# ./run reads JPEG and PNG if their libraries link.
links = $(shell echo 'int main(void) { return 0; }' | \
  $(CC) $(CFLAGS) $(LDFLAGS) -include stdio.h -include $(1) -x c - $(2) -o /dev/null 2>/dev/null && echo $(2))
JPEG = $(call links,jpeglib.h,-ljpeg)
PNG = $(call links,png.h,-lpng -lz -lm)
FOR_photo_file = $(if $(JPEG),-DHAS_JPEG) $(if $(PNG),-DHAS_PNG)

RUNTIME = $(patsubst %,runtime/%.o,lowvit check decode kernels pool $(KERNELS:%=kernels/%))

all: run libmodel.so

run: run.o photo_file.o model.o $(RUNTIME)
	$(CC) $(FLAGS) $(LDFLAGS) -o $@ $^ $(JPEG) $(PNG) -lm

libmodel.so: model.o
libmodel.so liblowvit.so: $(RUNTIME)
	$(CC) $(FLAGS) $(LDFLAGS) -shared -o $@ $^ -lm

%.o: %.c $(wildcard runtime/*.h runtime/*/*.h)
	$(CC) $(FLAGS) $(FOR_$(notdir $*)) -c -o $@ $<

model.o run.o: model.h
run.o photo_file.o: photo_file.h

clean:
	rm -f run libmodel.so liblowvit.so run.o photo_file.o model.o $(RUNTIME)

.PHONY: all clean
