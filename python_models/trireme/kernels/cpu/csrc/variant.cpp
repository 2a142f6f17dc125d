// All the kernels for one instruction set, which the build names in VARIANT.
#include "attention.h"
#include "embed.h"
#include "linear.h"
#include "mamba.h"
#include "norm.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace trireme {
const Variant VARIANT{NAME(VARIANT), LANES, linear, finish, embed, norm, attention, convolve, scan};
}
