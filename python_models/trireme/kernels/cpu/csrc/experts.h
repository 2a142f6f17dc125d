// The chosen experts of every token. Tokens are sorted by expert, so each expert's weights are read once.
//
// A row's product owes nothing to the rows beside it, and a token adds its experts in the order of its routing. So its
// bits do not depend on the batch.
#pragma once
#include "route.h"

namespace trireme {
namespace {

// Takes x, the routing and a residual.
struct Experts {
  const Kernel *const *gate_up, *const *down;  // For each of this rank's experts.
  bool all_linear;                             // Otherwise some gate and its up are quantized in different ways.
  int64_t first, count, size;                  // The size is an expert's inner width.
  bool scales_input;
  float limit, alpha;  // Of a clamped gate. The limit is 0 if there is none.
  bool after_silu;
  OPERANDS(gate_up, down, all_linear, first, count, size, scales_input, limit, alpha, after_silu)

  void run(const Call& call) const;
};

// Some of the outputs of one expert, for all of its tokens.
struct ExpertTask {
  int64_t expert;
  Slice slice;
};

// One call's work. A pair is a token and one of its experts, and a place is a pair's row once they are sorted.
struct SortedPairs {
  static constexpr int64_t TASKS_PER_THREAD = 8, NOT_HERE = -1;

  int64_t* starts;  // [experts + 1]: each expert's first place.
  int64_t* places;  // [tokens][top_k]
  ExpertTask* tasks;
  int64_t task_count = 0;

  SortedPairs(const Experts& e, const float* routing, int64_t rows, int64_t top_k) {
    const int64_t most_tasks = e.count + TASKS_PER_THREAD * threads(), numbers = e.count + 2 + rows * top_k;
    starts = static_cast<int64_t*>(scratch(Scratch::tasks, numbers * sizeof(int64_t) + most_tasks * sizeof(ExpertTask)));
    places = starts + e.count + 2;
    tasks = reinterpret_cast<ExpertTask*>(starts + numbers);
    std::memset(starts, 0, (e.count + 2) * sizeof(int64_t));
    // A counting sort. Meanwhile `places` has each pair's expert, and `starts` is shifted by one.
    for (int64_t pair = 0; pair < rows * top_k; ++pair) {
      const int64_t expert = static_cast<int64_t>(routing[pair / top_k * 2 * top_k + pair % top_k]) - e.first;
      places[pair] = 0 <= expert && expert < e.count ? expert : NOT_HERE;
      if (places[pair] != NOT_HERE) ++starts[expert + 2];
    }
    for (int64_t expert = 0; expert < e.count; ++expert) starts[expert + 2] += starts[expert + 1];
    for (int64_t pair = 0; pair < rows * top_k; ++pair)
      if (places[pair] != NOT_HERE) places[pair] = starts[places[pair] + 1]++;
    plan_tasks(e.count);
  }

  int64_t rows_of(int64_t expert) const { return starts[expert + 1] - starts[expert]; }

  // Below a few rows, a product takes as long as reading its weights does.
  int64_t cost(int64_t expert) const { return rows_of(expert) ? most(rows_of(expert), ROWS) : 0; }

  // An expert that has much of the work is cut into several tasks.
  void plan_tasks(int64_t experts) {
    const int64_t wanted = threads() > 1 ? TASKS_PER_THREAD * threads() : 1;
    int64_t total = 0;
    for (int64_t expert = 0; expert < experts; ++expert) total += cost(expert);
    for (int64_t expert = 0; expert < experts && total; ++expert) {
      const int64_t count = ceil_div(wanted * cost(expert), total);
      for (int64_t index = 0; index < count; ++index) tasks[task_count++] = {expert, {index, count}};
    }
  }

