# `make` builds ./run and libmodel.so. To cross-compile: make CC=aarch64-linux-gnu-gcc. Without pthreads: make THREADS=0.
THREADS ?= 1

# Yours come after -O2, and before those that make all kernels give the same bits.
FLAGS = -O2 $(CFLAGS) -std=c11 -Wall -Wextra -fPIC -ffp-contract=off -fno-math-errno
FLAGS += -fno-associative-math -fno-reciprocal-math
FLAGS += $(if $(filter 0,$(THREADS)),-DLOWVIT_NO_THREADS,-pthread)

MACHINE := $(shell $(CC) -dumpmachine)
KERNELS = plain
KERNELS += $(if $(filter x86_64% amd64%,$(MACHINE)),avx2 avx512)
KERNELS += $(if $(filter aarch64% arm64%,$(MACHINE)),neon neon_dot)
# GCC for Windows needs these: see runtime/product.h. Clang's name for the machine ends otherwise.
UNALIGNED = -Wa,-muse-unaligned-vector-move -DUNALIGNED_MOVES
FOR_x86 = -mfma $(if $(filter %-mingw32 %-cygwin %-msys,$(MACHINE)),$(UNALIGNED))
FOR_avx2 = -mavx2 $(FOR_x86)
FOR_avx512 = -mavx512f -mavx512bw -mavx512vnni $(FOR_x86)
FOR_neon_dot = -march=armv8.2-a+dotprod

RUNTIME = runtime/lowvit.o runtime/check.o runtime/decode.o $(KERNELS:%=runtime/%.o)

all: run libmodel.so

run: run.o model.o $(RUNTIME)
	$(CC) $(FLAGS) $(LDFLAGS) -o $@ $^ -lm

libmodel.so: model.o
libmodel.so liblowvit.so: $(RUNTIME)
	$(CC) $(FLAGS) $(LDFLAGS) -shared -o $@ $^ -lm

%.o: %.c $(wildcard runtime/*.h)
	$(CC) $(FLAGS) $(FOR_$(notdir $*)) -c -o $@ $<

model.o run.o: model.h

clean:
	rm -f run libmodel.so liblowvit.so run.o model.o runtime/*.o

.PHONY: all clean
