"""A reply in the form that Terminus-2's prompt asks for, made from its parts."""

import json


def as_written(form: str, message: str, commands: list[tuple[str, float]], is_done: bool) -> str:
    """`message` has the analysis and the plan as Harbor stores them, and may be empty."""
    analysis, _, plan = f"\n{message}".removeprefix("\nAnalysis: ").partition("\nPlan: ")
    if form == "json":
        listed = [{"keystrokes": keys, "duration": seconds} for keys, seconds in commands]
        parts = {"analysis": analysis.strip(), "plan": plan, "commands": listed, "task_complete": is_done}
        return json.dumps(parts, indent=2, ensure_ascii=False)
    typed = "".join(f'<keystrokes duration="{seconds}">{keys}</keystrokes>\n' for keys, seconds in commands)
    body = f"<analysis>{analysis.strip()}</analysis>\n<plan>{plan}</plan>\n<commands>\n{typed}</commands>"
    return f"<response>\n{body}\n<task_complete>{str(is_done).lower()}</task_complete>\n</response>"
