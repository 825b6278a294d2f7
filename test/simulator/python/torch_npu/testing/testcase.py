"""The base class of tests written in the vendor's style."""

import unittest

import numpy as np
import torch


def _as_array(value) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


def _is_array(value) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray))


def _are_sequences(*values) -> bool:
    return all(isinstance(value, (list, tuple)) for value in values)


class TestCase(unittest.TestCase):
    precision = 1e-5

    def assertEqual(self, x, y, prec=None, message=""):
        """Compares numbers, arrays and tensors, also in sequences, within the absolute tolerance `prec`."""
        if isinstance(prec, str):
            prec, message = None, prec
        if _are_sequences(x, y):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y):
                self.assertEqual(*pair, prec, message)
        elif _is_array(x) or _is_array(y) or (isinstance(x, float) and isinstance(y, float)):
            x, y = _as_array(x).astype(np.float64), _as_array(y).astype(np.float64)
            super().assertEqual(x.shape, y.shape, message)
            tolerance = self.precision if prec is None else prec
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, err_msg=message)
        else:
            super().assertEqual(x, y, message)

    def assertRtolEqual(self, x, y, prec=1e-4, prec16=1e-3):
        """Compares arrays of one shape and dtype. Each value must be close, absolutely or relatively."""
        if _are_sequences(x, y):
            super().assertEqual(len(x), len(y))
            for pair in zip(x, y):
                self.assertRtolEqual(*pair, prec, prec16)
            return
        x, y = _as_array(x), _as_array(y)
        super().assertEqual((x.shape, x.dtype), (y.shape, y.dtype))
        tolerance = prec16 if x.dtype == np.float16 else prec
        np.testing.assert_allclose(x.astype(np.float64), y.astype(np.float64), rtol=tolerance, atol=tolerance)


def run_tests() -> None:
    unittest.main()
