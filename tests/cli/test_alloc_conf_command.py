"""npu-cts alloc-conf."""

import re
import shlex
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_cts.harness.catalogue.releases import known_releases
from npu_cts.harness.cli import main


def alloc_conf(value, release="2.13.0"):
    result = CliRunner().invoke(main, ["alloc-conf", "--release", release, "--", value], catch_exceptions=False)
    return result.exit_code, result.output


def pointed_at(output):
    text, carets = re.search(r"^(.*)\n( +\^+)", output, re.MULTILINE).groups()
    return text[carets.index("^") : len(carets)]


def suggested(output):
    found = re.search(r"It would accept: (?:unset \w+|export \w+=(.*))", output)
    return found and "".join(shlex.split(found[1] or ""))


@pytest.mark.parametrize(
    ("value", "token", "advice", "mended"),
    [
        ("page_size:1g,expandable_segments:true", "true", "write True", "page_size:1g,expandable_segments:True"),
        ("'page_size:1g'", "'", "quotes", "page_size:1g"),
        ("max_split_size_mb=64", "=", "write :", "max_split_size_mb:64"),
        ("page_size:1g;segment_size_mb:64", ";", "write ,", "page_size:1g,segment_size_mb:64"),
        ("page_size:1g segment_size_mb:64", " ", "write ,", "page_size:1g,segment_size_mb:64"),
        ("page_size\uff1a1GB", "\uff1a", "ASCII", "page_size:1g"),
        ("backend:cudaMallocAsync", "backend", "for CUDA only", ""),
        ("release_lock_on_cudamalloc:1", "release_lock_on_cudamalloc", "CUDA", "release_lock_on_npumalloc:True"),
        ("Max_Split_Size:64", "Max_Split_Size", "did you mean", "max_split_size_mb:64"),
        (
            "max_split_size_mb:64,expandable_segments:True",
            "expandable_segments:True",
            "conflicts",
            "max_split_size_mb:64",
        ),
        ("page_size:1g,,segment_size_mb:64", ",", "too many", "page_size:1g,segment_size_mb:64"),
        ("max_split_size_mb:1GB", "1GB", "write 1024", "max_split_size_mb:1024"),
        ("segment_size_mb:513", "513", "[20, 512]", None),
        ("max_split_size_mb:", "max_split_size_mb:", "missing", None),
        ("max_split_size_mb:15,large_segment_size_mb:12,page_size:2m", "2m", "Unsupported", None),
    ],
)
def test_it_points_at_the_mistake_with_the_fix(value, token, advice, mended):
    status, output = alloc_conf(value)
    assert (status, pointed_at(output), suggested(output)) == (1, token, mended)
    assert advice in output


@pytest.mark.parametrize(
    ("value", "warning"),
    [
        ("max_split_size_mb:32GB", "'32GB' in max_split_size_mb is read as 32"),
        ("max_split_size_mb:-1", f"is read as {2**64 - 1}"),
        ("per_process_memory_fraction:0.5%", "is read as 0.5"),
        ("roundup_power2_divisions:[2G:4]", "'2G' in roundup_power2_divisions is read as 2"),
        ("max_split_size_mb,64", "taken for a colon"),
        ("max_split_size_mb:6 4", "space"),
        ("page_size:1g,page_size:1g", "given 2 times"),
        ("garbage_collection_threshold:0.6", "until a memory fraction is set"),
        ("pinned_max_round_threshold_mb:8", "add pinned_max_cached_size_mb:8"),
        ("export PYTORCH_NPU_ALLOC_CONF=page_size:1g, max_split_size_mb:64", "put it in quotes"),
        ("export PYTORCH_NPU_ALOC_CONF=page_size:1g", "does not read PYTORCH_NPU_ALOC_CONF"),
    ],
)
def test_it_warns_of_what_is_accepted_and_misread(value, warning):
    status, output = alloc_conf(value)
    assert (status, output.count("warning: "), warning in output) == (0, 1, True)


