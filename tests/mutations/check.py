"""Removes each of the protocol's rules in turn, and sees the simulator fail.

    check.py BUILD [RULE...]

A mutant is the simulator linked with edited copies of a few files, in a temporary folder. The
sources and the build stay as they are.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEEDS, FIRST_ASYNC_SEED = 3000, 1_000_001

# The rules are numbered as in docs/architecture.md, D is for drafts, G for GPUs and A for async.
# Each edit is (file, old, new).
MUTATIONS = {
    "1: keep results that do not stand, and apply them whatever their parent": [
        ("broker/steps.c", "log_purge(&broker->log, lineage);", ""),
        ("broker/feed.c", "!names_equal(next->result.parent, trainee->holds) ||", ""),
    ],
    "1: keep a state that does not stand": [
        ("broker/steps.c", "if (!lineage_holds(lineage, trainee->holds))", "if (false)"),
    ],
    "2: publish a checkpoint that does not stand": [
        ("coord/copies.c", "lineage_holds(&coord->record.lineage, id.state) &&", ""),
    ],
    "2: keep checkpoints above a lower base": [
        ("coord/change.c", "publish_withdraw_above(coord, plan->base.step);", ""),
    ],
    "3: reuse a contribution that has only some of its slots left": [
        (
            "worker/loop.c",
            "if (!cover_contains(assign->slots, part->slots))",
            "if (!covers_overlap(assign->slots, part->slots))",
        ),
    ],
    "3: let a node's sum outlive its plan": [
        ("broker/broker.c", "|| envelope->plan < broker->plan->number", ""),
        ("broker/broker.c", "if (id == STEP_GROUP(broker->plan->number))", "if (id % 2 == 0)"),
        (
            "broker/broker.c",
            "if (link_receive(link, message))",
            "if (envelope->plan == broker->plan->number && link_receive(link, message))",
        ),
    ],
    "4: reuse a contribution on a state that was loaded since": [
        (
            "worker/loop.c",
            ": TURN_RESULT; forget_step(loop);",
            ": TURN_RESULT; if (message->type != MSG_LOAD) forget_step(loop);",
        ),
    ],
    "5: choose a base without waiting for a silent holder": [
        ("coord/base.c", "if (awaits_holder(coord, base->name))", "if (false)"),
    ],
    "6: let a stale follower beat a newer checkpoint": [
        (
            "coord/base.c",
            "if (base->name.plan != 0 && base->name.step >= checkpoint->id.state.step)",
            "if (base->name.plan != 0)",
        ),
    ],
    "7: never repeat lost chunks": [
        ("broker/links.c", "return lost;", "return false;"),
    ],
    "7: forget the last step's sums at once": [
        (
            "broker/exchange_pump.c",
            "if (!exchange->finished || group->self->first_chunk >= exchange->chunks_count)",
            "if (true)",
        ),
    ],
    "8: go on under the old plan after a restart, until a node is lost": [
        (
            "coord/change.c",
            "bool any_member = false;",
            "bool any_member = false; if (plan->number == 0 && coord->record.plan != 0 &&"
            " members_up(coord) == coord->nodes_count) return false;",
        ),
    ],
    "8: count a plan number that never got a base": [
        (
            "coord/members.c",
            "coord->must_change = true;",
            "coord->must_change = true; if (base_last_plan(coord) < record->plan)"
            " coord->record.lineage.starts_count = 0;",
        ),
    ],
    "D: keep what has come of a draft that is withdrawn": [
        ("broker/exchange_inputs.c", "if (withdrawn && exchange->ready.count > 0)", "if (false)"),
    ],
    "D: take a chunk of an earlier attempt": [
        ("broker/exchange.c", "if (message->part.attempt < exchange->attempt)", "if (false)"),
    ],
    "G: take a crew's sum before every rank has said that it has it": [
        (
            "broker/crew.c",
            "else if (news->kind == CREW_REDUCED) crewman->reducing = false;",
            "else if (news->kind == CREW_REDUCED) { EACH (peer, broker, workers)"
            " peer->trainee.crewman.reducing = false; }",
        ),
    ],
    "A: commit a push that only some servers have": [
        ("broker/sequencer.c", "staged >= broker->async.servers", "staged >= 1"),
    ],
    "A: commit a push that is too stale": [
        ("broker/sequencer.c", "verdict.age <= broker->guide->staleness", "true"),
    ],
    "A: commit a batch a second time": [
        ("common/book.c", "? arrears_include(arrears, batch)", "? true"),
    ],
    "A: forget whose pushes the last plan has committed": [
        ("common/book.c", "crown(book, commit);", ""),
    ],
    "A: keep a shard without the commits that it has missed": [
        ("broker/server.c", "(planned->held != 0 && !catch_up_with(server, book))", "false"),
    ],
    "A: tell a worker of its commit before every server has heard of it": [
        (
            "broker/agent.c",
            "agent.age = age; pull_begin(broker, worker, step);",
            "agent.age = age; give_verdict(broker, worker, true);",
        ),
    ],
}


def edit(text, old, new):
    edited, count = re.subn(r"\s+".join(map(re.escape, old.split())), lambda _: new, text)
    assert count == 1, f"the code has changed: {count} places match `{old}`"
    return edited


def compile_mutant(build, folder, edits):
    """Returns the objects. The linker takes them in place of those in the libraries."""
    commands = json.loads((build / "compile_commands.json").read_text())
    objects = []
    for name in dict.fromkeys(name for name, _, _ in edits):
        text = (ROOT / name).read_text()
        for _, old, new in (one for one in edits if one[0] == name):
            text = edit(text, old, new)
        source = folder / name.replace("/", "-")
        source.write_text(text)
        command = next(entry["command"] for entry in commands if entry["file"] == str(ROOT / name))
        words = shlex.split(command)
        objects.append(source.with_suffix(".o"))
        flags = words[: words.index("-o")]
        subprocess.run([*flags, "-w", "-c", source, "-o", objects[-1]], check=True)
    return objects


def link_mutant(build, folder, objects):
    steps = subprocess.check_output(["ninja", "-t", "commands", "simulator"], cwd=build, text=True)
    words = [word for word in shlex.split(steps.splitlines()[-1]) if word not in (":", "&&")]
    at = words.index("-o")
    words[at : at + 2] = [*objects, "-o", folder / "mutant"]
    subprocess.run(words, cwd=build, check=True)
    return folder / "mutant"


def is_caught(build, title):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mutant = link_mutant(build, folder, compile_mutant(build, folder, MUTATIONS[title]))
        first = FIRST_ASYNC_SEED if title.startswith("A") else 1
        run = subprocess.run([mutant, str(first), str(SEEDS)], capture_output=True, text=True)
    # A crash is not the simulator's finding.
    found = re.search(r"[\d.]+  (.*)\nFAILED. Replay it with: simulator (\d+)", run.stdout)
    verdict = f"seed {found[2]}: {found[1]}" if found else f"NOT CAUGHT (exit {run.returncode})"
    print(f"rule {title}\n    {verdict}", flush=True)
    return found is not None


def main(build, *rules):
    # Every edit must still fit, also those that only the long tests run.
    for edits in MUTATIONS.values():
        for name, old, new in edits:
            edit((ROOT / name).read_text(), old, new)
    titles = [title for title in MUTATIONS if not rules or title[0] in rules]
    with ThreadPoolExecutor(2) as pool:
        caught = list(pool.map(lambda title: is_caught(Path(build).resolve(), title), titles))
    return 0 if caught and all(caught) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
