// A list of kernel calls that runs on any number of rows without returning to Python.
#pragma once
#include <vector>

#include "kernel.h"

namespace trireme {

class Program {
 public:
  // An activation: its index among the addresses that `run` is given, and its floats in each row.
  using Buffer = std::pair<size_t, int64_t>;

  // `batch` is an index among the batches that `run` is given, or -1 for none.
  void add(const Kernel& kernel, std::vector<Buffer> inputs, Buffer output, int batch) {
    entries_.push_back({kernel, std::move(inputs), output, batch});
  }

  // An absent activation's address is 0.
  void run(const std::vector<uintptr_t>& addresses, const std::vector<Batch>& batches, int64_t rows,
           const int32_t* adapters) const {
    for (const Entry& entry : entries_) {
      Call call{};
      for (size_t i = 0; i < entry.inputs.size(); ++i) {
        call.inputs[i] = reinterpret_cast<float*>(addresses[entry.inputs[i].first]);
        call.input_widths[i] = entry.inputs[i].second;
      }
      call.output = reinterpret_cast<float*>(addresses[entry.output.first]);
      call.output_width = entry.output.second;
      call.rows = rows;
      call.adapters = adapters;
      call.batch = entry.batch < 0 ? nullptr : &batches[entry.batch];
      entry.kernel.run(entry.kernel.operands, call);
    }
  }

 private:
  struct Entry {
    Kernel kernel;
    std::vector<Buffer> inputs;
    Buffer output;
    int batch;
  };

  std::vector<Entry> entries_;
};

}  // namespace trireme
