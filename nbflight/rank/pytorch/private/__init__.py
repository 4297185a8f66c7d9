"""Every private name of PyTorch's that nbflight uses. A new release of PyTorch breaks things here first."""
