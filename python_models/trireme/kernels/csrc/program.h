// A recorded list of kernel calls, which runs on any number of rows without returning to Python.
#pragma once
#include <functional>
#include <vector>

#include "variant.h"

namespace trireme {

class Program {
 public:
  // An activation's place in the workspace, in floats for each row; negative for none.
  using Place = int64_t;

  struct Step {
    float* workspace;
    int64_t rows;
    Batch batch;

    float* at(Place place) const { return place < 0 ? nullptr : workspace + place * rows; }
  };

  explicit Program(const Variant& variant) : variant_(variant) {}

  void linear(const Linear& m, Place x, Place residual, Place y) {
    calls_.push_back([=](const Variant& v, const Step& s) { v.linear(m, s.at(x), s.at(residual), s.at(y), s.rows); });
  }

  void norm(const Norm& n, Place x, Place y) {
    calls_.push_back([=](const Variant& v, const Step& s) { v.norm(n, s.at(x), s.at(y), s.rows); });
  }

  void attention(const Cache& c, float scale, Place qkv, Place y) {
    calls_.push_back([=](const Variant& v, const Step& s) {
      v.attention(c, s.batch, s.at(qkv), scale, s.at(y));
    });
  }

  void run(const Step& step) const {
    for (const auto& call : calls_) call(variant_, step);
  }

 private:
  const Variant& variant_;
  std::vector<std::function<void(const Variant&, const Step&)>> calls_;
};

}  // namespace trireme
