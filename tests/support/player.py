"""Steps an environment of the Python API by hand."""

from llenvs_ray import Action, ToolCall

MODES = ["independent_exec", "tmux_session"]
SILENT = "[Command completed successfully with no output]"


def calls(*wanted):
    """An action of tool calls, each given as its name and its arguments."""
    return Action(tool_calls=tuple(ToolCall(f"c{n}", name, arguments) for n, (name, arguments) in enumerate(wanted)))


def tool(name, **arguments):
    return calls((name, arguments))


class Player:
    """Steps an environment, and remembers the newest state."""

    def __init__(self, env, state=None):
        self.env = env
        self.state, self.info = (state, state.metadata.info) if state else env.reset()

    def step(self, action):
        self.result = self.env.step(self.state, action if isinstance(action, Action) else Action(text=action))
        self.state = self.result.next_state
        return self.result

    def __call__(self, text):
        return self.step(text).next_state.observation.state.text

    @property
    def exit_code(self):
        return self.result.info["exit_code"]
