// The kernels of mixtures of experts.
#pragma once

#define EXPERTS_KERNELS
