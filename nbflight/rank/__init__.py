"""What runs inside a rank. The only part of nbflight that imports torch or CuPy."""
