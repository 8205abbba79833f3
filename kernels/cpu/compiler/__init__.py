"""Traces Python functions into vector code, through LLVM."""
