"""The handlers of CANN's and HCCL's calls, one module for each area. Importing this registers them."""

from . import collectives, devices, graphs, memory, operators, sharing, streams

__all__ = ["collectives", "devices", "graphs", "memory", "operators", "sharing", "streams"]
