import os

# The whole survey takes far longer than the rest of the suite.
collect_ignore = (
    [] if os.environ.get("OPTEST_SURVEY") == "1" else ["test_torch.py", "test_jax.py", "test_cupy.py"]
)
