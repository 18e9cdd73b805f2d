"""The cases, the requirements and the releases' data refer to each other correctly."""

import json

from npu_cts.harness.requirements import catalogue
from npu_cts.harness.stack import FEATURES, RELEASES, read_toml

LISTER = """
    import json, pathlib
    from npu_cts.harness.plugin.cases import case_id, marked

    def pytest_collection_finish(session):
        listing = {case_id(each): [marked(each, "npu_requirement"), bool(each.get_closest_marker("npu"))]
                   for each in session.items}
        pathlib.Path("cases.json").write_text(json.dumps(listing))
"""


def test_every_case_has_a_requirement_and_every_requirement_a_case(project):
    project.write("lister.py", LISTER)
    finished = project.suites("--collect-only", "-p", "lister", env={"PYTHONPATH": str(project.folder)})
    assert finished.status == 0, finished
    cases = json.loads((project.folder / "cases.json").read_text())

    assert [case for case, (requirements, is_marked) in cases.items() if not (requirements and is_marked)] == []
    assert {each for requirements, _ in cases.values() for each in requirements} == catalogue().keys()
    assert {each.level for each in catalogue().values()} == {"must", "diagnostic"}
    for release in map(read_toml, RELEASES.iterdir()):
        assert set(release["features"]) <= FEATURES.keys()
        assert {each["case"] for each in release.get("expectations", ())} <= {case.split("[")[0] for case in cases}
