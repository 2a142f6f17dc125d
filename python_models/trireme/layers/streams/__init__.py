"""Several residual streams (hyper-connections), and the layers that read and write them."""
