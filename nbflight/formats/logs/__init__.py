"""What PyTorch, torchrun and ncclras print, as a recording. docs/logs.md lists the forms."""
