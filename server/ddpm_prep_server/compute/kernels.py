"""The client's formulas, each compiled into one pass that also checks its result is finite."""

from typing import Any

import numba
import numpy as np

from ddpm_prep._core import dtypes, formulas
from ddpm_prep._core.dtypes import DType
from ddpm_prep._core.formulas import Formula, HostArray
from ddpm_prep_server.compute import halves, native

_FLOATS = (numba.float32, numba.float64)
_NOISING = (formulas.add_noise, *formulas.TARGET.values())  # Their first operand may be pixels.
_from_pixels = native.inlined(formulas.from_pixels)


@native.inlined
def _as_float(value: Any, out: Any) -> Any:
    if isinstance(value, np.uint8):
        return _from_pixels(value, out.dtype.type(formulas.PIXEL_SCALE), out.dtype.type(1))
    return value


def _fuse(formula: Formula) -> native.Kernel:
    native.inlined(formula)

    def kernel(start: int, stop: int, a: Any, b: Any, signal: Any, noise: Any, out: Any) -> int:
        """The first sample whose result is not finite, or -1."""
        size = len(out) // len(signal)
        for sample in range(start // size, (stop - 1) // size + 1):
            row = slice(max(start, sample * size), min(stop, (sample + 1) * size))
            a_row, b_row, out_row = a[row], b[row], out[row]
            signal_scale, noise_scale = signal[sample], noise[sample]
            finite = True
            for i in range(len(out_row)):
                value = formula(_as_float(a_row[i], out), b_row[i], signal_scale, noise_scale)
                out_row[i] = value
                finite &= value - value == 0
            if not finite:
                return sample
        return -1

    signatures = [
        (numba.intp, numba.intp, native.reads(first), *[native.reads(f)] * 3, native.writes(f))
        for f in _FLOATS
        for first in ((f, numba.uint8) if formula in _NOISING else (f,))
    ]
    return native.compiled(native.named_after(kernel, formula, _from_pixels), *signatures)


def _pixels(start: int, stop: int, pixels: Any, out: Any) -> None:
    pixels, out = pixels[start:stop], out[start:stop]
    for i in range(len(out)):
        out[i] = _as_float(pixels[i], out)


_PIXELS = native.compiled(
    native.named_after(_pixels, formulas.from_pixels),
    *[(numba.intp, numba.intp, native.reads(numba.uint8), f[::1]) for f in _FLOATS],
)
FUSED = {formula: _fuse(formula) for formula in (*_NOISING, *formulas.RECONSTRUCT.values())}


def apply(formula: Formula, *arrays: HostArray) -> int | None:
    """`arrays` are the operands, then the output. Returns the first sample that is not finite."""
    for sample in native.run(FUSED[formula], arrays[-1].size, *map(np.ndarray.ravel, arrays)):
        if sample >= 0:
            return int(sample)
    return None


def widen_images(images: HostArray, working: DType) -> HostArray:
    """`dtypes.widen_images` in one pass."""
    if images.dtype != dtypes.UINT8:
        return halves.widen(images, working)
    out = np.empty(images.shape, working)
    native.run(_PIXELS, out.size, images.ravel(), out.ravel())
    return out
