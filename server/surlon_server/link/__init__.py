"""The adapter to Flower's SuperLink. The coordinator touches Flower's internals nowhere else."""
