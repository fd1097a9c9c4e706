"""Kernels that are written in Python and turned into machine code by LLVM, in milliseconds and with no C++ compiler.

A kernel's function runs once. Its arithmetic on `Value`s computes nothing, and only writes down instructions.
"""
