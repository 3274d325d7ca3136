"""Which edits `--fix` may apply, given the code that a rerun would not reach. No script is run."""

from pathlib import Path

import pytest
from doctor_edits import edited, offered, op

from upslope.doctor.analysis.trace import OptimizerStep
from upslope.doctor.edits import env_loop, memory, network, returns, settings, training
from upslope.doctor.edits.changes import insert_after
from upslope.doctor.edits.edit import Edit
from upslope.doctor.edits.gradients import detach, restore_gradient
from upslope.doctor.edits.masks import mask_only_terminals
from upslope.doctor.edits.numerics import divide_inputs
from upslope.doctor.edits.policy import sample_instead
from upslope.doctor.edits.recorded import statement_at
from upslope.doctor.edits.seeds import seed_each_worker
from upslope.doctor.edits.shapes import keep_rows_apart
from upslope.doctor.edits.signs import negate, swap_operands


def risks(text, make_edits, **more):
    return [patch.risk for patch in offered(text, make_edits, **more)]


def negating(line):
    return lambda at: negate(op("mul", at(line)))


def restoring(name, line):
    return lambda at: restore_gradient([op(name, at(line))])


def lowering_the_rate(at):
    return settings.set_rate(OptimizerStep(None, None, None, "Adam", 0.1, {}), [at(1)], 0.1)


def detaching(at):
    difference = op("sub", at(2), inputs=2)
    return detach([(difference, difference.parents[1])])


GROWING = """returns = []
while True:
    env.step(a)
    returns.append(r)
    loss = (log_probs * tensor(returns)).mean()
    loss.backward()
    optimizer.step()
"""

SAMPLING = """class Actor(Module):
    def forward(self, x):
        return Normal(self.mean(x), 1).sample(), x
actor = Actor().to(device)
def learn(policy):
    action, _ = policy(states)
    critic(action).mean().backward()
learn(actor)
with no_grad():
    env.step(actor(state)[0].numpy())
"""

ENDING = """while True:
    s, r, dead, _, _ = env.step(a)
    if dead:
        break
"""

LATE_STORE = """s = env.reset()
while True:
    s2, r, done, _ = env.step(a)
    s = s2
    memory.append((s, r))
"""

SUMMING = """def discounted(rewards):
    total, sums = 0, []
    for reward in reversed(rewards):
        total = reward + 0.9 * total
        sums.append(total)
    return sums
(log_probs * tensor(discounted(rewards))).sum().backward()
"""

OPTIMIZING = """actor = Linear(2, 3)
critic = Linear(2, 1)
adam = Adam(actor.parameters(), lr=1e-3)
loss.backward()
adam.step()
"""


def optimizing(line):
    return lambda at: training.have_parameter_stepped(at(line), at(4), at(3))


