"""torch_npu's graph logger. Sharing its name makes TORCH_LOGS and torch._logging.set_logs work here too."""

import torch

log = torch._logging.getArtifactLogger("torch_npu.npugraph", "cudagraphs")
