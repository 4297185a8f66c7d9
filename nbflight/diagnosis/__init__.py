"""From a recording to findings. Everything here is a pure function of its arguments."""
