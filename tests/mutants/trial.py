"""Tries a mutant in a copy of the tree, as cheaply as it can.

Most mutants die in the first test of their own operation. So a trial compiles one object, for one instruction set or
one dtype, runs that file's tests and stops at the first failure. Only a survivor meets the other builds and modes.
No trial runs the tests of the whole model or of the tools, so a survivor may yet fail those.
"""

import math
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ATTENTION = ["*attention*", "*attend*"]
GEMM = ["*gelu*", "*linear*", "head_*"]

# The tests of each source file, by its name without the suffix.
TESTS = {
    "adamw": ["adamw_*", "accumulate_*", "floats_round*", "sum_of_squares*"],
    "attention": ATTENTION,
    "attention_decode": ["cached_attention*", "*attend*"],
    "attention_flash": ATTENTION,
    "attention_tiled": ATTENTION,
    "embed": ["*embedding*"],
    "gemm": GEMM,
    "gemm_few_rows": ["*linear*", "cached_attention*"],
    "gemm_in_cache": ATTENTION,
    "gemm_pack": GEMM + ATTENTION,
    "head": ["head_*"],
    "linear": ["*gelu*", "*linear*"],
    "muon": ["*muon*"],
    "norm": ["norm_*"],
    "pointwise": ["*swiglu*", "*rope*", "dropout_is*", "qk_norm*"],
    "qk_norm": ["qk_norm*"],
    "shortcut": ["*shortcut*"],
    "table": [*ATTENTION, *GEMM, "*muon*"],
}

# For a fault in a header, the few files that between them use all of it.
HEADER_USERS = {
    "attention.cuh": ["attention", "attention_decode", "attention_tiled"],
    "column_sums.cuh": ["shortcut", "norm"],
    "dtype.cuh": ["pointwise", "adamw"],
    "launch.cuh": ["shortcut"],
    "reduce.cuh": ["head"],
    "tensor_tiles.cuh": ["attention_flash"],
    "dtype.h": ["norm", "adamw", "attention", "gemm_few_rows"],
    "gemm.h": ["gemm", "linear", "head", "gemm_pack", "gemm_in_cache"],
    "gemm_microkernel.h": ["gemm", "gemm_in_cache"],
    "kernels.h": ["pointwise", "norm"],
    "simd.h": ["pointwise", "norm", "linear", "gemm_pack", "adamw", "attention"],
}

# A mutant may ask for any amount of memory, or never end.
MOST_BYTES = 3 << 30
MOST_SECONDS = 300


@dataclass(frozen=True)
class Mode:
    """A way to run the operations' driver on a module."""

    precision: str
    environment: tuple = ()

    def __str__(self):
        return " ".join([self.precision, *(f"{name}={value}" for name, value in self.environment)])


def cpu_mode(precision, instruction_set):
    return Mode(precision, (("LMPIPE_CPU", instruction_set),))


# The CPU's builds, each with the processor's flag that it needs and the mode that runs it. The first three that can
# run cover both dtypes and both widths of vector. The others are only for lines that none of those compiles.
CPU_BUILDS = {
    "avx2": ("avx2", cpu_mode("fp32", "AVX2")),
    "avx2_bf16": ("avx2", cpu_mode("bf16", "AVX2")),
    "avx512_dots": ("avx512_bf16", cpu_mode("bf16", "AVX512-BF16")),
    "avx512": ("avx512f", cpu_mode("fp32", "AVX512")),
    "portable": (None, cpu_mode("fp32", "portable")),
    "portable_bf16": (None, cpu_mode("bf16", "portable")),
}
USUAL_CPU_BUILDS = 3

FP32 = Mode("fp32")
BF16 = Mode("bf16")
FP16 = Mode("fp16")
SIMPLE = Mode("fp32", (("LMPIPE_CUDA_SIMPLE", "1"),))

# The modes that reach a CUDA file's code, the likeliest to kill first. SIMPLE turns the fast paths off. Flash attention
# runs in fp16, since in bf16 cuDNN takes most of its work.
CUDA_MODES = {
    "attention": [FP32],
    "attention_decode": [FP32],
    "attention_flash": [FP16],
    "attention_tiled": [FP32],
    "linear": [SIMPLE, BF16],
    "norm": [FP32, SIMPLE, BF16],
    "pointwise": [FP32, BF16, FP16],
}
USUAL_CUDA_MODES = [FP32, BF16]

# Templates take most of a CUDA file's time to compile. So a first trial has only one dtype, and flash attention for
# only one head size, which leaves the others to the tiled kernels. These are the edits that make that so.
NARROWINGS = {
    "kernels/cuda/dtype.cuh": [(r"use\((bf16|fp16)\{\}\)", "use(float{})")],
    "kernels/cuda/attention_flash.cu": [
        (r"with_half\(bf16\{\}\)", "with_half(fp16{})"),
        (r"Geometry<Head, (64|128),", "Geometry<Head, 32,"),
        (r" \|\| head_size == (64|128)", ""),
    ],
}

