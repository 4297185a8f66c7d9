"""``%flight`` and ``%%ranks``."""
