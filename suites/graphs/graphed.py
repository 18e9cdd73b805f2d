"""Plain functions through the graph tree, with no compiler."""

from npu_cts.fixtures import torch


class Graphed:
    """Its Python runs only in a warm-up, a recording or an eager call."""

    def __init__(self, npu, function, outputs=None, **options):
        """`function` returns one tensor, or a list of as many as `outputs` says."""
        self.python_runs = 0
        self._single = outputs is None

        def model(inputs):
            self.python_runs += 1
            arguments = list(inputs)
            inputs.clear()
            return [function(*arguments)] if self._single else function(*arguments)

        self._call = npu.graphify(model, outputs=outputs or 1, **options)

    def __call__(self, *arguments):
        outputs = self._call(list(arguments))
        return outputs[0] if self._single else list(outputs)


def data(step):
    """Integers, on which every device computes exactly."""
    return torch.arange(8, dtype=torch.int32) + 10 * step