  void multiply(const Kernel* const* matrices, const float* x, float* y) const {
    parallel_for(task_count, [&](int64_t number) {
      const ExpertTask& task = tasks[number];
      const Linear& m = operands_of<Linear>(matrices[task.expert]);
      const int64_t start = starts[task.expert];
      linear(m, x + start * m.inputs, nullptr, y + start * m.outputs, m.outputs, rows_of(task.expert), task.slice);
    });
  }

  // For kernels of any kind. Each has all threads in its turn.
  void run_in_turn(const Kernel* const* kernels, int64_t experts, float* x, int64_t inputs, float* y, int64_t outputs) const {
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t start = starts[expert];
      const Call call{{x + start * inputs}, {inputs}, y + start * outputs, outputs, rows_of(expert), nullptr, nullptr};
      if (call.rows) kernels[expert]->run(kernels[expert]->operands, call);
    }
  }
};

// Takes the gate and up side by side.
struct ClampedProduct {
  int64_t size;
  float limit, alpha;
  bool after_silu;
  OPERANDS(size, limit, alpha, after_silu)

  void one_row(const float* gate_up, float* y) const {
    for (int64_t i = 0; i < size; i += LANES) {
      Vec gate = load(gate_up + i, size - i), up = load(gate_up + size + i, size - i);
      if (after_silu) gate = activate(Activation::silu, gate);
      gate = gate > limit ? splat(limit) : gate;
      up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
      store(y + i, after_silu ? up * gate : (up + 1.f) * gate * activate(Activation::sigmoid, alpha * gate), size - i);
    }
  }

  void run(const Call& call) const {
    for_each_row(call.rows, [&](int64_t row) { one_row(call.inputs[0] + 2 * row * size, call.output + row * size); });
  }
};

void Experts::run(const Call& call) const {
  const float *x = call.inputs[0], *routing = call.inputs[1], *residual = call.inputs[2];
  const int64_t width = call.output_width, top_k = call.input_widths[1] / 2;
  const SortedPairs pairs(*this, routing, call.rows, top_k);
  const int64_t places = pairs.starts[count];
  const auto weight = [&](int64_t row, int64_t slot) { return routing[(2 * row + 1) * top_k + slot]; };
  // It holds the experts' inputs, and then their outputs.
  float* const sorted = static_cast<float*>(scratch(Scratch::expert_rows, places * width * sizeof(float)));
  float* const hidden = static_cast<float*>(scratch(Scratch::expert_hidden, places * size * (limit ? 3 : 1) * sizeof(float)));

  for_each_row(call.rows, [&](int64_t row) {
    for (int64_t slot = 0; slot < top_k; ++slot) {
      const int64_t place = pairs.places[row * top_k + slot];
      const float factor = scales_input ? weight(row, slot) : 1;
      for (int64_t i = 0; place != pairs.NOT_HERE && i < width; i += LANES)
        store(sorted + place * width + i, load(x + row * width + i, width - i) * factor, width - i);
    }
  });
  float* const products = limit ? hidden + places * size : hidden;
  if (all_linear)
    pairs.multiply(gate_up, sorted, products);
  else
    pairs.run_in_turn(gate_up, count, sorted, width, products, limit ? 2 * size : size);
  const ClampedProduct clamped{size, limit, alpha, after_silu};
  if (limit)
    for_each_row(places, [&](int64_t place) { clamped.one_row(products + 2 * place * size, hidden + place * size); });
  pairs.multiply(down, hidden, sorted);
  for_each_row(call.rows, [&](int64_t row) {
    for (int64_t i = 0; i < width; i += LANES) {
      const int64_t left = width - i;
      Vec sum{};
      for (int64_t slot = 0; slot < top_k; ++slot)
        if (const int64_t place = pairs.places[row * top_k + slot]; place != pairs.NOT_HERE)
          sum = fma(load(sorted + place * width + i, left), splat(scales_input ? 1 : weight(row, slot)), sum);
      store(call.output + row * width + i, residual ? sum + load(residual + row * width + i, left) : sum, left);
    }
  });
}

}  // namespace
}  // namespace trireme
