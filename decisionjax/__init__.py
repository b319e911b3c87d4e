"""Differentiable statistical decision theory on JAX."""
