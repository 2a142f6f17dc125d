// Reads memory as fast as the threads can. machine_limits.py builds this for the processor at hand, and times it.

#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LINE_BYTES 64

typedef uint64_t Vector __attribute__((vector_size(VECTOR_BYTES)));

// Cuts the bytes into equal streams, and reads a cache line of each in turn.
// It prefetches `ahead` bytes further on, unless that is 0. Returns the sum of all 64-bit words.
static uint64_t read_streams(const char *data, size_t bytes, size_t streams, size_t ahead) {
  size_t length = bytes / streams;
  Vector sum = {0};
  for (size_t offset = 0; offset < length; offset += LINE_BYTES) {
    for (size_t stream = 0; stream < streams; stream++) {
      const char *line = data + stream * length + offset;
      if (ahead) __builtin_prefetch(line + ahead);
      for (size_t part = 0; part < LINE_BYTES; part += VECTOR_BYTES) sum += *(const Vector *)(line + part);
    }
  }
  uint64_t total = 0;
  for (size_t word = 0; word < VECTOR_BYTES / sizeof total; word++) total += sum[word];
  return total;
}

// Each thread reads its own share.
uint64_t read_in_parallel(const char *data, size_t bytes, size_t streams, size_t ahead, size_t threads) {
  size_t share = bytes / threads;
  uint64_t total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (size_t thread = 0; thread < threads; thread++) total += read_streams(data + thread * share, share, streams, ahead);
  return total;
}
