"""Cuts a dictionary into shards of compressed JSON Lines, for torch_pretrain.py.

apt-get install dict-gcide
python examples/make_text_shards.py shards

The text is the GNU Collaborative International Dictionary of English, which is derived from
Webster's of 1913.
"""

import argparse
import gzip
import json
import re
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--text", type=Path, default="/usr/share/dictd/gcide.dict.dz", help="gzipped")
parser.add_argument("--shards", type=int, default=32)
parser.add_argument("--entries", type=int, default=None, help="use only the first so many")
options = parser.parse_args()
if not options.text.exists():
    parser.error(f"{options.text} is missing; install dict-gcide, or give --text")
if options.shards < 1:
    parser.error("--shards must be at least 1")

text = gzip.decompress(options.text.read_bytes()).decode("utf-8", "replace")
# An entry begins at the margin, after a blank line.
entries = [" ".join(each.split()) for each in re.split(r"\n\n(?=\S)", text)[: options.entries]]
options.folder.mkdir(parents=True, exist_ok=True)
for number in range(options.shards):
    with gzip.open(options.folder / f"{number:05}.jsonl.gz", "wt", 6, "utf-8") as shard:
        for entry in entries[number :: options.shards]:
            print(json.dumps({"text": entry}), file=shard)
print(f"wrote {len(entries)} entries into {options.shards} shards")
