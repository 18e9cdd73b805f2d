"""These run with the pytest of `make vllm-setup`."""

import functools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from . import tiny_models

HERE = Path(__file__).parent
KNOWN_RACES = HERE.parents[1] / "examples/vllm-ascend/known-races.toml"
# Without these, vLLM looks for a route out of the machine, and listens on what it finds.
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
# Four run at once, and they end at different steps. So the fifth joins a batch that is decoding, and graphs of each
# size are replayed, one of them with padding.
PROMPT_AND_ANSWER_LENGTHS = [(5, 4), (12, 9), (3, 6), (126, 5), (7, 3)]
SMALL = {"max_num_seqs": 4, "max_model_len": 256, "max_num_batched_tokens": 256, "skip_tokenizer_init": True}
NEAR_TIE = 0.02
"""Half-precision rounding can swap two logits that are closer than this."""


@dataclass
class Model:
    folder: Path
    requests: list
    tokens: list


@dataclass
class Run:
    status: int
    output: str
    rounds: list | None
    findings: list

    @property
    def new_findings(self):
        return [each for each in self.findings if not each["suppressed"]]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def make(name):
        folder, draw = tmp_path_factory.mktemp(name), random.Random(0)
        tiny_models.save(name, folder)
        requests = [
            (draw.choices(range(tiny_models.VOCABULARY), k=size), count) for size, count in PROMPT_AND_ANSWER_LENGTHS
        ]
        tokens, leads = tiny_models.greedy(folder, requests)
        assert min(map(min, leads)) > NEAR_TIE, "this model has a near-tie, so it needs another seed"
        return Model(folder, requests, tokens)

    return make


@pytest.fixture
def checked(project):
    """Keep the project on loopback, and return the command that checks a program and writes its findings to a file."""
    project.environment |= ON_LOOPBACK | {"VLLM_CACHE_ROOT": str(project.folder / "cache"), "OMP_NUM_THREADS": "1"}
    return "npu-cts", "emulate", "--check", "--suppress", KNOWN_RACES, "--findings", "findings.json"


@pytest.fixture
def generate(project, checked):
    def run(model, mode, env=None, **engine):
        engine |= {"enforce_eager": True} if mode == "eager" else {"compilation_config": {"cudagraph_mode": mode}}
        job = {"requests": model.requests, "engine": SMALL | {"model": str(model.folder)} | engine}
        project.write("job.json", json.dumps(job))
        program = project.bin / "python", HERE / "generate.py", "job.json", "tokens.json"
        finished = project.run(*checked, "--", *program, env=env)
        tokens, findings = project.folder / "tokens.json", json.loads((project.folder / "findings.json").read_text())
        rounds = json.loads(tokens.read_text()) if tokens.exists() else None
        return Run(finished.status, finished.output, rounds, findings["findings"])

    return run
