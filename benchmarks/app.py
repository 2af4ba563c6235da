"""Times `evalpipe ui` on a run of a million rows, in Chromium."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import evalpipe, provider
from benchmarks.rows import write_rows

ROWS = int(os.environ.get("ROWS", "1000000"))
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def make_run() -> str:
    rng = random.Random(0)
    with (
        write_rows(Path("rows.jsonl"), ROWS).open() as lines,
        Path("topics.jsonl").open("w") as file,
    ):
        file.writelines(f'{line[:-2]}, "topic": "{rng.choice("abcdefgh")}"}}\n' for line in lines)
    with provider() as url:
        made = evalpipe(
            url,
            "run",
            "topics.jsonl",
            "evaluators=exact_match,contains,token_f1",
            "group_by=topic",
            "--json",
        )
    return json.loads(made.out)["runs"][0]["id"]


def main() -> None:
    from playwright.sync_api import sync_playwright

    run = make_run()
    command = [Path(sys.executable).with_name("evalpipe"), "ui", "--no-browser"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        ).new_page()

        def timed(name, action, ready="#list[aria-busy=false] .row") -> None:
            began = time.perf_counter()
            action()
            page.wait_for_selector(ready, timeout=120_000)
            print(f"  {name:<32}{time.perf_counter() - began:7.2f} s", flush=True)

        print(f"The app, on a run of {ROWS:,} rows")
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as app:
            try:
                address = app.stdout.readline().strip().replace("/?", f"/runs?id={run}&")
                timed("its first rows", lambda: page.goto(address))
                timed("the failed rows", lambda: page.get_by_role("button", name="Failed").click())
                timed(
                    "and one slice",
                    lambda: page.get_by_label("By topic").select_option("topic is c"),
                )
                timed(
                    "in another order", lambda: page.get_by_label("Order").select_option("token_f1")
                )
                timed("and a search", lambda: page.fill("#search", "question 77"))
                timed(
                    "the first row to label", lambda: page.click("text=Label >> nth=0"), "#item dl"
                )
                timed("a label, and the next row", lambda: page.keyboard.press("1"), "text=/^1 of/")
                timed("another", lambda: page.keyboard.press("1"), "text=/^2 of/")
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{app.pid}/status").read_text())
                print(f"  {'peak memory':<32}{int(peak[1]) / 1024:7.0f} MB")
            finally:
                app.kill()
