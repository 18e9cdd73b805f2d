"""Probes ask a card what the device model assumes of it. Each is one requirement of the level `assumption`."""

from . import graphs, refusals, streams, through_torch_npu
from .probe import PROBES, Probe

__all__ = ["PROBES", "Probe", "graphs", "refusals", "streams", "through_torch_npu"]
