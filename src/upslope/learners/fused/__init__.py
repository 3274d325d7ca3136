"""The fused learner: the autograd learner's arithmetic for MLPs, in Numba kernels."""
