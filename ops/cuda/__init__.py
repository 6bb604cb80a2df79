"""What the bundled CUDA kernels share: the compiler, memory under graph capture, and the elementwise engine.

The engine's parts, from the outside in: `engine` (the call), `planning` (what to allocate and launch),
`layout` (merged axes), `flat` and `tiled` (the two kernels, each a .py and a .cuh), `source` (the text).
"""
