"""Records what an attempt ran on, and with which code."""

import contextlib
import fnmatch
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import xxhash

from pillion.frameworks import registry
from pillion.run.record.sources import Sources
from pillion.state import masking, overrides
from pillion.store import files

MAX_DIFF_BYTES = 1 << 20

ALLOWED_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE"),
    *("PYTORCH_*ALLOC_CONF", "NCCL_ALGO", "NCCL_PROTO", "*_NUM_THREADS", "PYTHONHASHSEED", "PILLION_RESUME"),
    *(overrides.ALLOW_CHANGE, overrides.PREFER_SCRIPT),
    *("XLA_FLAGS", "XLA_PYTHON_CLIENT_*", "JAX_PLATFORMS", "JAX_ENABLE_X64", "JAX_DEFAULT_*"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_JOB_NODELIST", "SLURM_JOB_PARTITION", "SLURM_RESTART_COUNT"),
    *("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_CLUSTER_NAME"),
)
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+?)(?:-py[0-9.]+)?\.(?:dist|egg)-info")


class Environment:
    """Writes an attempt's `environment.json`, its `git.diff` and its copy of the user's code."""

    def __init__(self, attempt: Path) -> None:
        self._attempt = attempt
        self._sources = Sources(attempt / "code")
        with files.explained("write to", attempt):
            self._sources.copy_new()
            self.code = self._sources.digest()
            self._record = {
                "command": masking.mask_arguments(sys.orig_argv),
                "directory": os.getcwd(),
                "host": platform.node(),
                "pid": os.getpid(),
                "python": platform.python_version(),
                "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
                "cpus": os.cpu_count(),
                "drivers": _drivers(),
                "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
                "variables": _variables(),
                "git": self._git(),
                "packages": _packages(),
            }
        self.update({})

    def update(self, parameters: dict[str, dict[str, int]]) -> None:
        """Add what is known only after set-up: later imports, the devices in use, the size of the model."""
        devices = {framework.name: found for framework in registry.active() if (found := framework.devices())}
        with files.explained("write to", self._attempt):
            self._sources.copy_new()
            late = {"devices": devices, "parameters": parameters, "code": self._sources.record()}
            files.write_json(self._attempt / "environment.json", self._record | late)

    def _git(self) -> dict[str, Any] | None:
        script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "x").absolute().parent
        root = next(
            (each for start in (script, Path.cwd()) for each in _upwards(start) if (each / ".git").exists()), None
        )
        if root is None or not (head := _run_git(root, "rev-parse", "HEAD", "--abbrev-ref", "HEAD").split()):
            return None
        diff = _run_git(root, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
        if kept := masking.mask_diff(diff[:MAX_DIFF_BYTES]).encode():
            (self._attempt / "git.diff").write_bytes(kept)
        return {
            "commit": head[0],
            "branch": head[-1],
            "remote": masking.mask_text(_run_git(root, "config", "remote.origin.url").strip()) or None,
            "dirty": bool(diff),
            "diff_checksum": xxhash.xxh3_64_hexdigest(kept) if kept else None,
            "diff_cut_short": len(diff) > MAX_DIFF_BYTES,
        }


def _upwards(start: Path) -> list[Path]:
    return [] if "-packages" in str(start) else [start, *start.parents]


def _run_git(root: Path, *arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _variables() -> dict[str, str]:
    names = {name for pattern in ALLOWED_VARIABLES for name in fnmatch.filter(os.environ, pattern)}
    return {name: masking.mask_text(os.environ[name]) for name in sorted(names)}


def _packages() -> dict[str, str]:
    # The folder names say all that is wanted, a hundred times faster than importlib.metadata.
    found: dict[str, str] = {}
    for place in reversed(sys.path):
        with contextlib.suppress(OSError, TypeError):
            found.update(
                (match[1], match[2]) for name in os.listdir(place or ".") if (match := _DISTRIBUTION.fullmatch(name))
            )
    return dict(sorted(found.items()))


def _drivers() -> dict[str, str]:
    found = {}
    for name, path in (("nvidia", "/proc/driver/nvidia/version"), ("amdgpu", "/sys/module/amdgpu/version")):
        with contextlib.suppress(OSError):
            found[name] = Path(path).read_text().partition("\n")[0]
    return found
