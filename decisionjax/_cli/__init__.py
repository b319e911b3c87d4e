"""The command line."""

import os
import warnings

import jax
import platformdirs

from decisionjax._cli._commands import commands


def main() -> None:
    _keep_compiled_code()
    commands(prog_name="decisionjax")


def _keep_compiled_code() -> None:
    # The cache only saves time, so a run goes on quietly without it.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("decisionjax")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that gets run.
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
