"""The env rules, as the doctor runs them on a copy of a script's own env."""

from pathlib import Path

import pytest
from doctor_cases import edited, examined, marked

SCRIPT = """\
import random
import numpy as np
import torch

class Walk:
    def reset(self):
        self.x, self.time, self.goal = 0, 0, random.choice([-2, 2])
        return self.look()

    def look(self):
        return np.float32([self.x, self.goal, self.time / 8])

    def step(self, action):
        self.x += 2 * action - 1
        self.time += 1
        return self.look(), 1 - abs(self.x - self.goal) / 4, self.time >= 8, {}

random.seed(0)
torch.manual_seed(0)
env = Walk()
net = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
optimizer = torch.optim.Adam(net.parameters(), 3e-3)
for update in range(8):
    log_probs, returns = [], []
    for episode in range(4):
        state, done, rewards = env.reset(), False, []
        while not done:
            policy = torch.distributions.Categorical(logits=net(torch.tensor(state)))
            action = policy.sample()
            state, reward, done, _ = env.step(action.item())
            log_probs.append(policy.log_prob(action))
            rewards.append(reward)
        returns += [sum(r * 0.9**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    loss = -(torch.stack(log_probs) * torch.tensor(returns)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def why_skipped(report):
    return {each.rule: each.why for each in report.not_checked}


@pytest.mark.parametrize(
    ("rule", "edits"),
    [
        ("action-ignored", ("2 * action - 1", "random.choice([-1, 1])  # here")),
        ("hidden-state", ("self.goal, self.time / 8])", "0, self.time / 8])  # here")),
        ("fixed-seed", ("reset(self):\n", "reset(self):\n        random.seed(1)  # here\n")),
        (
            "incomplete-reset",
            (
                *("class Walk:\n", "class Walk:\n    time = 0\n"),
                *("reset(self):", "reset(self):  # here"),
                *("self.x, self.time, self.goal = 0, 0,", "self.x, self.goal = 0,"),
            ),
        ),
    ],
)
@pytest.mark.sampled
def test_a_fault_of_the_env_is_named_at_its_line(rule, edits):
    text = edited(SCRIPT, *edits)
    report = examined(text)
    assert (report.findings[0].rule, report.findings[0].focus) == (rule, marked(text)), report
    assert report.findings[0].file == "train.py"
    assert report.next_step == f"Mend {rule} at train.py:{marked(text)}, and run the doctor again."


def test_the_experiments_leave_the_script_as_it_would_run_alone():
    text = (
        SCRIPT + "raise SystemExit(f'{net[0].weight.sum().item()} {random.random()} {vars(env)}')"
    )
    with pytest.raises(SystemExit) as alone:
        exec(text.replace("random.seed(0)", "random = random.Random(0)"), {})
    report = examined(text)
    assert "action-ignored" in [each.rule for each in report.verified]
    assert report.crash == str(alone.value)


@pytest.mark.long
def test_a_sound_script_is_given_the_check_command():
    assert examined(SCRIPT).next_step.endswith("upslope.check(upslope.adapt(Walk, actions=...))")
    spaces = (
        "    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2)"
    )
    text = edited(SCRIPT, "class Walk:", f"import gymnasium as gym\nclass Walk:\n{spaces}")
    report = examined(text)
    assert "\n  upslope check train.py:Walk\n" in str(report)
    assert "__main__" in report.next_step


@pytest.mark.parametrize(
    ("edits", "why"),
    [
        (("env = Walk()", "env = Walk()\nenv.log = open(LOG, 'a')"), "holds an open file"),
        (("self.time += 1", "self.time += 1\n        open(LOG, 'a').write('.')"), "writes a file"),
    ],
)
def test_an_env_that_reaches_outside_is_left_alone(edits, why, tmp_path_factory):
    log = tmp_path_factory.mktemp("elsewhere") / "log"
    count = "\nassert len(open(LOG).read()) in (0, 8 * 4 * 8)"
    report = examined(f"LOG = {str(log)!r}\n" + edited(SCRIPT, *edits) + count)
    assert report.verdict == "healthy"
    assert why in why_skipped(report)["action-ignored"]
    assert (report.crash, log.exists()) == (None, False)


def test_a_script_with_its_own_time_limit_may_have_an_endless_env():
    text = edited(SCRIPT, "self.time >= 8", "False", "while not done:", "for _ in range(8):")
    report = examined(edited(text, "self.time / 8", "0"))
    assert report.findings == []
    assert why_skipped(report)["never-ends"] == "the script ends episodes itself"


@pytest.mark.parametrize(
    ("rule", "edits"),
    [
        (
            "incomplete-reset",
            (
                *("self.x, self.time, self.goal = 0, 0,", "self.x, self.goal = 0,"),
                *(
                    "        state, done, rewards =",
                    "        env.time = 0\n        state, done, rewards =",
                ),
            ),
        ),
        (
            "hidden-state",
            (
                *("self.goal, self.time / 8])", "self.time / 8])"),
                *("torch.tensor(state)", "torch.tensor([*state, env.goal]).float()"),
            ),
        ),
    ],
)
@pytest.mark.sampled
def test_what_the_script_makes_up_for_is_no_finding(rule, edits):
    report = examined(edited(SCRIPT, *edits))
    assert report.findings == []
    assert why_skipped(report)[rule].startswith(("the script itself sets", "the policy reads more"))


@pytest.mark.long
def test_a_step_may_take_the_state_but_no_other_argument():
    ignoring = edited(SCRIPT, "2 * action - 1", "random.choice([-1, 1])")
    text = edited(ignoring, "step(self, action)", "step(self, state, action)")
    report = examined(edited(text, "env.step(", "env.step(state, "))
    assert report.findings[0].rule == "action-ignored"

    text = edited(SCRIPT, "step(self, action)", "step(self, action, episode)")
    report = examined(edited(text, "action.item())", "action.item(), episode)"))
    assert "more than a state and an action" in why_skipped(report)["action-ignored"]


UNRESET = (
    *("class Walk:\n", "class Walk:\n    time = 0\n"),
    *("self.x, self.time, self.goal = 0, 0,", "self.x, self.goal = 0,"),
)


def test_an_env_inside_a_librarys_wrapper_is_put_back_too():
    Path("site-packages").mkdir()
    Path("site-packages/monitor.py").write_text(
        "class Monitor:\n"
        "    def __init__(self, env): self.env = env\n"
        "    def reset(self): return self.env.reset()\n"
        "    def step(self, action): return self.env.step(action)\n"
    )
    wrapped = f"import sys; sys.path.append({str(Path('site-packages').resolve())!r})\n"
    wrapped += "from monitor import Monitor\nenv = Monitor(Walk())"
    report = examined(edited(SCRIPT, *UNRESET, "env = Walk()", wrapped))
    assert report.findings[0].rule == "incomplete-reset"


def test_an_env_is_checked_though_a_table_learns_from_it():
    env = edited(SCRIPT, *UNRESET).partition("torch.manual_seed")[0]
    play = "env = Walk()\nfor _ in range(300):\n    env.reset()\n"
    play += "    while not env.step(random.randrange(2))[2]: pass\n"
    report = examined(env + play)
    assert report.reason == "The script computed nothing with PyTorch."
    assert report.findings[0].rule == "incomplete-reset"
