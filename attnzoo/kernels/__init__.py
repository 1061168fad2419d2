"""CPU kernels, compiled by numba on first use. Only `attnzoo.primitives` calls them."""
