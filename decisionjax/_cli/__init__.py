"""The command line."""

import os
import stat
import warnings
from pathlib import Path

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
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("decisionjax"))
    is_usable = folder and _is_private(Path(folder))
    jax.config.update("jax_compilation_cache_dir", folder if is_usable else None)


def _is_private(folder: Path) -> bool:
    """Whether only this user can put code there, which JAX would run. It is made if need be."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        own, *above = (path.stat() for path in (folder.resolve(), *folder.resolve().parents))
    except OSError:
        return False
    if os.name != "posix":
        return True  # Windows keeps a profile private by access lists, which `stat` does not show.
    # Whoever can write to a folder above can swap this one, unless that folder is sticky.
    is_fixed = all(not up.st_mode & stat.S_IWOTH or up.st_mode & stat.S_ISVTX for up in above)
    return own.st_uid == os.geteuid() and not own.st_mode & 0o022 and is_fixed