# What every CUDA file includes, but for the headers that get faults. It is compiled once.
PRELUDE = ["tests/sim/twins.h", "kernels/cuda/graphs.h", "cuda_bf16.h", "cuda_fp16.h", "map", "vector"]

# These check what changes no result: each operation's size of workspace, and the cost that it tells the profile.
SIM_TESTS = ["test_workspace", "test_profile"]


class Verdict(Exception):
    """Ends a trial."""

    def __init__(self, outcome, detail=""):
        self.outcome = outcome
        self.detail = detail


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def users_of(mutant):
    path = Path(mutant.path)
    return HEADER_USERS.get(path.name, [path.stem])


class Snapshot:
    """A copy of the sources and of what was built from them. The user may go on editing while mutants run."""

    def __init__(self, root, folder, options):
        self.folder = folder
        self.options = options
        self.compilers = {build: shlex.split(command) for build, command in options.compile}
        flags = [None, *Path("/proc/cpuinfo").read_text().split()]
        self.cpu_builds = [build for build, (flag, _) in CPU_BUILDS.items() if flag in flags]
        self.sound_seconds = {}
        self.narrowed_sound = {}

        for name in ["kernels", "lib", "tests/sim"]:
            shutil.copytree(root / name, folder / name)
        for name in [*self.compilers, "tests"]:
            shutil.copytree(options.build / "obj" / name, folder / "obj" / name)
        for name in ["liblmpipe.a", "tests/ops-driver"]:
            shutil.copy(options.build / name, folder)
        self.sim_objects = [str(Path(path).relative_to(options.build)) for path in options.sim_objects]
        if "sim" in self.compilers:
            self.precompile_prelude()

    def call(self, command):
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, errors="replace")

    def must(self, command):
        result = self.call(command)
        if result.returncode:
            sys.exit(f"mutants: {shlex.join(command)} failed:\n{result.stderr}")

    def precompile_prelude(self):
        """The compiler takes twins.h.gch in place of the twins.h that its command includes."""
        self.compilers["sim"] += ["-O1", "-g0"]
        (self.folder / "prelude.h").write_text("".join(f"#include <{header}>\n" for header in PRELUDE))
        self.must([*self.compilers["sim"], "-x", "c++-header", "-c", "-o", "tests/sim/twins.h.gch", "prelude.h"])

    def compile(self, build, name):
        source = f"kernels/cuda/{name}.cu" if build == "sim" else f"kernels/cpu/ops/{name}.c"
        made = f"{build}-{name}.o"
        if self.call([*self.compilers[build], "-w", "-g0", "-c", "-o", made, source]).returncode:
            raise Verdict("did-not-compile")
        return made

    def code_in(self, path):
        self.must(["objcopy", "--strip-debug", path, "stripped.o"])
        return (self.folder / "stripped.o").read_bytes()

    def objects_with(self, build, replaced):
        """`replaced` maps names of source files to new objects. Those come first, and so hide the library's objects
        and other files' copies of their templates."""
        if build != "sim":
            return [*replaced.values(), "obj/tests/mutants/cpu_module.o"]
        left_out = [f"obj/sim/kernels/cuda/{name}.cu.o" for name in replaced]
        return [*replaced.values(), *(path for path in self.sim_objects if path not in left_out)]

    def link(self, build, replaced, output, options):
        linker = shlex.split(self.options.sim_link if build == "sim" else self.options.link)
        libraries = ["liblmpipe.a", *shlex.split(self.options.libraries), "-lcmocka"]
        self.must([*linker, "-Wl,-S", "-o", output, *self.objects_with(build, replaced), *options, *libraries])

    def run_limited(self, command, environment, seconds):
        """The limit is on CPU time, so a busy machine changes no verdict."""

        def limit():
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if command[0] == "./ops-driver":
                resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))

        return subprocess.run(
            command,
            cwd=self.folder,
            env={**os.environ, **dict(environment)},
            preexec_fn=limit,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def expect_to_pass(self, run, replaced, sound, key, where):
        """Calls run(objects, seconds allowed). The sound objects must pass first, or every mutant would seem to
        be killed; its time also tells when a mutant has hung."""
        if key not in self.sound_seconds:
            before = children_seconds()
            result = run(sound, MOST_SECONDS)
            if result.returncode:
                sys.exit(f"mutants: {shlex.join(result.args)} fails with no fault planted:\n{result.stdout}")
            self.sound_seconds[key] = children_seconds() - before
        result = run(replaced, math.ceil(3 * self.sound_seconds[key]) + 2)
        if result.returncode:
            failed = re.search(r"(?:FAILED: |\[  FAILED  \] )(.*)", result.stdout)
            hung = ", which did not end" if signal.strsignal(signal.SIGXCPU) in result.stdout else ""
            raise Verdict("killed", f"{failed[1] if failed else result.args[0]}{hung} ({where})")

    def test_operations(self, build, replaced, mode, patterns, sound=None):
        def run(objects, seconds):
            self.link(build, objects, "module.so", ["-shared", "-Wl,-Bsymbolic,--exclude-libs,ALL"])
            command = ["./ops-driver", "--fail-fast", "./module.so", mode.precision, *patterns]
            return self.run_limited(command, mode.environment, seconds)

        self.expect_to_pass(
            run, replaced, sound or {}, key=(build, mode, bool(sound), *patterns), where=f"{build} {mode}"
        )

    def run_sim_test(self, test, replaced):
        def run(objects, seconds):
            self.link("sim", objects, test, [f"obj/sim/tests/sim/{test}.cpp.o"])
            return self.run_limited([f"./{test}"], (), seconds)

        self.expect_to_pass(run, replaced, sound={}, key=test, where=test)

    def compiles_line(self, build, mutant):
        """Whether the preprocessor keeps a header's line in this build, where it may be under an #if."""
        if not mutant.path.endswith(".h"):
            return True
        lines = (self.folder / mutant.path).read_text().split("\n")
        lines[mutant.line - 1] += " THE_MUTANT"
        (self.folder / "probe.c").write_text("\n".join(line for line in lines if not line.startswith("#include")))
        return "THE_MUTANT" in self.call([*self.compilers[build], "-E", "probe.c"]).stdout

    def try_on_cpu(self, mutant):
        names = users_of(mutant)
        changed = False
        for index, build in enumerate(self.cpu_builds):
            if changed and index >= USUAL_CPU_BUILDS:
                break
            if not self.compiles_line(build, mutant):
                continue
            # Files must agree on the constants of gemm.h, so all are compiled before any is tested.
            groups = [names] if mutant.path.endswith("/gemm.h") else [[name] for name in names]
            for group in groups:
                made = {name: self.compile(build, name) for name in group}
                different = [
                    name for name in group if self.code_in(made[name]) != self.code_in(f"obj/{build}/{name}.o")
                ]
                for name in different:
                    changed = True
                    self.test_operations(build, made, CPU_BUILDS[build][1], TESTS[name])
        raise Verdict("survived" if changed else "same-code")

    def compile_narrowed(self, name):
        saved = {path: (self.folder / path).read_text() for path in NARROWINGS}
        try:
            for path, text in saved.items():
                for pattern, replacement in NARROWINGS[path]:
                    text = re.sub(pattern, replacement, text)
                (self.folder / path).write_text(text)
            return self.compile("sim", name)
        finally:
            for path, text in saved.items():
                (self.folder / path).write_text(text)

    def keep_narrowed_sound(self, names):
        for name in names:
            if name not in self.narrowed_sound:
                self.narrowed_sound[name] = f"narrowed-{name}.o"
                (self.folder / self.compile_narrowed(name)).rename(self.folder / self.narrowed_sound[name])

    def try_on_cuda(self, mutant, sound_line):
        names = users_of(mutant)
        narrows = not any(re.search(pattern, sound_line) for pattern, _ in NARROWINGS.get(mutant.path, []))
        for name in names if narrows else []:
            first_mode = CUDA_MODES.get(name, USUAL_CUDA_MODES)[0]
            narrowed = {name: self.compile_narrowed(name)}
            self.test_operations("sim", narrowed, first_mode, TESTS[name], sound={name: self.narrowed_sound[name]})
        made = {name: self.compile("sim", name) for name in names}
        for test in SIM_TESTS:
            self.run_sim_test(test, made)
        for name in names:
            modes = CUDA_MODES.get(name, USUAL_CUDA_MODES)
            first_is_done = narrows and name != "attention_flash"
            for mode in modes[1:] if first_is_done else modes:
                self.test_operations("sim", made, mode, TESTS[name])
        raise Verdict("survived")

    def try_mutant(self, mutant):
        path = self.folder / mutant.path
        sound = path.read_text()
        on_cuda = mutant.path.startswith("kernels/cuda")
        if on_cuda:
            self.keep_narrowed_sound(users_of(mutant))
        path.write_text(mutant.planted_in(sound))
        try:
            if on_cuda:
                self.try_on_cuda(mutant, sound_line=sound.split("\n")[mutant.line - 1])
            else:
                self.try_on_cpu(mutant)
        except Verdict as verdict:
            return verdict
        finally:
            path.write_text(sound)
