"""Tensor operations that know nothing of models or of OpenMMLab."""
