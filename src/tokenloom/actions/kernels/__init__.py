"""The codec's inner loops, compiled by numba. They check no array bounds, so their callers validate all input.

numba caches a kernel on disk until the kernel's own file changes. It does not notice a change to a function or
constant that the kernel takes from another file: after such an edit, delete this folder's `__pycache__`.
"""
