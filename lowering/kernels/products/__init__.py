"""The kernels that multiply, each through a microkernel."""
