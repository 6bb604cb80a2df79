from tests.ops.cuda.machines import any_machine, engine_machine, gpu, machine  # noqa: F401