@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "export PYTORCH_NPU_ALLOC_CONF='{}'",
        '$ export PYTORCH_ALLOC_CONF="{}"  # for training\r\n',
        'PYTORCH_NPU_ALLOC_CONF="{}" python train.py',
        "ENV PYTORCH_NPU_ALLOC_CONF={}",
        "ENV TASK_QUEUE_ENABLE=1 PYTORCH_NPU_ALLOC_CONF={} \\\r\n    HCCL_BUFFSIZE=200",
        "ENV PYTORCH_NPU_ALLOC_CONF {}",
        'PYTORCH_NPU_ALLOC_CONF: "{}"',
        "  PYTORCH_NPU_ALLOC_CONF: {}  # for serving",
        "- PYTORCH_NPU_ALLOC_CONF={}",
        '- "PYTORCH_NPU_ALLOC_CONF={}"',
        "- name: PYTORCH_NPU_ALLOC_CONF\r\n  value: '{}'\r\n",
        "- name: PYTORCH_NPU_ALLOC_CONF\n  value: {}",
        '{{"name": "PYTORCH_NPU_ALLOC_CONF", "value": "{}"}},',
        "-e PYTORCH_NPU_ALLOC_CONF={} \\",
        "docker run --env=PYTORCH_NPU_ALLOC_CONF={} -v $PWD:/app image:1",
        'Environment="PYTORCH_NPU_ALLOC_CONF={}" "A=1"',
        'os.environ["PYTORCH_NPU_ALLOC_CONF"] = "{}"',
        "os.environ.setdefault('PYTORCH_NPU_ALLOC_CONF', '{}')",
        'env = dict(os.environ, PYTORCH_NPU_ALLOC_CONF="{}")',
        '"PYTORCH_NPU_ALLOC_CONF": "{}",',
        'PYTORCH_NPU_ALLOC_CONF = "{}"',
        'export PYTORCH_NPU_ALLOC_CONF=${{PYTORCH_NPU_ALLOC_CONF:-"{}"}}',
        'export PYTORCH_NPU_ALLOC_CONF="${{PYTORCH_NPU_ALLOC_CONF:-{}}}"',
        "\ufeffsetenv PYTORCH_NPU_ALLOC_CONF '{}'",
    ],
)
def test_it_shows_the_effective_settings_of_a_value_or_a_pasted_line(line):
    status, output = alloc_conf(line.format("max_split_size_mb:64,roundup_power2_divisions:[8:2,>:4]"))
    assert (status, "warning" in output) == (0, False)
    assert [" ".join(each.split()) for each in output.splitlines()[1:4]] == [
        "max_split_size_mb 64",
        "roundup_power2_divisions 2, 4 from 16 MB",
        "base_addr_aligned_kb 16 (default)",
    ]


@pytest.mark.parametrize(
    ("value", "accepting"),
    [
        ("max_split_size_mb:128MB", ["2.10.0.post7", "2.13.0"]),
        ("pinned_reserve_segment_size_mb:8MB", ["2.10.0", "2.10.0.post7", "2.13.0"]),
        ("release_lock_on_npumalloc:True", ["2.9.0.post9", "2.10.0.post7", "2.13.0"]),
        ("large_segment_size_mb:64", ["2.13.0"]),
    ],
)
def test_releases_differ(value, accepting):
    releases = ["2.9.0.post9", "2.10.0", "2.10.0.post7", "2.13.0"]
    assert [each for each in releases if alloc_conf(value, each)[0] == 0] == accepting


def test_a_release_that_added_the_fraction_to_the_legacy_parser_reads_it_as_a_fraction():
    status, output = alloc_conf("per_process_memory_fraction:0.5", "2.10.0.post4")
    assert (status, output.splitlines()[1].split()) == (0, ["per_process_memory_fraction", "0.5"])
    assert alloc_conf("per_process_memory_fraction:2", "2.10.0.post4")[0] == 1


PIECES = [*sorted(known_releases()["2.13.0"].allocator_keys), *":::,,,[]=; '>\t\x1b", "True", "true", "64", "2", "1g"]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), st.sampled_from(list(known_releases())))
def test_any_text_gets_an_answer_and_any_suggestion_is_accepted(value, release):
    status, output = alloc_conf(value, release)
    assert (status, "\x1b" in output) in ((0, False), (1, False))
    if (mended := suggested(output)) is not None and "\\" not in mended:
        assert alloc_conf(mended, release)[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        'export PYTORCH_NPU_ALLOC_CONF="$PYTORCH_NPU_ALLOC_CONF,page_size:1g"',
        "PYTORCH_NPU_ALLOC_CONF: ${{ inputs.conf }}",
        'os.environ["PYTORCH_NPU_ALLOC_CONF"] = conf',
        'os.environ["PYTORCH_NPU_ALLOC_CONF"] = f"max_split_size_mb:{size}"',
        'os.environ["PYTORCH_NPU_ALLOC_CONF"] = "page_size:1g" + more',
        "unset PYTORCH_NPU_ALLOC_CONF",
        "export TASK_QUEUE_ENABLE=1",
        "export PYTORCH_NPU_ALLOC_CONF=page_size:1g PYTORCH_ALLOC_CONF=max_split_size_mb:64",
    ],
)
def test_a_line_that_it_cannot_read_is_not_called_invalid(line):
    status, output = alloc_conf(line)
    assert (status, "cannot read a setting from that line" in output, "unset" in output) == (2, True, False)


def test_it_cautions_that_expandable_segments_bypass_custom_pools():
    cautions = ["MemPool" in alloc_conf(f"expandable_segments:{each}")[1] for each in (True, False)]
    assert cautions == [True, False]


def test_a_wrong_call_gets_status_2():
    wrong = (("page_size:1g", "2.7.1"), ("x" * 5000, "2.13.0"), ('export PYTORCH_NPU_ALLOC_CONF="open', "2.13.0"))
    assert [alloc_conf(*each)[0] for each in wrong] == [2, 2, 2]


def test_it_reads_the_variable_and_imports_no_torch(project):
    env = {"PYTORCH_NPU_ALLOC_CONF": "page_size:4k", "PYTHONPROFILEIMPORTTIME": "1"}
    finished = project.run(sys.executable, project.bin / "npu-cts", "alloc-conf", env=env)
    assert (finished.status, pointed_at(finished.output)) == (1, "4k")
    assert not re.search(r"\| +torch$", finished.output, re.MULTILINE)
    assert re.search(r"\| +click$", finished.output, re.MULTILINE)
