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

// Aligned memory of the calling thread, valid until it asks for the same kind again.
enum class Scratch { rows, panel, sums, low_rank, extra, tiles, tasks, partials, expert_rows, expert_hidden, count };
void* scratch(Scratch kind, size_t bytes);

}  // namespace trireme
