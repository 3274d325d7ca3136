"""The edits that the doctor's rules offer for a user's script.

How an offer becomes a patch:

1. A rule measures a fault, and knows the recorded torch call or the line that makes it. It passes
   that to a function here, such as `training.clear_gradients`, and keeps the result as its offer.
2. The function is a generator, so it reads nothing until patches are wanted. It then finds the
   code in the script's syntax tree, and yields an `Edit` for each way to mend it, the likeliest
   first. If the code is in a form that it does not know, it returns or raises `UnplacedError`.
3. `doctor/candidates.py` makes each edit's changes in memory, which gives a `Patch`.
4. `doctor/repair.py` runs the patched script, and keeps the patch only if the fault is gone. So an
   edit may guess, even from the names of variables.
5. For `--fix`, `writing.py` writes the patch into the user's files.

What makes an edit safe:

That rerun lasts a few updates, and may never reach the code that logs, saves or evaluates. An edit
is safe if it cannot harm such code either. Most are safe on a condition, such as that only the loss
reads the changed value. Those are marked `Safe`, with *doubts*: functions that each search the
source text for one way in which the condition fails. If a doubt finds one, or if the edit is marked
`Unsafe`, the user is shown the edit and its risk, and it is never applied.

`source.py` searches the syntax tree, `recorded.py` finds a recorded call in it, and `changes.py`
changes its text. `doubts.py` holds the common conditions of safety, which it checks with `flow.py`
and `project.py`. Most other modules hold the edits for one subject.
"""
