"""An ordinary vLLM program: python generate.py JOB.json RESULT.json. It knows nothing of the emulator."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def generate(llm, requests):
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    settings = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in requests]
    return [list(each.outputs[0].token_ids) for each in llm.generate(prompts, settings, use_tqdm=False)]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(**job["engine"])
    rounds = [generate(llm, job["requests"])]
    if job["engine"].get("enable_sleep_mode"):
        llm.sleep()
        llm.wake_up()
        rounds.append(generate(llm, job["requests"]))
    Path(sys.argv[2]).write_text(json.dumps(rounds))
