"""The model.py of Triton's Python backend. `triton.py` copies it into the model repository."""

import os
import sys

sys.path.insert(0, os.environ["TRITON_SITE_PACKAGES"])  # With NumPy 2, outputs come back empty.
sys.path.insert(0, os.path.dirname(__file__))

import numpy_job
import triton_python_backend_utils as triton

INPUTS = ["alpha_bar_t", "images", "noise", "source", "adapted"]
OUTPUTS = ["x_t", "source_x0_hat", "adapted_x0_hat"]


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            tensors = (triton.get_input_tensor_by_name(request, name) for name in INPUTS)
            results = numpy_job.prepare(*(t.as_numpy() for t in tensors if t is not None))
            responses.append(triton.InferenceResponse(list(map(triton.Tensor, OUTPUTS, results))))
        return responses
