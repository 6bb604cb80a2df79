"""What the bundled CUDA kernels share: the compiler, and the engine for elementwise kernels."""
