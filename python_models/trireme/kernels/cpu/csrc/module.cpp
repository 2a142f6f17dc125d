// The Python module. Tensors arrive as bare addresses, which keeps it free of libtorch and its
// calls cheap; cpu.py and program.py, the only callers, answer for their shapes and lifetimes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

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
      .value("relu", Activation::relu);

  nb::class_<Quantization>(m, "Quantization").def(
      "__init__", [](Quantization* self, int64_t bits, int64_t runs, int64_t groups, Address scales, Address zeros,
                     Address run_groups, Address columns, Address book, Address factors, bool integer) {
        new (self) Quantization{bits, runs, groups, at(scales), at(zeros), at<int32_t>(run_groups),
                                at<int32_t>(columns), at(book), at(factors), integer};
      });
  nb::class_<Linear>(m, "Linear").def_ro("inputs", &Linear::inputs).def(
      "__init__", [](Linear* self, Address weight, Address bias, Dtype dtype, int64_t inputs, int64_t outputs,
                     Activation activation, bool gated, const Quantization& quantization) {
        new (self) Linear{at(weight), at(bias), dtype, inputs, outputs, activation, gated, quantization};
      });
  nb::class_<Change>(m, "Change").def(
      "__init__", [](Change* self, std::optional<Linear> down, std::optional<Linear> up, Address gain, Address bias,
                     int64_t outputs, Activation activation, bool gated) {
        new (self) Change{down, up, {at(gain), at(bias), outputs, activation, gated}};
      }, nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  nb::class_<Composite>(m, "Composite").def(nb::init<std::vector<Linear>, std::vector<Change>>());
  nb::class_<Norm>(m, "Norm").def(
      "__init__", [](Norm* self, Address weight, Address bias, int64_t size, float eps, bool centered) {
        new (self) Norm{at(weight), at(bias), size, eps, centered};
      });
  nb::class_<Attention>(m, "Attention").def(
      "__init__", [](Attention* self, Address data, int64_t block_stride, Dtype dtype, int64_t heads, int64_t kv_heads,
                     int64_t head_dim, bool caches, bool causal, float scale, float softcap, int64_t window, Address bias,
                     int64_t bias_width, int64_t bias_origin, Address query_norm, Address key_norm, float norm_eps) {
        new (self) Attention{at(data), block_stride, dtype, heads, kv_heads, head_dim, caches, causal, scale, softcap,
                             window, at(bias), bias_width, bias_origin, at(query_norm), at(key_norm), norm_eps};
      });
  nb::class_<Mixer>(m, "Mixer").def(
      "__init__", [](Mixer* self, Address data, int64_t block_stride, int64_t channels, int64_t taps, int64_t states,
                     Address weights) { new (self) Mixer{at(data), block_stride, channels, taps, states, at(weights)}; });
  nb::class_<Batch>(m, "Batch").def(
      "__init__", [](Batch* self, Address slots, Address query_starts, Address lengths, Address block_tables,
                     int64_t sequences, int64_t table_width, Address cos, Address sin, int64_t pairs) {
        new (self) Batch{at<int64_t>(slots), at<int32_t>(query_starts), at<int32_t>(lengths),
                         at<int32_t>(block_tables), sequences, table_width, at(cos), at(sin), pairs};
      });

  nb::class_<Exchange>(m, "Exchange")
      .def(nb::init<Address, int, int>())
      .def_ro_static("RANK_BYTES", &Exchange::RANK_BYTES)
      .def(
          "gather", [](const Exchange& e, Address own, Address all, int64_t bytes) { e.gather(at<char>(own), at<char>(all), bytes); },
          nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Variant>(m, "Variant")
      .def_ro("name", &Variant::name)
      .def_ro("lanes", &Variant::lanes)
      .def("embed", [](const Variant& v, const Linear& table, Address ids, Address y, int64_t rows) {
        v.embed(table, at<int64_t>(ids), at(y), rows);
      });
  using Index = Program::Index;
  nb::class_<Program>(m, "Program")
      .def(nb::init<const Variant&>())
      .def("linear", nb::overload_cast<const Linear&, Index, Index, Index>(&Program::linear))
      .def("linear", nb::overload_cast<const Composite&, Index, Index, Index>(&Program::linear))
      .def("norm", &Program::norm)
      .def("by_adapter", &Program::by_adapter)
      .def("sum", &Program::sum)
      .def("attention", &Program::attention)
      .def("convolve", &Program::convolve)
      .def("scan", &Program::scan)
      .def(
          "run",
          [](const Program& program, std::vector<Address> addresses, std::vector<Batch> batches, int64_t rows,
             Address adapters) { program.run({std::move(addresses), std::move(batches), {rows, at<int32_t>(adapters)}}); },
          nb::call_guard<nb::gil_scoped_release>());
}
