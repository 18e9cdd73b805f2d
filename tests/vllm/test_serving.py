"""A real model behind `vllm serve`. It is downloaded from Hugging Face's hub."""

import http.client
import itertools
import json
import signal
import socket
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from . import tiny_models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors".split()
"""vLLM would ask the hub for a list of the files, which a mirror may not give."""
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
TOKENS = 16
NEAR_TIE = 0.25
"""The model is served in bfloat16, whose steps are 0.125 for logits from 16 to 32."""


@pytest.mark.long
def test_one_request_gets_the_cpus_tokens(project, checked):
    (folder,) = {Path(hf_hub_download(MODEL, name)).parent for name in FILES}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--host", "127.0.0.1", "--port", str(port), "--max-model-len", "256", "--max-num-seqs", "2"
    request = {
        "messages": MESSAGES,
        "temperature": 0,
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    with project.start(*checked, "--", project.bin / "vllm", "serve", folder, *options) as server:
        try:
            for line in server.stdout:
                print(line, end="")
                if "Application startup complete" in line:
                    break
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
            connection.request(
                "POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"}
            )
            answer = json.load(connection.getresponse())
        finally:
            server.send_signal(signal.SIGINT)
            print(server.communicate()[0])

    (expected,), (leads,) = tiny_models.greedy(folder, [(answer["prompt_token_ids"], TOKENS)])
    certain = len(list(itertools.takewhile(lambda lead: lead > NEAR_TIE, leads)))
    print(f"{certain} tokens are before the first near-tie, in", answer["choices"][0], "and the CPU has", expected)
    assert certain >= 5
    assert answer["choices"][0]["token_ids"][:certain] == expected[:certain]
    findings = json.loads((project.folder / "findings.json").read_text())["findings"]
    assert [each for each in findings if not each["suppressed"]] == []
