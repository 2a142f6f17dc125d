// Chooses each token's experts. experts.py describes the rule and the routing.
#pragma once
#include "linear.h"

namespace trireme {
namespace {

// Takes x.
struct Route {
  const Kernel* projection;                  // A Linear in float32, which gives the logits.
  const float *choice_bias, *expert_scales;  // Or null.
  int64_t top_k;
  bool softmax, renormalize;
  float scale;
  int64_t groups, top_groups, best_of_group;
  bool by_logits, has_margin;
  float margin;
  OPERANDS(projection, choice_bias, expert_scales, top_k, softmax, renormalize, scale, groups, top_groups,
           best_of_group, by_logits, has_margin, margin)

  void run(const Call& call) const;
};

constexpr float TAKEN = -INF, LEAST_MERIT = -__FLT_MAX__;

// Returns the place of the first of the largest merits, and strikes it out.
int64_t take_best(float* merits, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; ++i) best = merits[i] > merits[best] ? i : best;
  merits[best] = TAKEN;
  return best;
}

void score_experts(const Route& r, const float* logits, int64_t experts, float* scores) {
  float largest = -INF;
  for (int64_t e = 0; e < experts; ++e) largest = logits[e] > largest ? logits[e] : largest;
  Vec sum{};
  for (int64_t e = 0; e < experts; e += LANES) {
    const int32_t left = experts - e;
    const Vec x = load(logits + e, left), score = r.softmax ? exp(x - largest) : activate(Activation::sigmoid, x);
    sum += lane_numbers() < left ? score : Vec{};
    store(scores + e, score, left);
  }
  const float total = sum_lanes(sum);
  for (int64_t e = 0; r.softmax && e < experts; ++e) scores[e] /= total;
}

// Leaves the least merit to the experts outside the best groups.
void close_groups(const Route& r, float* merits, int64_t experts, float* worth) {
  const int64_t size = experts / r.groups;
  for (int64_t group = 0; group < r.groups; ++group) {
    float best = LEAST_MERIT, second = LEAST_MERIT;
    for (int64_t e = group * size; e < (group + 1) * size; ++e) {
      second = merits[e] > best ? best : merits[e] > second ? merits[e] : second;
      best = merits[e] > best ? merits[e] : best;
    }
    worth[group] = r.best_of_group == 2 ? best + second : best;
  }
  for (int64_t i = 0; i < r.top_groups; ++i) take_best(worth, r.groups);
  for (int64_t e = 0; e < experts; ++e) merits[e] = worth[e / size] == TAKEN ? merits[e] : LEAST_MERIT;
}

// The weight of an expert that was just taken, where the rule has a margin.
float share_among_rivals(const Route& r, const float* logits, const float* merits, int64_t experts, int64_t taken) {
  const Vec best = splat(logits[taken]);
  Vec sum{};
  for (int64_t e = 0; e < experts; e += LANES) {
    const int32_t left = experts - e;
    const Vec x = load(logits + e, left), size = maximum(maximum(x, -x), best);
    const auto is_rival = (lane_numbers() < left) & (load(merits + e, left) != TAKEN) & (best - x <= r.margin * size);
    sum += is_rival ? exp(x - best) : Vec{};
  }
  return 1 / (1 + sum_lanes(sum));
}

void route_row(const Route& r, const float* logits, int64_t experts, float* routing) {
  float* const scores = static_cast<float*>(scratch(Scratch::extra, 3 * experts * sizeof(float)));
  float *const merits = scores + experts, *const weights = routing + r.top_k;
  score_experts(r, logits, experts, scores);
  for (int64_t e = 0; e < experts; ++e) {
    const float merit = (r.by_logits ? logits[e] : scores[e]) + (r.choice_bias ? r.choice_bias[e] : 0);
    merits[e] = merit > LEAST_MERIT ? merit : LEAST_MERIT;  // Even a row of NaNs then chooses different experts.
  }
  if (r.groups > 1) close_groups(r, merits, experts, merits + experts);
  float total = 1e-20f;
  for (int64_t slot = 0; slot < r.top_k; ++slot) {
    const int64_t expert = take_best(merits, experts);
    routing[slot] = expert;
    total += weights[slot] = r.has_margin ? share_among_rivals(r, logits, merits, experts, expert) : scores[expert];
  }
  for (int64_t slot = 0; slot < r.top_k; ++slot) {
    if (r.renormalize) weights[slot] /= total;
    weights[slot] *= r.scale * (r.expert_scales ? r.expert_scales[static_cast<int64_t>(routing[slot])] : 1);
  }
}

void Route::run(const Call& call) const {
  constexpr int64_t ROWS_PER_TASK = 8;
  const Linear& m = operands_of<Linear>(projection);
  float* const logits = static_cast<float*>(scratch(Scratch::expert_hidden, call.rows * m.outputs * sizeof(float)));
  linear(m, call.inputs[0], nullptr, logits, m.outputs, call.rows);
  parallel_for(ceil_div(call.rows, ROWS_PER_TASK), [&](int64_t task) {
    for (int64_t r = task * ROWS_PER_TASK; r < least(call.rows, (task + 1) * ROWS_PER_TASK); ++r)
      route_row(*this, logits + r * m.outputs, m.outputs, call.output + r * call.output_width);
  });
}

}  // namespace
}  // namespace trireme
