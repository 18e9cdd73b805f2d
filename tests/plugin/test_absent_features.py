"""A case that needs an absent feature is skipped, on any combination of features and with no mark to say so."""

import itertools
from unittest import mock

import pytest

from npu_cts.harness.catalogue.releases import known_releases
from npu_cts.harness.catalogue.stack import FEATURES, FEATURES_BEYOND_THE_REFERENCE
from npu_cts.harness.plugin.suite.case_list import listed_cases
from npu_cts.harness.reports.files import read_report
from npu_cts.harness.targets import builds, cann
from npu_cts.harness.targets.adapters.package import Package
from npu_cts.harness.targets.features import GUARDED_FEATURES, AbsentFeature, absent_key_behind, guarded

ANY_RUNTIME = mock.Mock()
CALLS = {
    "graphify": (lambda npu: npu.graphify(None, outputs=1), {"graph-tree"}),
    "planned": (lambda npu: npu.graphify(None, outputs=1, plan=[]), {"graph-tree", "update-plan"}),
    "npugraphs": (lambda npu: npu.compile_npugraphs(None), {"graph-tree"}),
    "compile": (lambda npu: npu.compile(None), {"graph-tree", "ascendc-backend"}),
    "stream-id": (lambda npu: npu.new_group().get_coll_stream_id(None), {"coll-stream-id"}),
    "all-reduce": (lambda npu: npu.new_group().all_reduce(None), set()),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_stopped_exactly_where_a_feature_that_it_needs_is_absent(name):
    call, needs = CALLS[name]
    features = FEATURES.keys() - FEATURES_BEYOND_THE_REFERENCE
    for count in range(len(features) + 1):
        for absent in map(frozenset, itertools.combinations(features, count)):
            try:
                call(guarded(ANY_RUNTIME, absent))
            except AbsentFeature as lack:
                assert lack.feature in needs & absent  # noqa: PT017 - either ending is checked
            else:
                assert not needs & absent


@pytest.mark.parametrize(
    ("error", "key"),
    [
        (RuntimeError("Unrecognized CachingAllocator option: page_size"), "page_size"),
        (ValueError("Unrecognized key 'page_size' in Accelerator allocator config."), "page_size"),
        (RuntimeError("Unrecognized CachingAllocator option: expandable_segments"), None),
        (RuntimeError("Unrecognized CachingAllocator option: misspelt"), None),
        (AssertionError("Unrecognized CachingAllocator option: page_size"), None),
    ],
)
def test_a_refused_key_skips_only_if_it_is_one_that_the_stack_is_known_to_lack(error, key):
    assert absent_key_behind(error, ["expandable_segments"]) == key


def test_a_rank_that_waits_for_one_that_lacked_a_feature_has_not_hung(npu_ranks):
    def body(npu):
        group = npu.new_group()
        if npu.rank == 0:
            raise AbsentFeature("fused-attention")
        received = npu.empty([1])
        group.recv(received, 0)
        return received.item()

    with pytest.raises(AbsentFeature, match="fused-attention"):
        npu_ranks(body, ranks=2, timeout=15)


def test_the_files_of_the_installed_release_show_what_its_entry_says():
    package, release = Package(builds.package_folder()), known_releases()[builds.version()]
    assert package.features() == {name: name in release.features for name in package.features()}
    assert (package.dialect, package.allocator_keys) == (release.dialect, release.allocator_keys)


def test_a_package_with_no_files_has_no_features(tmp_path):
    package = Package(tmp_path)
    assert not any(package.features().values())
    assert (package.tree_module, package.allocator_keys, package.dialect.value) == (None, set(), "legacy")


def test_features_are_found_wherever_their_files_are(tmp_path):
    files = {
        "graphs/forest/__init__.py": "\ndef reset_npugraph_trees(): ...\ndef defer_update(aclgraph_update_plan): ...",
        "compiler/ascendc/__init__.py": "pass",
        "compiler/backends.py": "LOADERS = {'ascendc': None}",
        "lib64/libnpu_core.so.2": "PYTORCH_ALLOC_CONF\0page_size\0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    package = Package(tmp_path)
    found = {name for name, is_there in package.features().items() if is_there}
    assert found == {"ascendc-backend", "deferred-update", "update-plan"}
    assert (package.tree_module, package.allocator_keys) == ("torch_npu.graphs.forest", {"page_size"})
    assert package.dialect.value != "legacy"


@pytest.mark.parametrize(("status", "is_found"), [(0, True), (207000, False), (507899, True)])
def test_interprocess_events_are_absent_just_where_cann_does_not_support_making_one(npu_fresh, status, is_found):
    def body(npu):
        from npu_cts.harness.workers import worker

        status_of = cann.status_of

        def as_that_driver(name, *arguments):
            return (status if name == "aclrtCreateEventExWithFlag" else 0) or status_of(name, *arguments)

        with mock.patch.object(cann, "status_of", as_that_driver):
            return worker.backend.probe().features

    assert ("interprocess-events" in npu_fresh(body)[0].value) == is_found


WITHOUT_FEATURES_OR_MARKS = """
    import dataclasses, os
    from npu_cts.harness.catalogue.stack import FEATURES_BEYOND_THE_REFERENCE
    from npu_cts.harness.workers import session

    def probe(npu, probe=session._probe):
        stack = probe(npu)
        return dataclasses.replace(stack, features=stack.features - set(os.environ["ABSENT"].split()))

    session._probe = probe

    def pytest_collection_modifyitems(items):
        for node in {node for item in items for node in item.listchain()}:
            # Such a case calls torch_npu itself, so only its mark can keep it off the reference.
            node.own_markers[:] = [
                mark for mark in node.own_markers
                if mark.name != "npu_needs" or FEATURES_BEYOND_THE_REFERENCE.intersection(mark.args)
            ]
"""


def skipped_without(project, absent, *selection):
    project.write("plugin.py", WITHOUT_FEATURES_OR_MARKS)
    env = {"PYTHONPATH": ".", "ABSENT": " ".join(absent)}
    finished = project.suites("-pplugin", "--npu-target=reference", "--npu-report=out", *selection, env=env)
    assert finished.status == 0, finished
    skipped = [case for case in read_report(project.folder / "out").cases if case.outcome == "skipped"]
    return {
        case.id: case.absent
        for case in skipped
        if case.absent and not FEATURES_BEYOND_THE_REFERENCE.intersection(case.absent)
    }


@pytest.mark.long
def test_with_no_marks_the_cases_of_a_stack_that_has_plans_and_no_tree_are_skipped(project, npu_cts):
    """That is 2.10.0.post4 on a card with no Triton. Among these cases are properties, which must not shrink a skip."""
    files = ["graphs/test_plans.py", "graphs/test_key_reuse.py", "streams/test_pools.py"]
    skipped = skipped_without(project, ["graph-tree", "ascendc-backend"], *files)
    with_the_tree = {case for case in listed_cases() if case.startswith(tuple(files[:2]))}
    assert set(skipped) == {case for case in with_the_tree if not case.endswith("[generated]")}
    assert {tuple(features) for features in skipped.values()} == {("graph-tree",)}
    assert npu_cts("verify", project.folder / "out")[1].startswith("The report adds up")


@pytest.mark.long
@pytest.mark.parametrize("feature", sorted(GUARDED_FEATURES - {"value-wait"} - FEATURES_BEYOND_THE_REFERENCE))
def test_with_no_marks_no_case_fails_for_want_of_a_feature(project, feature):
    assert {tuple(features) for features in skipped_without(project, [feature], "-n2").values()} == {(feature,)}