# Each has a text in which the edit is safe, and later code that the edit would harm.
HARMED = {
    "a list that is also logged": (
        GROWING,
        lambda at: memory.empty_memory([], at(7)),
        "    score = mean(returns)\n",
    ),
    "a list whose length counts the steps": (
        GROWING,
        lambda at: memory.empty_memory([], at(7)),
        "print(len(returns))\n",
    ),
    "a sign by which the best model is chosen": (
        "gain = (log_probs * returns).mean()\ngain.backward()\nscores.append(gain.item())\n",
        negating(1),
        "if scores[-1] > best:\n    save(actor)\n",
    ),
    "a difference that also stops the epochs": (
        "gap = old - new\nloss = (gap.exp() * advantages).mean()\nloss.backward()\nprint(loss)\n",
        lambda at: swap_operands(op("sub", at(1))),
        "kl = gap.mean().item()\n",
    ),
    "a number that would become a row of them": (
        "error = F.cross_entropy(logits, actions)\n(error * returns).mean().backward()\n",
        lambda at: keep_rows_apart(op("cross_entropy", at(1))),
        "print(error.item())\n",
    ),
    "numbers that would become tensors": (
        "kept.append(log_prob.item())\nloss = torch.tensor(kept).sum()\nloss.backward()\n"
        "print(len(kept), loss.item())\nimport torch\n",
        restoring("item", 1),
        "plot(np.array(kept))\n",
    ),
    "a loss's later phase, which needs NumPy": (
        "values = critic(x).detach()\nloss = (values - goals).mean()\nloss.backward()\n",
        restoring("detach", 1),
        "if step > 9999:\n    extra = tensor(values.numpy())\n(extra * y).backward()\n",
    ),
    "a pretrained part that a detach freezes": (
        "features = trunk(x).detach()\nloss = head(features).mean()\nloss.backward()\n",
        restoring("detach", 1),
        "trunk.load_state_dict(torch.load('trunk.pt'))\n",
    ),
    "a pretrained part that the optimizer leaves out": (
        OPTIMIZING,
        optimizing(2),
        "critic.load_state_dict(torch.load('critic.pt'))\n",
    ),
    "a draw that evaluation converts": (
        SAMPLING,
        restoring("sample", 3),
        "def play(model):\n    return model(state)[0].numpy()\nplay(actor)\n",
    ),
    "a helper that also gets plain numbers": (
        "def error(value, goal):\n    return value - goal\nerror(values, goals).backward()\n",
        detaching,
        "print(error(1.0, 2.0))\n",
    ),
    "a sum that evaluation reads from its end": (
        SUMMING,
        lambda at: returns.sum_backward([at(4)]),
        "print(discounted(test_rewards)[-1])\n",
    ),
    "flags that also count the episodes": (
        "s, r, dead, cut, _ = env.step(a)\ndones.append(dead or cut)\n"
        "goal = r + 0.9 * value * (1 - tensor(dones))\nmse_loss(q, goal).backward()\n",
        lambda at: mask_only_terminals(at(1)),
        "episodes = sum(dones)\n",
    ),
    "a gradient that is read after the step": (
        "for part in parts:\n    part.backward()\nadam.step()\n",
        lambda at: training.clear_gradients(at(2), [at(3)]),
        "print(layer.weight.grad.norm())\n",
    ),
    "a rate that also smooths the score": (
        "ALPHA = 0.1\nadam = Adam(weights, lr=ALPHA)\nprint(f'{ALPHA=}')\n",
        lowering_the_rate,
        "average += ALPHA * (score - average)\n",
    ),
    "a rate from which a group's is made": (
        "parser.add_argument('--step-size', default=0.1)\nAdam(weights, args.step_size)\n"
        "adam.param_groups[0]['lr'] = share * args.step_size\n",
        lowering_the_rate,
        "Adam([{'params': head, 'lr': args.step_size / 100}])\n",
    ),
    "a discount that also decays the rate": (
        "config = {'gamma': 0.5}\ngoal = r + config['gamma'] * value\n(q - goal).backward()\n",
        lambda at: settings.set_weight([at(1)], 0.5, 0.99),
        "schedule = StepLR(adam, 100, config['gamma'])\n",
    ),
    "parameters that join the optimizer later": (
        OPTIMIZING,
        optimizing(2),
        "adam.add_param_group({'params': critic.parameters()})\n",
    ),
    "an optimizer that resumes": (OPTIMIZING, optimizing(2), "adam.load_state_dict(saved)\n"),
    "dropout in a builder of two networks": (
        "from torch import nn\ndef mlp(n):\n    return nn.Sequential(nn.Dropout())\na = mlp(2)\n",
        lambda at: network.remove_layers([op("dropout", None, made=at(3))]),
        "discriminator = mlp(1)\n",
    ),
    "an ending that also counts the wins": (
        ENDING,
        lambda at: env_loop.end_on_both_flags(at(2)),
        "    if dead:\n        wins += 1\n        break\n",
    ),
    "a last observation that is still needed": (
        "s, _ = env.reset()\nwhile True:\n    s, r, a, b, _ = env.step(x)\n    env.reset()\n",
        lambda at: env_loop.keep_first_observation(at(4), at(3)),
        "    print('ended at', s)\n",
    ),
    "a new state that is printed": (
        LATE_STORE,
        lambda at: env_loop.store_before_advancing(at(3)),
        "    print('now at', s)\n",
    ),
}


@pytest.mark.parametrize("case", HARMED)
def test_an_edit_is_safe_until_other_code_relies_on_what_it_changes(case):
    text, make_edits, later = HARMED[case]
    assert risks(text, make_edits)[0] is None
    harmed = risks(text + later, make_edits)
    assert harmed
    assert None not in harmed


def test_the_risk_quotes_the_other_reader_and_the_suggestion_comes_after_it():
    text = GROWING + "    score = mean(returns)\n    print(score)\n"
    [patch] = offered(text, lambda at: memory.empty_memory([], at(7)))
    assert patch.risk == "`score = mean(returns)` in train.py also reads what it empties."
    [after] = patch.contents.values()
    assert after.decode() == text.replace("    print", "    returns.clear()\n    print")


def test_an_edit_is_unsafe_unless_it_is_argued():
    def adding(at):
        yield Edit([insert_after(statement_at(at(1)), "y = 2")])

    assert risks("x = 1\n", adding) == ["Other code may rely on what it changes."]


