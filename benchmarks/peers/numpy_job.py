"""The job in NumPy alone, as every peer server runs it. Unlike ours, it validates nothing."""

import numpy as np


def prepare(alpha_bar_t, images, noise, *predictions):
    alpha_bar = alpha_bar_t.reshape(-1, 1, 1, 1)
    signal, scale = (np.sqrt(share).astype(np.float32) for share in (alpha_bar, 1 - alpha_bar))
    x_t = signal * images
    x_t += scale * noise
    results = [x_t]
    for prediction in predictions:
        x0_hat = scale * prediction
        np.subtract(x_t, x0_hat, out=x0_hat)
        x0_hat /= signal
        results.append(x0_hat)
    return results
