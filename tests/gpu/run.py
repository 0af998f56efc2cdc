"""Every check that needs a GPU, side by side, and then the step beside stock TorchRec. `make gpu-test` runs this.

It goes on past a failure, and ends with a table for a bug report. Without a GPU it runs on CPU ranks.
"""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.race import Race  # noqa: E402
from benchmarks.report import profiles, table  # noqa: E402
from dinrec.trainer.distributed.versions import installed  # noqa: E402

GPUS, CORES = torch.cuda.device_count(), len(os.sched_getaffinity(0))
SECONDS_PER_CHECK = 360 if GPUS else 1800
SEVERAL = f"{GPUS} GPUs" if GPUS > 1 else "2 NCCL ranks on one GPU" if GPUS else "2 CPU ranks"
CHECKS = {  # a test file and a `-k` expression, the longest first
    f"DPN on the rows, {SEVERAL}": ("gpu/test_rows.py", "several and dpn"),
    f"DIN on the rows, {SEVERAL}": ("gpu/test_rows.py", "several and din"),
    "DPN on the rows, one rank": ("gpu/test_rows.py", "one and dpn"),
    "DIN on the rows, one rank": ("gpu/test_rows.py", "one and din"),
    "compiled DPN against eager, 2 ranks": ("test_capture.py", "compiles and dpn"),
    "compiled base against eager, 2 ranks": ("test_capture.py", "compiles and base"),
    "captured against eager, one rank": ("test_capture.py", "curve or shared"),
    f"captured against eager, {SEVERAL}": ("test_capture.py", "all_gpus"),
    "a rank without samples": ("test_capture.py", "without_samples"),
    "fallbacks on 2 ranks": ("test_shortcuts.py", "a_kernel or the_compiler"),
    "fallbacks on one rank": ("test_shortcuts.py", "tracing or host or which_path"),
    "kernels against their references": ("test_kernels.py", "not cpu and not hopper"),
    "optimizers and MBA against float64": ("test_step.py", "False and not adam and not 3"),
    "FBGEMM's fused Adam against float64": ("test_step.py", "False and adam"),
    "float16 and host tables, and resuming": ("test_tables.py", "half_precision or host_memory"),
}
SHAPE = "ads" if GPUS else "small"
CONTENDERS = ["dinrec", "dinrec, from Parquet", "stock, jagged", "stock, jagged, compiled"]


class Result(NamedTuple):
    verdict: str
    seconds: float
    details: str
    output: str


def check(file, expression):
    """In a process of its own, so that a crash or a hang ends this check alone."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report, output = Path(folder, "report.xml"), Path(folder, "output")
        words = [sys.executable, "-m", "pytest", f"tests/{file}", "-k", expression, "-q", "--tb=short"]
        words += [f"--junitxml={report}", "-ojunit_family=legacy", f"--basetemp={folder}/tmp", "-pno:cacheprovider"]
        with output.open("w") as stream:
            process = subprocess.Popen(words, cwd=ROOT, stdout=stream, stderr=stream, start_new_session=True)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_PER_CHECK)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it left behind
        code = process.wait()
        verdict, details = read(report, code) if report.exists() else ("FAILED", f"it hung or crashed, code {code}")
        return Result(verdict, time.monotonic() - began, details, output.read_text(errors="replace"))


def read(report, code):
    tests = list(ElementTree.parse(report).iter("testcase"))
    problems = [part for test in tests for part in test if part.tag in ("failure", "error")]
    if code:
        causes = [problem.get("message").strip().splitlines()[-1] for problem in problems] or [f"exit code {code}"]
        return "FAILED", f"{len(problems)} of {len(tests)}: {causes[0][:200]}"
    ran = [test for test in tests if test.find("skipped") is None]
    figures = [figure.get("value") for test in ran for figure in test.iter("property")]
    return "ok" if ran else "skipped", "; ".join(figures) or f"{len(ran)} of {len(tests)} tests ran"


def machine():
    versions = {"Python": platform.python_version(), **installed(), "torch": torch.__version__}
    devices = "no GPU, so everything ran on CPU ranks"
    if GPUS:
        devices = f"{GPUS} x {torch.cuda.get_device_name()}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    return f"{devices}; {CORES} cores; " + ", ".join(f"{name} {version}" for name, version in versions.items())


def main():
    began, results = time.monotonic(), {}
    # The contenders compile during the checks, and are timed once the machine is quiet.
    with Race([SHAPE], CONTENDERS) as race:
        with ThreadPoolExecutor(CORES) as pool:
            for name, result in zip(CHECKS, pool.map(check, *zip(*CHECKS.values(), strict=True)), strict=True):
                results[name] = result
                print(f"{name}: {result.verdict}", flush=True)
                if result.verdict == "FAILED":
                    print(result.output, flush=True)
        timings = race.run(rounds=5)
    print(f"\n{machine()}. {time.monotonic() - began:.0f} s in all.\n")
    print("| check | result | s | details |\n|---|---|---|---|")
    for name, result in results.items():
        details = result.details.replace("|", "\\|")
        print(f"| {name} | {result.verdict} | {result.seconds:.0f} | {details} |")
    for name in race.failed:
        print(f"| the step of {name} | FAILED | | its error is above |")
    print(f"\n{table(timings)}\n{profiles(timing for timing in timings if timing.contender == 'dinrec')}")
    return bool(race.failed) or any(result.verdict == "FAILED" for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
