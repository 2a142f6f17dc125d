// The Python module. It knows no operation by name: see kernel.h.
//
// Tensors arrive as bare addresses, which keeps it free of libtorch and its calls cheap.
// The Python side answers for their shapes and lifetimes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "exchange.h"
#include "pool.h"
#include "program.h"

namespace nb = nanobind;
using namespace trireme;

namespace {

using Address = uintptr_t;

template <class T = float>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// The variants that this processor can run, fastest first.
std::vector<const Variant*> variants() {
  std::vector<const Variant*> found{&portable};
#if defined(HAS_AVX2)
#define CPU_HAS __builtin_cpu_supports
  if (CPU_HAS("avx2") && CPU_HAS("fma")) found.push_back(&avx2);
  if (CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512dq") && CPU_HAS("avx512vl")) {
    found.push_back(&avx512);
#if defined(HAS_AVX512_BF16)
    if (CPU_HAS("avx512bf16")) found.push_back(&avx512_bf16);
#endif
  }
#endif
  return {found.rbegin(), found.rend()};
}

// The first processors with AVX-512 lack VNNI.
bool has_integer_dots([[maybe_unused]] const Variant& variant) {
#if defined(HAS_AVX2)
  return &variant == &avx2 || (&variant != &portable && CPU_HAS("avx512vnni"));
#else
  return false;
#endif
}

struct DictSource final : OperandSource {
  const nb::dict& values;
  std::set<std::string> taken;

  explicit DictSource(const nb::dict& values) : values(values) {}

  nb::object take(const std::string& name) {
    if (!values.contains(name.c_str())) throw nb::type_error(("missing operand " + name).c_str());
    taken.insert(name);
    return values[name.c_str()];
  }
  int64_t integer(const char* name, size_t length) override { return nb::cast<int64_t>(take({name, length})); }
  double number(const char* name, size_t length) override { return nb::cast<double>(take({name, length})); }
};

// A Kernel with the memory of its struct.
struct OwnedKernel {
  std::vector<std::max_align_t> memory;
  Kernel kernel;

  OwnedKernel(const Variant& variant, const std::string& name, const nb::dict& operands) {
    const Operation *operation = variant.operations, *end = operation + variant.operation_count;
    while (operation < end && operation->name != name) ++operation;
    if (operation == end) throw nb::value_error((name + " is not listed in variant.cpp").c_str());
    memory.resize(operation->size / sizeof(std::max_align_t) + 1);
    kernel = {memory.data(), operation->run};
    DictSource source(operands);
    operation->fill(kernel.operands, source);
    for (auto [key, value] : operands)
      if (const auto given = nb::cast<std::string>(key); !source.taken.count(given))
        throw nb::type_error((given + " is not among the OPERANDS of " + name).c_str());
  }
};

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // The variants live as long as the process.
  m.attr("CHUNK") = CHUNK;
  m.attr("BLOCK") = BLOCK;
  m.def("has_integer_dots", has_integer_dots);
  m.def("set_threads", set_threads);
  m.def("variants", variants, nb::rv_policy::reference);

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("softplus", Activation::softplus);

  nb::class_<Batch>(m, "Batch").def(
      "__init__", [](Batch* self, Address slots, Address query_starts, Address lengths, Address block_tables,
                     int64_t sequences, int64_t table_width, Address cos, Address sin, int64_t pairs,
                     Address key_ends) {
        new (self) Batch{at<int64_t>(slots), at<int32_t>(query_starts), at<int32_t>(lengths),
                         at<int32_t>(block_tables), sequences, table_width, at(cos), at(sin), pairs,
                         at<int32_t>(key_ends)};
      });

  nb::class_<Exchange>(m, "Exchange")
      .def(nb::init<Address, int, int>())
      .def_ro_static("RANK_BYTES", &Exchange::RANK_BYTES)
      .def_prop_ro("address", [](const Exchange& exchange) { return Address(&exchange); })
      .def(
          "gather",
          [](const Exchange& exchange, Address own, Address all, int64_t bytes) {
            exchange.gather(at<char>(own), at<char>(all), bytes);
          },
          nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Variant>(m, "Variant").def_ro("name", &Variant::name).def_ro("lanes", &Variant::lanes);
  nb::class_<OwnedKernel>(m, "Kernel")
      .def(nb::init<const Variant&, const std::string&, const nb::dict&>())
      .def_prop_ro("address", [](const OwnedKernel& owned) { return Address(&owned.kernel); });
  nb::class_<Program>(m, "Program")
      .def(nb::init<>())
      .def("add",
           [](Program& program, const OwnedKernel& owned, std::vector<Program::Buffer> inputs, Program::Buffer output,
              int batch) {
             if (inputs.size() > MOST_INPUTS) throw nb::value_error("too many inputs: raise MOST_INPUTS in kernel.h");
             program.add(owned.kernel, std::move(inputs), output, batch);
           })
      .def(
          "run",
          [](const Program& program, const std::vector<Address>& addresses, const std::vector<Batch>& batches,
             int64_t rows, Address adapters) { program.run(addresses, batches, rows, at<int32_t>(adapters)); },
          nb::call_guard<nb::gil_scoped_release>());
}
