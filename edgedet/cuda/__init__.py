"""The CUDA driver, NVRTC, the kernels and their launchers."""
