"""`keep_warm` leaves one idle fork server, which serves later calls as a new one would."""

from toys import Program, script

SCRIPT = """
import os, pathlib, sys, psutil, torch, toys, hogwild
from hogwild.runtime.process import launcher

def servers():
    return [each.pid for each in psutil.Process().children(recursive=True) if each.status() != "zombie"]

def seen(**options):
    import helper
    def evaluate(model):
        import helper
        return {"code": helper.value(), "variable": int(os.environ["SETTING"]), "folder": int(os.getcwd()[-1])}
    return toys.train(toys.mlp(), evaluate=evaluate, **options).history[-1].metrics

sys.dont_write_bytecode = True
for number in (1, 2):
    pathlib.Path(__file__).with_name("helper.py").write_text(f"def value(): return {number}{' ' * number}")
    os.environ["SETTING"] = str(number)
    os.mkdir(str(number))
    os.chdir(str(number))
    assert seen(keep_warm=True) == dict.fromkeys(["code", "variable", "folder"], number)
    if number == 1:
        [first] = servers()
    assert servers() == [first]
with hogwild.Pool(workers=1) as pool:
    assert pool.map(lambda _: os.getppid(), [0]) == [first]
launcher.IDLE_SECONDS = 0.3
seen(keep_warm=True)
assert toys.wait_until(lambda: not servers(), 5)
seen(progress=True)
assert not servers()
launcher.IDLE_SECONDS = 600
seen(keep_warm=True)
os._exit(0)
"""


def test_it_is_reused_sees_the_present_and_ends_when_idle_or_with_the_caller(tmp_path):
    assert "keep_warm=True spares that" in Program(script(tmp_path, SCRIPT), cwd=tmp_path).finish()


LIBRARIES = """
import sys, toys

def evaluate(model):
    found = {name: name in sys.modules for name in ("wave", "helper")}
    import helper, wave
    return found

open("helper.py", "w").close()
for is_warm in (False, True):
    result = toys.train(toys.mlp(), evaluate=evaluate, keep_warm=True)
    assert result.history[0].metrics == {"wave": is_warm, "helper": 0}
"""


def test_it_holds_the_libraries_of_a_job_and_never_the_users_own_code(tmp_path):
    Program(script(tmp_path, LIBRARIES), cwd=tmp_path).finish()
