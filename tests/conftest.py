import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
# Accelerators round float32 products unless told not to, and the oracles do not.
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")
