// The kernels of latent attention.
#pragma once

#define LATENT_KERNELS
