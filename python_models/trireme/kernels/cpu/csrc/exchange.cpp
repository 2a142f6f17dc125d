#include "exchange.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

namespace trireme {

static void add(float* __restrict to, const float* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

void Exchange::gather(const char* own, char* all, int64_t bytes) const {
  for (int64_t done = 0; done < bytes; done += SLOT) {
    const int64_t count = std::min(SLOT, bytes - done);
    const uint64_t round = share(own + done, count);
    for (int rank = 0; rank < size_; ++rank) std::memcpy(all + rank * bytes + done, slot(rank, round), count);
  }
}

void Exchange::sum(const float* x, const float* residual, float* y, int64_t floats) const {
  for (int64_t done = 0; done < floats; done += SLOT / 4) {
    const int64_t count = std::min(SLOT / 4, floats - done);
    const uint64_t round = share(x + done, count * 4);
    std::memcpy(y + done, slot(0, round), count * 4);
    for (int rank = 1; rank < size_; ++rank) add(y + done, reinterpret_cast<const float*>(slot(rank, round)), count);
    if (residual) add(y + done, residual + done, count);
  }
}

char* Exchange::slot(int rank, uint64_t round) const { return memory_ + rank * RANK_BYTES + 128 + round % 2 * SLOT; }

uint64_t Exchange::share(const void* data, int64_t bytes) const {
  const auto counter = [&](int rank) { return reinterpret_cast<std::atomic<uint64_t>*>(memory_ + rank * RANK_BYTES); };
  const uint64_t round = counter(rank_)->load(std::memory_order_relaxed) + 1;
  std::memcpy(slot(rank_, round), data, bytes);
  counter(rank_)->store(round, std::memory_order_release);
  for (int rank = 0; rank < size_; ++rank) {
    for (uint64_t turn = 0; counter(rank)->load(std::memory_order_acquire) < round; ++turn) {
      if (turn > 20000) std::this_thread::sleep_for(std::chrono::microseconds(200));  // It is still loading.
      if (turn > 1000) std::this_thread::yield();  // It may be waiting for this very core.
    }
  }
  return round;
}

}  // namespace trireme
