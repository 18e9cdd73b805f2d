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


def dynamo_settings(**settings):
    from torch._dynamo import config

    return config.patch(settings)


def inductor_settings(settings):
    from torch._inductor import config

    return config.patch(settings)


def for_inductor(npu, function, static_inputs=(), **options):
    """Give the function to the hook through which inductor asks torch_npu for graphs. It takes a list of inputs."""
    from torch_npu.utils._graph_tree import npugraphify

    def model(inputs):
        arguments = list(inputs)
        inputs.clear()
        return function(*arguments)

    npu.graphify(model, outputs=1)  # This chooses the inductor backend that the first recording loads.
    defaults = {"device_index": 0, "stack_traces": [None], "is_backward": False, "is_inference": True}
    return npugraphify(model, static_inputs, **defaults | options)
