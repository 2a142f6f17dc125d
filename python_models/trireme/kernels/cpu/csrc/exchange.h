// Collectives between ranks on one machine, through memory that they all map.
#pragma once
#include <cstdint>

namespace trireme {

// Each rank has a counter and two slots, used in turn: when all have begun a round, none still reads the one before.
class Exchange {
 public:
  static constexpr int64_t SLOT = 256 << 10, RANK_BYTES = 128 + 2 * SLOT;

  // The memory starts as zeros.
  Exchange(uintptr_t memory, int rank, int size) : memory_(reinterpret_cast<char*>(memory)), rank_(rank), size_(size) {}

  // Writes every rank's bytes to `all`, end to end.
  void gather(const char* own, char* all, int64_t bytes) const;

  // y = the ranks' x, added in rank order, + residual. So all get the same bits, wherever a row lies.
  void sum(const float* x, const float* residual, float* y, int64_t floats) const;

 private:
  char* slot(int rank, uint64_t round) const;

  // Returns the round, once every rank has its data in place. If one has died, the supervisor ends the rest.
  uint64_t share(const void* data, int64_t bytes) const;

  char* memory_;
  int rank_, size_;
};

}  // namespace trireme
