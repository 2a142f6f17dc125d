// The threads and scratch memory that all kernels share. One caller at a time.
#pragma once
#include <cstddef>
#include <cstdint>

namespace trireme {

void set_threads(int count);
int threads();

// Calls task(context, i) for every i below count, on any thread, and returns when all have ended.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

// The same on the calling thread, which may itself be in a task.
void run_tasks_alone(int64_t count, void (*task)(const void*, int64_t), const void* context);

template <class F>
void parallel_for(int64_t count, const F& f) {
  run_tasks(count, [](const void* context, int64_t i) { (*static_cast<const F*>(context))(i); }, &f);
}

// For work that is too little for each row to be a task.
template <class F>
void for_each_row(int64_t rows, const F& f) {
  constexpr int64_t ROWS_PER_TASK = 8;
  parallel_for((rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK, [&](int64_t task) {
    for (int64_t row = task * ROWS_PER_TASK; row < rows && row < (task + 1) * ROWS_PER_TASK; ++row) f(row);
  });
}

// Aligned memory of the calling thread, valid until it asks for the same kind again.
enum class Scratch { rows, panel, sums, low_rank, extra, tiles, tasks, partials, expert_rows, expert_hidden, count };
void* scratch(Scratch kind, size_t bytes);

}  // namespace trireme
