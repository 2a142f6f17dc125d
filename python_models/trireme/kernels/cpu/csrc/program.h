// A list of kernel calls that runs on any number of rows without returning to Python.
#pragma once
#include <functional>
#include <vector>

#include "adapted.h"
#include "exchange.h"

namespace trireme {

class Program {
 public:
  // Activations and batches are named by their index in a Step. An absent one's address is null.
  using Index = size_t;

  struct Step {
    std::vector<uintptr_t> addresses;
    std::vector<Batch> batches;
    Rows rows;

    float* operator[](Index i) const { return reinterpret_cast<float*>(addresses[i]); }
  };

  explicit Program(const Variant& variant) : v_(variant) {}

  void linear(const Linear& m, Index x, Index residual, Index y) {
    calls_.push_back([=](const Step& s) { v_.linear(m, s[x], s[residual], s[y], s.rows.count); });
  }

  void linear(const Composite& m, Index x, Index residual, Index y) {
    calls_.push_back([=](const Step& s) { composite_linear(v_, m, s[x], s[residual], s[y], s.rows); });
  }

  // Each of the programs takes x, residual and y as its activations 0, 1 and 2.
  void by_adapter(const std::vector<Program>& programs, int64_t inputs, int64_t outputs, Index x, Index residual,
                  Index y) {
    calls_.push_back([=](const Step& s) {
      s.rows.each_stretch([&](int32_t adapter, int64_t first, int64_t count) {
        const auto row = [&](Index i, int64_t width) { return s[i] ? s.addresses[i] + first * width * 4 : 0; };
        programs[adapter].run({{row(x, inputs), row(residual, outputs), row(y, outputs)}, {}, {count, nullptr}});
      });
    });
  }

  void norm(const Norm& n, Index x, Index residual, Index y) {
    calls_.push_back([=](const Step& s) { v_.norm(n, s[x], s[residual], s[y], s.rows.count); });
  }

  void sum(const Exchange& e, int64_t width, Index x, Index residual, Index y) {
    calls_.push_back([=](const Step& s) { e.sum(s[x], s[residual], s[y], s.rows.count * width); });
  }

  void attention(const Attention& a, Index batch, Index qkv, Index y) {
    calls_.push_back([=](const Step& s) { v_.attention(a, s.batches[batch], s[qkv], s[y]); });
  }

  void convolve(const Mixer& m, Index batch, Index x, Index y) {
    calls_.push_back([=](const Step& s) { v_.convolve(m, s.batches[batch], s[x], s[y]); });
  }

  void scan(const Mixer& m, Index batch, int64_t width, Index x, Index step, Index selection, Index gate, Index y) {
    calls_.push_back([=](const Step& s) { v_.scan(m, s.batches[batch], s[x], s[step], s[selection], width, s[gate], s[y]); });
  }

  void run(const Step& step) const {
    for (const auto& call : calls_) call(step);
  }

 private:
  const Variant& v_;
  std::vector<std::function<void(const Step&)>> calls_;
};

}  // namespace trireme
