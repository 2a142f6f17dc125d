// All the kernels for one instruction set, which the build names in VARIANT.
#include "attention.h"
#include "linear.h"
#include "mamba.h"
#include "norm.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace trireme {
const Variant VARIANT{NAME(VARIANT), LANES, linear, norm, attention, convolve, scan};
}
