"""Running tests/programs/described.c, whose epochs have 5 steps."""

from harness import BUILD

DESCRIBED = BUILD / "test-described"


def run(lab, arguments="", *flags, **settings):
    return lab.run(*flags, program=[DESCRIBED, *arguments.split()], **settings)


def steps_at_end(process):
    """Those of the leader, of which there must be one."""
    (line,) = [line for line in process.wait().out.splitlines() if "before the loop" not in line]
    return int(line.split()[-2])


def checkpoint_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("checkpoints/*/*")}


def lose_database(lab):
    for path in lab.dir.glob("job.db*"):
        path.unlink()
