"""Runs everything that needs a real GPU, the most valuable first, with no network. lmpipe-cuda(7) describes it."""

import argparse
import fnmatch
import math
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import corpus
import extra_checks
import fast_paths
import fp8_checks
import operation_checks
import process
import text_checks
import timed_checks
import training_checks
from job import Check, Failure, Job, OutOfTime
from machine import Machine, ask_nvidia_smi
from report import Report
from schedule import run_checks

PRECISIONS = list(training_checks.LOSS_LIMITS)
SECONDS = 300
SECONDS_FOR_AN_EXTRA = 60


def existing(name: str) -> Path:
    if not os.path.exists(name):
        raise argparse.ArgumentTypeError(f"{name} does not exist")
    return Path(name).resolve()


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="run only these checks; * and ? are wild (default: all)")
    add("--list", action="store_true", help="print the names of the checks, and run none")
    add("--report", type=Path, default=Path("gpu-report"), metavar="DIR", help="for the results (default: gpu-report)")
    add("--seconds", type=float, help=f"stop after this long (default: {SECONDS}, and {SECONDS_FOR_AN_EXTRA} an extra)")
    add("--precision", action="append", choices=PRECISIONS, help="compare only this one (default: all the card has)")
    add("--text", action="append", type=existing, required=True, metavar="FILE", help="text to train on")
    add("--extras", type=existing, metavar="DIR", help="also run each program in this folder")
    add("--build", type=existing, required=True, metavar="DIR", help="the folder that holds bin")
    add("--module", type=existing, required=True, metavar="FILE", help="the CUDA module")
    add("--simulated", action="store_true", help="the module is the simulator: use tiny models, and show no speed")
    return parser


def all_checks(machine: Machine, extras: Path | None) -> list[Check]:
    return [
        *fast_paths.checks(machine),
        *operation_checks.checks(machine),
        *training_checks.CHECKS,
        *fp8_checks.CHECKS,
        *text_checks.CHECKS,
        *operation_checks.SANITIZER_CHECKS,
        *timed_checks.MAIN_CHECKS,
        *extra_checks.checks(extras),
        *timed_checks.FURTHER_CHECKS,
        *fp8_checks.TIMED_CHECKS,
    ]


def chosen(checks: list[Check], patterns: list[str]) -> list[Check]:
    names = [check.name for check in checks]
    wanted = set() if patterns else set(names)
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            raise Failure(f"no check is named {pattern}; the names are: {' '.join(names)}", [])
        wanted.update(matches)
    return [check for check in checks if check.name in wanted]


def describe_card(job: Job) -> str:
    """Its name and the libraries' versions. If cuDNN cannot even be loaded, the fast paths' checks will say so."""
    command = [job.machine.tool("ops-driver"), "--describe", job.machine.module]
    result = job.attempt(command, job.environment(off=["self-test"]))
    if not result.succeeded():
        result = job.run(command, job.environment(off=["self-test", "cudnn"]))
    return result.stdout[0]


def meet_the_card(job: Job, wanted: list[str] | None) -> list[str]:
    """Finds its precisions, and returns the report's heading. Nothing is launched yet that could fail."""
    machine = job.machine
    card = describe_card(job)
    own_default = "bf16" if "bf16" in card else "fp32"
    offered = PRECISIONS if own_default == "bf16" else ["fp32", "fp16"]
    machine.precisions = [name for name in offered if not wanted or name in wanted]
    if not machine.precisions:
        raise Failure(f"this card has only {' and '.join(offered)}", [])
    machine.default_precision = own_default
    machine.is_hopper = "(sm_90, bf16)" in card and (not machine.simulated or "hopper" in os.getenv("LMPIPE_SIM", ""))
    version = job.run([machine.tool("train"), "--version"], job.environment()).stdout[0]
    return [
        *(["A REHEARSAL on the simulator, which says nothing of a real card"] if machine.simulated else []),
        card,
        *ask_nvidia_smi("name,driver_version,memory.total,power.limit,clocks.max.sm"),
        f"{version}; Python {platform.python_version()}; {platform.platform()}; {os.cpu_count()} processors",
    ]


def end_at_once_on_signals(report: Report, scratch: Path) -> None:
    def end(number: int, frame: object) -> None:
        report.lock.acquire()  # The report stays as it is, so the checks that are killed here read as unfinished.
        process.kill_all()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(128 + number)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, end)


def run(arguments: argparse.Namespace, machine: Machine) -> bool:
    started = time.monotonic()
    report = Report(arguments.report)
    end_at_once_on_signals(report, machine.scratch)
    start = Job("start", machine, report, math.inf if machine.simulated else started + 60)
    try:
        heading = meet_the_card(start, arguments.precision)
        checks = chosen(all_checks(machine, arguments.extras), arguments.names)
        corpus.prepare(start)
    except Failure as failure:
        report.failure("start", failure.cause, failure.details)
        sys.exit(f"check: {failure.cause}")
    except OutOfTime as last_command:
        report.failure("start", "it ran out of time", list(last_command.args))
        sys.exit(f"check: this ran out of time: {last_command.args[0]}")

    extras = sum(check.name.startswith("extra-") for check in checks)
    seconds = math.inf if machine.simulated else SECONDS + extras * SECONDS_FOR_AN_EXTRA
    report.begin(heading, [check.name for check in checks])
    run_checks(checks, machine, report, started + (arguments.seconds or seconds))

    print(f"\n== After {time.monotonic() - started:.0f} s; {report.folder} has the details")
    print("\n".join(report.line_of(check.name) for check in checks))
    return report.all_is_well()


def main() -> None:
    arguments = argument_parser().parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True, errors="replace")
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(
            build=arguments.build,
            module=arguments.module,
            simulated=arguments.simulated,
            text=arguments.text,
            scratch=Path(scratch),
            precisions=PRECISIONS,
        )
        if arguments.list:
            print("\n".join(check.name for check in all_checks(machine, arguments.extras)))
        elif not run(arguments, machine):
            sys.exit(1)


if __name__ == "__main__":
    main()
