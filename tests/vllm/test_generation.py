"""vLLM-Ascend, as published, gives the CPU's tokens under the checker."""

import pytest

long = pytest.mark.long
REPLAYED = "Replaying aclgraph"


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("llama", "eager", marks=long),
        pytest.param("llama", "PIECEWISE", marks=long),
        pytest.param("llama", "FULL_DECODE_ONLY"),
        pytest.param("qwen3-moe", "eager", marks=long),
        pytest.param("qwen3-moe", "PIECEWISE", marks=long),
        pytest.param("qwen3-moe", "FULL_DECODE_ONLY", marks=long),
    ],
)
def test_requests_that_join_and_leave_the_batch(tiny, generate, name, mode):
    run = generate(model := tiny(name), mode)
    assert (run.status, run.new_findings, run.rounds) == (0, [], [model.tokens])
    assert (REPLAYED in run.output) == (mode != "eager")


@long
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_tensor_parallel_with_full_graphs(tiny, generate, name):
    run = generate(model := tiny(name), "FULL_DECODE_ONLY", tensor_parallel_size=2)
    assert (run.status, run.new_findings, run.rounds) == (0, [], [model.tokens])
    assert REPLAYED in run.output


@long
def test_the_paged_attention_of_atb_in_full_graphs(tiny, generate):
    run = generate(model := tiny("llama"), "FULL_DECODE_ONLY", additional_config={"pa_shape_list": [1, 2, 3, 4]})
    assert (run.status, run.new_findings, run.rounds) == (0, [], [model.tokens])


@long
def test_graphs_give_the_same_tokens_after_a_sleep(tiny, generate):
    run = generate(model := tiny("llama"), "FULL_DECODE_ONLY", {"VLLM_ASCEND_ENABLE_NZ": "0"}, enable_sleep_mode=True)
    assert (run.status, run.new_findings, run.rounds) == (0, [], [model.tokens] * 2)
    assert "Sleep mode (level=1) freed" in run.output
