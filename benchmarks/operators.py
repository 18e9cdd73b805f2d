"""What a small emulated operator costs beside the CPU's, how much of that is torch_npu's, and what the checker adds."""

import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from measuring import by_turns, new_session

from npu_cts.harness.workers.runner import Runner
from npu_cts.support.lazy import torch

ROUNDS, ROWS = 7, 20_000
# About a second of each. A shorter turn on the CPU would catch the machine in one fast or slow moment.
ADDITIONS = {"cpu": 500_000, "npu": 20_000}


def seconds_per_addition(npu: Any, device: str, rows: int, in_place: bool, adds: bool) -> float:
    """Each addition reads the next row. With one row every task is like the last, which the server makes use of."""
    table, one = torch.empty(rows, 16, device=device), torch.ones(16).to(device)
    add, operands = torch.Tensor.add_ if in_place else torch.Tensor.add, table.unbind()
    for count in (100, ADDITIONS[device]):
        table.fill_(1)
        began = time.perf_counter()
        for index in range(count):
            total = add(operands[index % rows], one)
        is_right = total.cpu().tolist() == [1.0 + math.ceil(count / rows) if in_place else 2.0] * 16
        assert is_right == adds
    return (time.perf_counter() - began) / count


def build_floor(folder: Path) -> dict[str, str]:
    """Return the variable with which torch_npu takes the additions of floor.c."""
    (libraries := folder / "op_api" / "lib").mkdir(parents=True)
    source = Path(__file__).with_name("floor.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", libraries / "libcust_opapi.so", source], check=True)
    return {"ASCEND_CUSTOM_OPP_PATH": str(folder)}


def additions(fresh: Runner, floor: dict[str, str], title: str, rows: int, in_place: bool = False) -> None:
    def on(device: str, adds: bool = True, **options: Any) -> Callable[[], float]:
        return lambda: fresh(seconds_per_addition, device, rows, in_place, adds, **options)[0].value

    contenders = {
        "cpu": on("cpu"),
        "floor": on("npu", adds=False, env=floor),
        "emulated": on("npu"),
        "checked": on("npu", races="fail"),
    }
    cpu, least, emulated, checked = (each * 1e6 for each in by_turns(contenders, ROUNDS).values())
    print(f"{title}: CPU {cpu:.1f} us, the floor {least:.1f} us ({least / cpu:.1f} times), ", end="")
    print(f"emulated {emulated:.1f} us ({emulated / cpu:.1f} times), ", end="")
    print(f"checked {checked:.1f} us ({checked / emulated:.2f} times that)", flush=True)


def main() -> None:
    with closing((session := new_session()).pool), tempfile.TemporaryDirectory() as folder:
        fresh, floor = session.started.fresh, build_floor(Path(folder))
        additions(fresh, floor, "an addition, each of other memory", ROWS)
        additions(fresh, floor, "the same in place", ROWS, in_place=True)
        additions(fresh, floor, "one addition, repeated", 1)


if __name__ == "__main__":
    main()
