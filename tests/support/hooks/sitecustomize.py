"""Loaded by every Python process of a fake machine. It adds the network guard, and what the variables ask for."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

TESTS = Path(__file__).parents[2]
runpy.run_path(str(TESTS / "support" / "guard" / "sitecustomize.py"))["start_warm"]()

if "FAKE_HUB" in os.environ:
    runpy.run_path(str(TESTS / "fakes" / "hub.py"))["FakeHub"](os.environ["FAKE_HUB"]).install()

if "MISSING_PACKAGE" in os.environ:
    from importlib import metadata

    version = metadata.version
    metadata.version = lambda name: "0" if name == os.environ["MISSING_PACKAGE"] else version(name)

if "orchestrator_training.trainer" in sys.orig_argv:
    from orchestrator_training.trainer.connection import AgentConnection

    print("my secret is", os.environ.get("MY_SECRET"))
    send = AgentConnection.send

    def send_and_hold(link, event):
        """A tiny model would finish before a test could step in, so it waits at each [ATTEMPT:]STEP of HOLD_AT.

        It also waits for as long as the file HOLD_WHILE exists.
        """
        if event.kind == "stepped" and "LARGEST_MICRO_BATCH" in os.environ:
            order = json.loads(Path(sys.argv[1]).read_bytes())
            if order["assignment"]["micro_batch"] > int(os.environ["LARGEST_MICRO_BATCH"]):
                sys.modules["torch"].empty(2**60, dtype=sys.modules["torch"].uint8)
        send(link, event)
        time.sleep(float(os.environ.get("STEP_S", 0)) * (event.kind == "stepped"))
        held = os.environ.get("HOLD_AT", "").split(",") if os.environ.get("RANK", "0") == "0" else ()
        places = (
            {str(event.step), f"{os.environ['ORCHESTRATE_ATTEMPT']}:{event.step}"} if event.kind == "stepped" else ()
        )
        while any(each in places for each in held) and not link.stop_asked:
            time.sleep(0.05)
        while places and Path(os.environ.get("HOLD_WHILE", "/absent")).exists():
            time.sleep(0.05)

    AgentConnection.send = send_and_hold

if "TAKE_EVERY_RENEWAL" in os.environ and "orchestrator_training.agent" in sys.orig_argv:
    from orchestrator.store.s3 import S3Store
    from orchestrator_training.agent import store_token

    store_token.LOOK_WITHIN_S = float("inf")
    S3Store.slowest_report_s = S3Store.poll_s

if "IDLE_WHEN" in os.environ and "--until-idle" in sys.orig_argv:
    import threading

    from orchestrator.daemon import remote

    def stop_lingering():
        """A controller that nothing needs leaves as soon as the file IDLE_WHEN exists, and not minutes later."""
        while not Path(os.environ["IDLE_WHEN"]).exists():
            time.sleep(0.05)
        remote.IDLE_AFTER_S = 0

    threading.Thread(target=stop_lingering, daemon=True).start()

if "FAIL_CONVERTER" in os.environ and any(word.endswith("convert_hf_to_gguf.py") for word in sys.orig_argv):
    os.kill(os.getpid(), 9)

if "FAIL_MERGE" in os.environ and "orchestrator_training.trainer.merge" in sys.orig_argv:
    os.kill(os.getpid(), 9)
