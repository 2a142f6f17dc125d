// Heads whose state is a matrix [key_dim][value_dim], as in Mamba-2 and the delta rule.
//
// A matrix's columns do not depend on each other. So it is stored as tiles of a few columns, each [key_dim][its
// columns], and one tile goes through all of a chunk's tokens while it is in the core's first cache.
#pragma once
#include "states.h"

namespace trireme {
namespace {

constexpr int TILE = 32;                  // Columns.
constexpr int TILE_VECTORS = TILE / LANES;  // In one of a tile's rows.

// One tile of one head. Only the last can be narrower than TILE, and the others' width is known to the compiler.
template <bool WHOLE>
struct StateTile {
  int64_t rows, column, narrow_width;
  int64_t offset;  // In a block's state.

  INLINE int64_t width() const { return WHOLE ? TILE : narrow_width; }
  INLINE int64_t floats() const { return rows * width(); }
  INLINE Vec get(const float* row, int v) const { return load(row + v * LANES, width() - v * LANES); }
  INLINE void put(float* row, int v, Vec value) const { store(row + v * LANES, value, width() - v * LANES); }

  // Asks memory for a row of the next tile, which a decode step would otherwise wait for.
  INLINE void prefetch_next(const float* row) const {
    for (int line = 0; line < TILE; line += 16) __builtin_prefetch(row + floats() + line, 1, 2);
  }
};

struct StateHeads {
  int64_t heads, groups, key_dim, value_dim;
  OPERANDS(heads, groups, key_dim, value_dim)

  INLINE int64_t key_width() const { return groups * key_dim; }
  INLINE int64_t value_width() const { return heads * value_dim; }
  // Where a head's query or key begins, among those of all groups.
  INLINE int64_t key_offset(int64_t head) const { return head / (heads / groups) * key_dim; }

  template <class F>
  INLINE void for_each_tile(int64_t head, const F& f) const {
    for (int64_t column = 0; column < value_dim; column += TILE) {
      const int64_t offset = (head * value_dim + column) * key_dim, width = value_dim - column;
      width >= TILE ? f(StateTile<true>{key_dim, column, TILE, offset}) : f(StateTile<false>{key_dim, column, width, offset});
    }
  }
};

}  // namespace
}  // namespace trireme
