"""Writes a reply in the format that Terminus-2's prompt asks for, for actions whose original reply is not available."""

import json


def format_reply(reply_format: str, message: str, commands: list[tuple[str, float]], is_done: bool) -> str:
    """Build a JSON or XML reply. `message` holds the analysis and the plan as Harbor stores them, and may be empty."""
    analysis, _, plan = f"\n{message}".removeprefix("\nAnalysis: ").partition("\nPlan: ")
    if reply_format == "json":
        listed = [{"keystrokes": keys, "duration": seconds} for keys, seconds in commands]
        parts = {"analysis": analysis.strip(), "plan": plan, "commands": listed, "task_complete": is_done}
        return json.dumps(parts, indent=2, ensure_ascii=False)
    typed = "".join(f'<keystrokes duration="{seconds}">{keys}</keystrokes>\n' for keys, seconds in commands)
    body = f"<analysis>{analysis.strip()}</analysis>\n<plan>{plan}</plan>\n<commands>\n{typed}</commands>"
    return f"<response>\n{body}\n<task_complete>{str(is_done).lower()}</task_complete>\n</response>"
