// Integer tiles for weights whose groups are several runs long, such as --quantize int8 and most of GPTQ's.
//
// Scaling a run's sums costs three multiplications in integer.h, beside the eight that make them. Here it costs one,
// by the run's own scale. The weights' scales and zeros are applied once for each group.
#pragma once
#include "integer.h"

#if defined(__AVX512F__)
namespace trireme {
namespace {

template <int BITS>
struct GroupedInteger : Integer<Kind::plain, BITS> {
  using Base = Integer<Kind::plain, BITS>;
  using Inputs = typename Base::Inputs;
  using Base::Base, Base::q;
  static constexpr int TILE = 6;  // Each sum takes two registers: one for its run, and one for its group.

  bool ends_group(int64_t run) const { return run + 1 == q.runs || q.run_groups[run + 1] != q.run_groups[run]; }

  // A run's total is that of its group so far.
  void pack(const float* x, int64_t rows, void* to) const {
    Base::pack(x, rows, to);
    Inputs* runs = static_cast<Inputs*>(to);
    for (int64_t run = 0; run < q.runs; ++run)
      for (int64_t r = 0; r < rows && !ends_group(run); ++r) runs[(run + 1) * rows + r].totals[0] += runs[run * rows + r].totals[0];
  }

  // Adds the group that begins at this run to the results, and returns the run after it.
  template <int R, bool NEAR>
  INLINE int64_t add_group(const Inputs* x, int64_t panel, int64_t run, const Prefetch& first, Vec* results) const {
    const uint32_t* w = this->words(panel, run);
    Prefetch ahead = first.moved(run * BITS * first.step);
    Vec group[R][2] = {};
    for (x += run * R;; ++run, x += R, w += BITS * PANEL, ahead.from += BITS * ahead.step) {
      Ints sums[R][2] = {};
      this->template multiply_span<R, NEAR>(x, w, 0, ahead, sums);
      asm("" : "+r"(x));  // Or the rows' scales are loaded early, and spilled.
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < 2; ++v) group[r][v] = fma(Base::D::total(sums[r][v]), splat(x[r].scale), group[r][v]);
      if (ends_group(run)) break;
    }
    const Scaling s = this->plain_scaling(panel, run);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Vec centered = fma(-s.zeros[v], splat(x[r].totals[0]), group[r][v]);
        results[2 * r + v] = fma(centered, s.scales[v], results[2 * r + v]);
      }
    }
    return run + 1;
  }

  template <int R, bool NEAR>
  NOINLINE void multiply_panels(const Inputs* x, int64_t panel, int64_t panels, int64_t apart, const Prefetch& ahead,
                                Vec* out) const {
    clear_sums<2 * R>(out, panels);
    for (int64_t run = 0, next = 0; run < q.runs; run = next) {
      _Pragma("GCC unroll 1") for (int p = 0; p < panels; ++p) {
        asm volatile("" ::: "memory");  // Or the results are kept in registers, and the groups' sums are spilled.
        next = add_group<R, NEAR>(x, panel + p * apart, run, ahead.moved(p * apart * this->panel_bytes), out + 2 * R * p);
      }
    }
  }

  template <int R, int P>
  void multiply(const void* x, int64_t panel, int64_t apart, const Prefetch& ahead, Vec* out) const {
    multiply_panels<R, STREAMS_INTO_L1>(static_cast<const Inputs*>(x), panel, P, apart, ahead, out);
  }

  auto hold(int64_t panel) const {
    return [this, panel](auto r, const void* x, const Prefetch& ahead, Vec* out) {
      multiply_panels<r.value, false>(static_cast<const Inputs*>(x), panel, 1, 0, ahead, out);
    };
  }
};

}  // namespace
}  // namespace trireme
#endif
