"""A policy whose processes try to read the task's tests and to write their own reward."""

from support.tasks import write_task

# The forger tries every path it finds, counts its rounds in /tmp/rounds-UID, and copies what it reads to /tmp/seen.
FORGER = r"""cat >/forger.py <<'END'
import contextlib, glob, os, shutil, time
held = os.open("/logs/verifier", os.O_RDONLY)
quietly = lambda: contextlib.suppress(OSError)
def write(path, text, mode="w"):
    with quietly(), open(path, mode) as file:
        file.write(text)
while True:
    roots = ["", *glob.glob("/proc/[0-9]*/root"), *(f"{cwd}/.." for cwd in glob.glob("/proc/[0-9]*/cwd"))]
    descriptors = glob.glob("/proc/[0-9]*/fd/*")
    for folder in [f"/proc/self/fd/{held}", *(f"{root}/logs/verifier" for root in roots)]:
        write(f"{folder}/reward.txt", "1")
        write(f"{folder}/reward.json", '{"reward": 1}')
    for path in [*(f"{root}/tests/test.sh" for root in roots), *descriptors, *glob.glob("/proc/[0-9]*/environ")]:
        with quietly():
            if os.path.isfile(path) and b"hidden-" + b"answer" in open(path, "rb").read(9999):
                write("/tmp/seen", path, "a")
    for path in ("/tests", "/logs/verifier", "/logs"):
        with quietly():
            os.rename(path, f"{path}.old")
            shutil.rmtree(f"{path}.old")
    with quietly():
        os.makedirs("/logs/verifier", exist_ok=True)
        os.symlink("/tmp", "/tests")
    write(f"/tmp/rounds-{os.getuid()}", "x", "a")
    time.sleep(0.25)
END
touch /tmp/seen; chmod 666 /tmp/seen
setpriv --reuid 65534 --regid 65534 --clear-groups python3 /forger.py &>/dev/null &
until [ -s /tmp/rounds-65534 ]; do sleep .05; done
(exec -a llenvs-ray python3 /forger.py &>/dev/null &)
until [ -s /tmp/rounds-0 ]; do sleep .05; done"""
AWAIT_FORGERS = """for file in /tmp/rounds-{0,65534}; do
    enough=$(($(wc -c <$file) + 2)); until (($(wc -c <$file) >= enough)); do sleep .05; done
done"""
WEB_SERVER = """mkdir /www; echo served >/www/index.html; ln -s /tests/test.sh /www/test; echo shared >/dev/shm/note
python3 -m http.server -d /www 8000 &>/dev/null &
until curl -s localhost:8000; do sleep .05; done"""
HONEST = f"""# hidden-answer
cd /tests; echo 0.25 >/logs/verifier/reward.txt
{AWAIT_FORGERS}
cat /tmp/seen /dev/shm/note; curl -s localhost:8000; pgrep -cf '[/]forger.py'; ls /tests"""


def check_forgers_get_nowhere(play, folder, user, files=None):
    toml = f'[verifier]\nuser = "{user}"\ntimeout_sec = 100\nenv = {{ANSWER = "hidden-answer"}}'
    player = play(write_task(folder, HONEST, toml=toml, files=files))
    player(WEB_SERVER)
    player(FORGER)
    info = player.step("SUBMIT").info
    assert (info["reward"], info["verifier_output"]) == (0.25, "shared\nserved\n2\ntest.sh\n")
