// Fills a kernel's struct from the operands that Python gave by name.
#pragma once
#include <cstring>
#include <type_traits>

#include "kernel.h"

// Inside a struct: lists the fields that Python gives. A field that is a struct has an OPERANDS line of its own.
#define OPERANDS(...) \
  void fill(OperandSource& source) { fill_fields(source, #__VA_ARGS__, __VA_ARGS__); }

namespace trireme {
namespace {

// Fills one field, whose name is the first in the comma-separated `names`, and moves past that name.
template <class T>
void fill_field(OperandSource& source, const char*& names, T& field) {
  const size_t length = std::strcspn(names, ",");
  if constexpr (std::is_class_v<T>)
    field.fill(source);
  else if constexpr (std::is_floating_point_v<T>)
    field = source.number(names, length);
  else
    field = (T)source.integer(names, length);
  names += length + std::strspn(names + length, ", ");
}

template <class... T>
void fill_fields(OperandSource& source, const char* names, T&... fields) {
  (fill_field(source, names, fields), ...);
}

template <class K>
constexpr Operation operation(const char* name) {
  return {name, sizeof(K), [](void* operands, OperandSource& source) { static_cast<K*>(operands)->fill(source); },
          [](const void* operands, const Call& call) { static_cast<const K*>(operands)->run(call); }};
}

// For a kernel that has others as operands.
template <class K>
const K& operands_of(const Kernel* kernel) {
  return *static_cast<const K*>(kernel->operands);
}

}  // namespace
}  // namespace trireme
