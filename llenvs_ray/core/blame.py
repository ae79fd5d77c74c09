"""Who is to blame when a rollout gives no reward. Pure logic.

| Blame | What follows |
|---|---|
| `policy` | The rollout is scored, with reward 0. |
| `machine` | It is played again where that can help, and otherwise stored as an error row that values leave out. |
| `unclear` | It is stored as an error row, which counts as 0 for a lower bound and as 1 for an upper bound. |
"""

from typing import Literal

type Blame = Literal["policy", "machine", "unclear"]
