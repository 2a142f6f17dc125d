// The engine shares its cores with Triton, so any thread may lose its core at any time. Unlike an
// OpenMP barrier, this pool never waits for a thread that has not begun: others take its share.
#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace trireme {
namespace {

// Long enough to bridge the gap between two engine steps, short enough for an idle server to sleep.
constexpr auto SPIN = std::chrono::milliseconds(2);

// Spins until done() or the deadline, offering the core to other processes now and then.
template <class F>
bool spin(const F& done, std::chrono::steady_clock::time_point deadline) {
  for (unsigned turn = 1; !done(); ++turn) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (turn % 128 == 0) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
  }
  return true;
}

class Pool {
 public:
  explicit Pool(int size) : shares_(size) {
    for (int id = 1; id < size; ++id) helpers_.emplace_back([this, id] { help(id); });
  }

  ~Pool() {
    stopping_ = true;
    publish(0);
    for (auto& helper : helpers_) helper.join();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  void run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    task_ = task;
    context_ = context;
    for (int id = 0; id < size(); ++id) {
      shares_[id].next.store(count * id / size(), std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / size();
    }
    publish(OPEN);
    work(0);
    state_.fetch_and(~OPEN);
    spin([&] { return (state_.load() & BUSY) == 0; }, std::chrono::steady_clock::time_point::max());
  }

 private:
  // state_ holds the job's number, whether helpers may still join it, and how many are in it.
  static constexpr uint64_t JOB = uint64_t{1} << 32, OPEN = JOB >> 1, BUSY = OPEN - 1;

  // Each thread starts on a run of neighbouring tasks, so that it reads memory in order.
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void publish(uint64_t open) {
    state_.fetch_add(JOB + open);
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
  }

  void work(int id) {
    for (int turn = 0; turn < size(); ++turn) {
      Share& share = shares_[(id + turn) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
        if (i < share.end) task_(context_, i);
      }
    }
  }

  void help(int id) {
    uint64_t seen = 0;
    const auto new_job = [&] { return state_.load() / JOB != seen; };
    while (!stopping_) {
      if (!spin(new_job, std::chrono::steady_clock::now() + SPIN)) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, new_job);
        --sleepers_;
      }
      uint64_t state = state_.load();
      while ((state & OPEN) && !state_.compare_exchange_weak(state, state + 1)) {
      }
      seen = state / JOB;
      if (state & OPEN) {
        work(id);
        state_.fetch_sub(1);
      }
    }
  }

  alignas(64) std::atomic<uint64_t> state_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed: a forked child would wait at exit for threads that it does not have.
Pool* pool = nullptr;

}  // namespace

void set_threads(int count) {
  if (count == threads()) return;
  delete pool;
  pool = count > 1 ? new Pool(count) : nullptr;
}

int threads() { return pool ? pool->size() : 1; }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (pool && count > 1) return pool->run(count, task, context);
  run_tasks_alone(count, task, context);
}

void run_tasks_alone(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

void* scratch(Scratch kind, size_t bytes) {
  struct Buffer {
    std::unique_ptr<void, void (*)(void*)> data{nullptr, std::free};
    size_t size = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Scratch::count)];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (bytes > buffer.size) {
    const size_t size = (bytes + bytes / 2 + 63) / 64 * 64;
    void* data = std::aligned_alloc(64, size);
    if (!data) throw std::bad_alloc();
    buffer.data.reset(data);
    buffer.size = size;
  }
  return buffer.data.get();
}

}  // namespace trireme
