"""Coverage-guided fuzzing of the targets. It needs `pip install atheris`.

    python -m tests.properties.fuzz SECONDS [TARGET...]

Each target gets that long. The first input to fail in each place is saved in `.fuzz/`, and the exit status is then 1.
"""

import logging
import random
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from .mutation import mutated

FINDINGS = Path(".fuzz")
PACKAGES = ["perdure", "perdure_checkpoint", "perdure_session"]


def fuzz(name, seconds, scratch):
    import atheris

    with atheris.instrument_imports(include=PACKAGES, enable_loader_override=False):
        import perdure_session

        from .targets import TARGETS, PerdureError

        for lazy in perdure_session.__all__:
            getattr(perdure_session, lazy)

    read, seeds = TARGETS[name]
    (corpus := Path(scratch, "corpus")).mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)

    def attempt(data):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                read(data, Path(folder))
            except PerdureError:
                pass
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                saved = FINDINGS / f"{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
                if not saved.exists():
                    saved.write_bytes(data)
                    saved.with_suffix(".txt").write_text(traceback.format_exc(), errors="replace")

    def mutate(data, most, seed):
        chance = random.Random(seed)
        return (mutated(data, chance) if chance.random() < 0.6 else atheris.Mutate(data, most))[:most]

    logging.disable()
    options = [f"-max_total_time={seconds}", "-timeout=20", "-max_len=20000", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup([name, str(corpus), "-seed=1", *options], attempt, custom_mutator=mutate)
    atheris.Fuzz()


def main(seconds, *names):
    from .targets import TARGETS

    FINDINGS.mkdir(exist_ok=True)
    failed = False
    for name in names or TARGETS:
        for old in FINDINGS.glob(f"{name}-*"):
            old.unlink()
        # A process each, since libFuzzer exits when it is done.
        with tempfile.TemporaryDirectory() as scratch:
            code = f"from {__spec__.name} import fuzz; fuzz({name!r}, {int(seconds)}, {scratch!r})"
            done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
        ending = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", done.stderr)
        found = sorted(path.name for path in FINDINGS.glob(f"{name}-*") if not path.suffix)
        figures = f"{int(ending[1]):,} inputs, {ending[2]} edges" if ending else done.stderr[-2000:]
        print(f"{name}: {figures}, {len(found)} findings", *found, sep="\n  ", flush=True)
        failed = failed or bool(found) or not ending
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