def test_readers_count_in_files_that_run_with_the_script_and_not_in_its_neighbours():
    text = "self.values = critic(x).detach()\nself.values.mean().backward()\n"
    Path("other.py").write_text("agent.values.numpy()\n")
    assert risks(text, restoring("detach", 1)) == [None]
    Path("other.py").write_text("from train import (\n    agent)\nagent.values.numpy()\n")
    [risk] = risks(text, restoring("detach", 1))
    assert risk.startswith("`agent.values.numpy()` in other.py also reads")


@pytest.mark.parametrize(
    ("other", "words"),
    [("loss.backward()", "Training code in both"), ("print 'old'", "could not be parsed")],
)
def test_no_edit_is_safe_in_a_file_that_an_unseen_program_shares(other, words):
    Path("sac.py").write_text(f"import train\n{other}\n")
    [risk] = risks("def f(a):\n    return (g(a) - h(a)).backward()\n", detaching)
    assert words in risk


@pytest.mark.parametrize(
    "given",
    [
        '[{"params": net.body.parameters(), "lr": 1e-4}, {"params": net.head.parameters()}]',
        "groups_of(net)",
        "groups",
        "[*net.head.parameters(), log_std]",
    ],
)
def test_an_optimizer_keeps_its_groups_and_its_other_parameters(given):
    text = f"net = Net()\nlog_std = 0\nadam = Adam({given})\nloss.backward()\nadam.step()\n"
    assert offered(text, optimizing(1)) == []


@pytest.mark.parametrize(
    ("text", "make_edits", "risk"),
    [
        (
            "y = actor(x)\n",
            lambda at: divide_inputs([op("actor", at(1))], 255),
            "must divide by 255 too",
        ),
        (
            "from torch import nn\nnorm = nn.BatchNorm1d(8)\n",
            lambda at: network.use_layer_norm([op("batch_norm", at(2))]),
            "checkpoint's keys",
        ),
        (
            "from torch import nn\nclass Net:\n    def make(self):\n        self.layers = [A()]\n",
            lambda at: training.have_parameter_stepped(at(4), at(1), at(1)),
            "adds keys to a checkpoint",
        ),
        ("env.step(action)\n", lambda at: env_loop.clip_action(at(1)), "must clip"),
        (
            "def act(x):\n    return policy(x).probs.argmax()\n",
            lambda at: sample_instead(op("argmax", at(2)), False),
            "no longer be greedy",
        ),
        (
            "def work(rank):\n    torch.manual_seed(1)\n",
            lambda at: seed_each_worker(at(2)),
            "define the task",
        ),
    ],
)
def test_an_edit_that_binds_other_code_is_only_suggested(text, make_edits, risk):
    [found] = risks(text, make_edits)
    assert risk in found


def test_only_the_measured_call_of_a_network_is_scaled():
    text = "y = actor(x)\nz = actor(frame / 255)\n"
    after = edited(text, lambda at: divide_inputs([op("actor", at(1))], 255))
    assert after == "y = actor(x / 255)\nz = actor(frame / 255)\n"


def test_a_relu_that_a_loop_gives_every_layer_is_left_alone():
    text = (
        "from torch import nn\ndef mlp(ns):\n    for n in ns:\n        net += [A(n), nn.ReLU()]\n"
    )
    assert offered(text, lambda at: network.remove_layers([op("relu", None, made=at(4))])) == []


def test_a_state_that_is_converted_already_is_not_converted_again():
    text = (
        "s = env.reset() / 255\nwhile True:\n    s2, r, done, _ = env.step(a)\n    s2 = s2 / 255\n"
    )
    assert edited(text, lambda at: env_loop.advance_state(at(3))) == text + "    s = s2\n"


def test_the_resets_of_a_later_loop_get_no_copy():
    text = "s = env.reset()\nwhile True:\n    s, r, done, _ = env.step(a)\nframe = test.reset()\n"
    after = edited(text, lambda at: env_loop.copy_observations([], at(3)))
    assert (after.count(".copy()"), after.endswith("frame = test.reset()\n")) == (2, True)


def test_reset_does_not_take_back_what_is_set_from_outside():
    text = (
        "class Env:\n    def __init__(self):\n        self.level = 0\n\n"
        "    def reset(self):\n        return self.level\n"
    )
    more = {"rule": "incomplete-reset", "evidence": {"attributes": ["self.level"]}}
    assert risks(text, lambda _: iter(()), **more) == [None]
    for later in "env.level = 3\n", "    def promote(self):\n        self.level += 1\n":
        [risk] = risks(text + later, lambda _: iter(()), **more)
        assert "to last across episodes" in risk
