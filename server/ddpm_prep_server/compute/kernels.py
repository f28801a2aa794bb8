"""The client's formulas, each compiled into one pass that also checks its result is finite."""

from typing import Any

import numba
import numpy as np

from ddpm_prep import dtypes, formulas
from ddpm_prep.dtypes import DType
from ddpm_prep.formulas import Formula, HostArray
from ddpm_prep_server.compute import halves, native

_FLOATS = (numba.float32, numba.float64)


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
                value = formula(a_row[i], b_row[i], signal_scale, noise_scale)
                out_row[i] = value
                finite &= value - value == 0
            if not finite:
                return sample
        return -1

    signatures = [(numba.intp, numba.intp, *[native.reads(f)] * 4, f[::1]) for f in _FLOATS]
    return native.compiled(native.named_after(kernel, formula), *signatures)


_from_pixels = native.inlined(formulas.from_pixels)


def _pixels(start: int, stop: int, pixels: Any, pixel_scale: Any, one: Any, out: Any) -> None:
    pixels, out = pixels[start:stop], out[start:stop]
    for i in range(len(out)):
        out[i] = _from_pixels(pixels[i], pixel_scale, one)


_PIXELS = native.compiled(
    native.named_after(_pixels, formulas.from_pixels),
    *[(numba.intp, numba.intp, native.reads(numba.uint8), f, f, f[::1]) for f in _FLOATS],
)
FUSED = {
    formula: _fuse(formula)
    for formula in (formulas.add_noise, formulas.velocity, *formulas.RECONSTRUCT.values())
}


def apply(
    formula: Formula, a: HostArray, b: HostArray, signal: HostArray, noise: HostArray
) -> tuple[HostArray, int | None]:
    """The result and None, or an unfinished result and the first sample that is not finite."""
    out = np.empty(a.shape, a.dtype)
    flat = (array.ravel() for array in (a, b, signal, noise, out))
    faults = native.run(FUSED[formula], out.size, *flat)
    return out, next((sample for sample in faults if sample >= 0), None)


def widen_images(images: HostArray, working: DType) -> HostArray:
    """`dtypes.widen_images` in one pass."""
    if images.dtype != dtypes.UINT8:
        return halves.widen(images, working)
    out = np.empty(images.shape, working)
    constants = working.type(formulas.PIXEL_SCALE), working.type(1)
    native.run(_PIXELS, out.size, images.ravel(), *constants, out.ravel())
    return out
