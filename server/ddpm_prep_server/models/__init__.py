"""Hosted source denoisers. Only `denoiser`, `device` and `loading` import torch."""
