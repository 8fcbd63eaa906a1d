import asyncio
import gc
import multiprocessing
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_sandbox import children

from qharden import QhardenError, Sandbox

LOADED = "import sys; print('fractions' in sys.modules)"


def test_every_call_starts_warm_and_closing_leaves_no_process():
    with Sandbox(warm=True, preload=["fractions"]) as sandbox:
        results = [sandbox.run(LOADED), asyncio.run(sandbox.run_async(LOADED)), *sandbox.map([LOADED])]
        assert [(result.stdout, result.report["enforced"]["warm"]) for result in results] == [
            ("True\n", True)
        ] * 3
        assert len(children()) == 1
        assert sandbox.run("while 1: pass", limits={"cpu_time": 0.2}).limit.name == "cpu_time"
    assert children() == []
    assert pickle.loads(pickle.dumps(sandbox)).run(LOADED).stdout == "True\n"
    gc.collect()
    assert children() == []


def test_a_bad_call_raises_and_the_next_one_works():
    with Sandbox(warm=True) as sandbox:
        with pytest.raises(QhardenError, match="^[^0-9]*scratch folder"):
            sandbox.run("", files={"../x": ""})
        assert sandbox.run("pass").ok
    with pytest.raises(QhardenError, match="No module named 'absent'"):
        Sandbox(warm=True, preload="absent").run("pass")
    with pytest.raises(QhardenError, match="needs warm"):
        Sandbox(preload="json")


def test_a_killed_service_is_replaced():
    with Sandbox(warm=True) as sandbox:
        sandbox.run("pass")
        [service] = map(int, children())
        os.kill(service, signal.SIGKILL)
        os.waitid(os.P_PID, service, os.WEXITED | os.WNOWAIT)
        assert sandbox.run("pass").ok


def test_cancelling_ends_the_program():
    async def main(sandbox):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(sandbox.run_async("import time; time.sleep(600)"), 0.5)
        assert children() == []
        assert (await sandbox.run_async("print(1)")).stdout == "1\n"

    with Sandbox(warm=True, wall_time=600) as sandbox:
        asyncio.run(main(sandbox))


SHARED = Sandbox(warm=True)


def echo(number):
    return int(SHARED.run(f"print({number})").stdout)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_threads_and_forks_get_their_own_answers():
    with SHARED, ThreadPoolExecutor(3) as threads:
        assert echo(0) == 0
        with multiprocessing.get_context("fork").Pool(2) as pool:
            echoed = threads.map(echo, range(30))
            assert pool.map(echo, range(10)) == list(range(10))
            assert list(echoed) == list(range(30))


def test_cancelling_one_call_leaves_the_others_running():
    async def main(sandbox):
        other = asyncio.create_task(sandbox.run_async("import time; time.sleep(2); print('done')"))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(sandbox.run_async("import time; time.sleep(600)"), 0.5)
        assert (await other).stdout == "done\n"

    with Sandbox(warm=True, wall_time=600) as sandbox:
        asyncio.run(main(sandbox))


def test_a_ready_sandbox_is_used_once_and_gets_the_input_of_its_own_call():
    code = "import os, sys; print(os.listdir(), repr(sys.stdin.read())); open('left', 'w')"
    inputs = [None, None, None, "a", "b", "", None, "c"]
    with Sandbox(warm=True) as sandbox:
        outputs = [sandbox.run(code, stdin=text).stdout for text in inputs]
    assert outputs == [f"['main.py'] {text or ''!r}\n" for text in inputs]


def test_a_ready_sandbox_is_not_used_once_a_grant_has_been_replaced(tmp_path):
    granted = tmp_path / "data"
    granted.write_text("old")
    with Sandbox(warm=True, ro=granted) as sandbox:
        assert [sandbox.run(f"print(open('{granted}').read())").stdout for _ in range(3)] == ["old\n"] * 3
        (tmp_path / "next").write_text("new")
        (tmp_path / "next").rename(granted)
        assert sandbox.run(f"print(open('{granted}').read())").stdout == "new\n"


def test_a_read_only_file_in_a_writable_grant_stays_so_when_the_host_links_it_anew(tmp_path):
    work, source = tmp_path / "work", tmp_path / "source"
    work.mkdir()
    source.write_text("kept")
    os.link(source, work / "test")
    with Sandbox(warm=True, rw=work, ro=work / "test") as sandbox:
        for _ in range(4):
            assert "Read-only" in sandbox.run(f"open('{work}/test', 'a').write('x')").stderr
            time.sleep(0.1)
            (work / "test").unlink()
            os.link(source, work / "test")


def test_many_async_calls_take_turns():
    async def main(sandbox):
        code = "import time; print(time.monotonic()); time.sleep(0.5); print(time.monotonic())"
        return await asyncio.gather(*(sandbox.run_async(code) for _ in range(40)))

    with Sandbox(warm=True) as sandbox:
        spans = [[*map(float, result.stdout.split())] for result in asyncio.run(main(sandbox))]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) <= 32
