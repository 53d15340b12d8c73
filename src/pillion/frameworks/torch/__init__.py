"""PyTorch."""

import torch

from pillion.frameworks.versions import require_supported

require_supported(torch)  # before an import below can fail less clearly

from pillion.frameworks.torch.framework import Torch  # noqa: E402

FRAMEWORK = Torch()
