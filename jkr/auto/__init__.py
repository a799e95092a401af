"""`jkr.fit`. `pipeline.py` lists its stages, and docs/method.md states the estimator."""
