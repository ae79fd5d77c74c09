"""The command in a model's Markdown reply."""

import pytest

from llenvs_ray.policies.fences import extract_command

README = "cat >R.md <<'E'\nIt's run with:\n```\nmake\n```\nE\nwc -l R.md"
COMMANDS = [
    "ls -la",
    "grep -c '</think>' log",
    "sed s/^.*</think>// log",
    "cat >t <<E\n<think>\nHm.\n</think>\nE",
    README,
    "cat >R.md <<E\n```py\nx\n```\nE",
    "cat >R.md <<-E\n\t```bash\n\tls\n\tE",
    "cat >R.md <<A; cat <<B\n```\nA\n```\nB",
    "git commit -m \"$(cat <<'E'\nDon't:\n```\nx\n```\nE\n)\"",
    "echo '\n```\nx\n```\n' >R.md",
    "python3 - <<E\nif 1 << 2:\n    print(1)\n \nE",
    "echo $((1<<2))  # It's four.",
]
FORMS = {
    "alone": lambda block: block,
    "in prose": lambda block: f"Let's see:\n\n{block}\n\nThat's `it`.",
    "before output": lambda block: f"{block}\nIt prints:\n```text\nrm x\n```\nor\n```\nrm y\n```",
    "after a first try": lambda block: f"```bash\nrm x\n```\nOr better:\n{block}",
    "after thinking": lambda block: f"<think>Maybe\n```bash\nrm x\n```\n</think>\n{block}",
    "after the same in thinking": lambda block: f"<think>\n{block}\n</think>\n{block}",
    "after thinking that the prompt opened": lambda block: f"It's\n```bash\nrm x\n```</think>{block}",
    "after a block that thinking left open": lambda block: f"<think>\n```bash\nrm x\n</think>\n{block}",
    "before a word on tags": lambda block: f"{block}\nThis finds the </think> tag, or `</think>`.",
    "in a list": lambda block: "1. Run:\n\n" + "\n".join(f"   {line}" for line in block.split("\n")) + "\n2. Look.",
    "as an item": lambda block: "- " + block.replace("\n", "\n  "),
    "in a quotation": lambda block: "> " + block.replace("\n", "\n> "),
    "with CRLF": lambda block: block.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_bash_block_is_taken_whole(form):
    assert [extract_command(FORMS[form](f"```bash\n{command}\n```")) for command in COMMANDS] == COMMANDS


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("  ls -la\n", "ls -la"),
        ("grep '</think>' log", "grep '</think>' log"),
        (README, README),
        ("Use cat <<E like so:\n```bash\ncat <<E\nx\nE\n```", "cat <<E\nx\nE"),
        ("<think>```bash\nrm x\n```</think>SUBMIT", "SUBMIT"),
        ("<think>It's fine.</think>echo 'a'", "echo 'a'"),
        ('<think>A " sign.</think>echo "a"', 'echo "a"'),
        ("```\nls\n```\nor better\n```\npwd\n```", "pwd"),
        ("```command\nls\n```\n```json\n{}\n```", "ls"),
        ("````bash\necho '\n```\n'\n````", "echo '\n```\n'"),
        ("~~~sh\nls\n~~~", "ls"),
        ("It failed at\n    ~~~~^^^\n```Bash title=a\nls\n```", "ls"),
        ("Run: ```bash\nls\n```", "ls"),
        ("```ls -l```", "ls -l"),
        ("```bash\nls\n", "ls"),
        ("```bash\nls```", "ls"),
        ("```bash\nls\n```\n```", "ls"),
        ("```bash\necho don't\n```\nIt's:\n```text\nx\n```", "echo don't"),
        ("```text\nSUBMIT\n```", "SUBMIT"),
        ("The file has:\n```text\nrm -rf /\n```", ""),
        ("<think>I could\n```bash\nrm x\n```", ""),
    ],
)
def test_the_command_is_found_in_each_form_of_reply(reply, command):
    assert extract_command(reply) == command


def test_a_reply_full_of_fences_starts_few_processes(monkeypatch):
    asked = []
    monkeypatch.setattr("llenvs_ray.policies.fences.awaited_end", lambda text: asked.append(text) or "")
    assert extract_command("```bash\necho '\n```\n" * 5000) == "echo '" and 0 < len(asked) <= 64
