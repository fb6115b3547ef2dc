"""Applying a planned stage to pixels: crop, resize, pad, mirror and normalize."""
