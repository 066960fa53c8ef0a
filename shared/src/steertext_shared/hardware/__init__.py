"""Devices, kernels and processes."""
