"""How HCCL's communicators are made, named and ended."""

import json
import secrets
import struct
from collections.abc import Mapping

from ...device.collectives import Communicator, Member, enter_communicator
from ...device.errors import Code, DeviceError, require
from ...device.time_outs import HcclTimeOuts
from ..caller import Caller, serves
from ..expansion_modes import note_expansion_mode

_ROOT_INFO_BYTES = 4108
_CONFIG_HEAD = struct.Struct("Q")
"""An HcclCommConfig begins with its own size, which tells how many of its fields the caller knows."""
_NAME_OFFSET, _NAME_BYTES = 32, 128
_EXEC_TIMEOUT_OFFSET, _EXEC_TIMEOUT = 316, struct.Struct("i")


@serves("HcclGetRootInfo")
def new_root(caller: Caller) -> bytes:
    return secrets.token_hex(16).encode().ljust(_ROOT_INFO_BYTES, b"\0")


@serves("HcclCommInitRootInfo", "HcclCommInitRootInfoConfig")
def join(caller: Caller, size: int, root: str, rank: int, config: int = 0, **variables: str | None) -> Member:
    time_outs = _time_outs(caller, config, variables)
    communicator = caller.host.machine.communicators.setdefault(root, Communicator(size))
    if rank < communicator.size and rank not in communicator.hosts:
        communicator.members[rank].name = _name_in(caller, config) or communicator.name  # A hang may need it.
    return _set_up(caller, communicator.join(caller.host, rank, size, caller.card, time_outs), config, time_outs)


@serves("HcclCommInitClusterInfoConfig")
def join_by_rank_table(caller: Caller, path: str, rank: int, config: int, **variables: str | None) -> Member:
    time_outs = _time_outs(caller, config, variables)
    try:
        text = caller.path(path).read_bytes()
        table = json.loads(text)
        size = len(table.get("rank_list") or [each for server in table["server_list"] for each in server["device"]])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DeviceError(Code.HCCL_ARGUMENT, f"{path} is not a rank table: {error!r}") from error
    return _set_up(caller, enter_communicator(text, caller.host, rank, size, caller.card), config, time_outs)


@serves("HcclCreateSubCommConfig")
def join_part_of(
    caller: Caller, parent: int, size: int, ranks: int, number: int, rank: int, config: int, **variables: str | None
) -> Member:
    """The parent knows where each rank is, so the ranks need not meet."""
    time_outs = _time_outs(caller, config, variables)
    whole: Member = caller.lookup("comm", *caller.numbers(parent, 1))
    chosen = struct.unpack(f"{size}I", caller.wire.read(ranks, 4 * size))
    fits = rank < size and chosen[rank] == whole.rank and len(set(chosen) & set(whole.everyone)) == size
    require(fits, f"rank {whole.rank} is not number {rank} of distinct ranks {list(chosen)}", Code.HCCL_ARGUMENT)
    key = whole.communicator, number, chosen
    return _set_up(caller, enter_communicator(key, caller.host, rank, size, caller.card), config, time_outs)


@serves("HcclCommInitAll")
def join_all(caller: Caller, size: int, devices: int, **variables: str | None) -> bytes:
    """One process holds every rank."""
    time_outs = _time_outs(caller, 0, variables)
    communicator, handles = Communicator(size), caller.process.handles
    cards = [caller.host.card(each) for each in struct.unpack(f"{size}i", caller.wire.read(devices, 4 * size))]
    members = [
        _set_up(caller, communicator.enter(caller.host, rank, size, card), 0, time_outs)
        for rank, card in enumerate(cards)
    ]
    return struct.pack(f"{size}Q", *(handles.number_of("comm", each) for each in members))


@serves("HcclGetCommName")
def name_of(caller: Caller, member: Member) -> bytes:
    return member.name.encode(errors="surrogateescape") + b"\0"


def member_named(caller: Caller, name: str | None) -> Member:
    """An operator that communicates is given the name of its communicator."""
    member = caller.process.members.get(name or "")
    if member is None:
        raise DeviceError(Code.OPERATOR_ARGUMENT, f"{name!r} is not the name of a communicator")
    return member


@serves("HcclGetCommAsyncError")
def link_error(caller: Caller, member: Member) -> int:
    """A lost rank or an injected fault of a link shows as an error of the streams, and never here.

    The shim counts on that, and asks only once.
    """
    return 0


@serves("HcclCommRegister")
def register_window(caller: Caller, member: Member, address: int) -> int:
    """A window only saves HCCL a copy, so its address will do as its handle."""
    return address


@serves("HcclCommResume")
def resume(caller: Caller, member: Member) -> None:
    member.communicator.forget_aborted(member.rank)


@serves("HcclCommDestroy")
def leave(caller: Caller, member: Member) -> None:
    caller.process.handles.forget(member)
    member.leave()
    if caller.process.members.get(member.name) is member:
        del caller.process.members[member.name]


def _set_up(caller: Caller, member: Member, config: int, time_outs: HcclTimeOuts) -> Member:
    member.name, member.time_outs = _name_in(caller, config) or member.communicator.name, time_outs
    caller.process.members[member.name] = member
    note_expansion_mode(caller, member, config)
    return member


def _size_of(caller: Caller, config: int) -> int:
    return int(_CONFIG_HEAD.unpack(caller.wire.read(config, _CONFIG_HEAD.size))[0]) if config else 0


def _name_in(caller: Caller, config: int) -> str:
    if _size_of(caller, config) <= _NAME_OFFSET:
        return ""
    return caller.wire.read(config + _NAME_OFFSET, _NAME_BYTES).partition(b"\0")[0].decode(errors="surrogateescape")


def _time_outs(caller: Caller, config: int, variables: Mapping[str, str | None]) -> HcclTimeOuts:
    """A communicator's own time-out comes before HCCL_EXEC_TIMEOUT. It is negative if there is none."""
    settings = dict(variables)
    # A structure that ends with these four bytes has padding there.
    if _size_of(caller, config) > _EXEC_TIMEOUT_OFFSET + _EXEC_TIMEOUT.size:
        (own,) = _EXEC_TIMEOUT.unpack(caller.wire.read(config + _EXEC_TIMEOUT_OFFSET, _EXEC_TIMEOUT.size))
        if own >= 0:
            settings["exec_timeout"] = str(own)
    return HcclTimeOuts.read(caller.host.machine.config.platform, **settings)
