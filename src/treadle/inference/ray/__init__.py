"""Samples on Ray workers, each of which runs treadle's own sampler. `pool.py` is the place to start."""
