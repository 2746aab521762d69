# `make` builds ./run and libmodel.so. To cross-compile: make CC=aarch64-linux-gnu-gcc. Without pthreads: make THREADS=0.
CFLAGS ?= -O2
THREADS ?= 1

# Without contraction, all kernels give the same bits. Never add -ffast-math: it undoes the rounding to codes.
NEEDED = -std=c11 -Wall -Wextra -fPIC -ffp-contract=off -fno-math-errno
NEEDED += $(if $(filter 0,$(THREADS)),-DLOWVIT_NO_THREADS,-pthread)

MACHINE := $(shell $(CC) -dumpmachine)
KERNELS = plain
KERNELS += $(if $(filter x86_64% amd64%,$(MACHINE)),avx2 avx512)
KERNELS += $(if $(filter aarch64% arm64%,$(MACHINE)),neon neon_dot)
FOR_avx2 = -mavx2 -mfma
FOR_avx512 = -mavx512f -mavx512bw -mavx512vnni -mfma
FOR_neon_dot = -march=armv8.2-a+dotprod

OBJECTS = model.o runtime/lowvit.o $(KERNELS:%=runtime/%.o)

all: run libmodel.so

run: run.o $(OBJECTS)
	$(CC) $(NEEDED) $(CFLAGS) $(LDFLAGS) -o $@ $^ -lm

libmodel.so: $(OBJECTS)
	$(CC) $(NEEDED) $(CFLAGS) $(LDFLAGS) -shared -o $@ $^ -lm

%.o: %.c $(wildcard runtime/*.h)
	$(CC) $(NEEDED) $(CFLAGS) $(FOR_$(notdir $*)) -c -o $@ $<

model.o run.o: model.h

clean:
	rm -f run libmodel.so *.o runtime/*.o

.PHONY: all clean
