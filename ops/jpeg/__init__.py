"""Baseline JPEG decoding on the GPU, equal to Pillow byte for byte."""
